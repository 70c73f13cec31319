"""Devices and their streams."""

import contextlib
import dataclasses
import enum
import functools
from collections.abc import Iterator

from pymlxc.core.native import Handle, handles, lib, query, text


class DeviceType(str, enum.Enum):
    """Where ops run. "gpu" is Metal on a Mac, and CUDA elsewhere."""

    CPU = "cpu"
    GPU = "gpu"

    def __str__(self) -> str:
        return self.value


DEVICE_CPU = DeviceType.CPU
DEVICE_GPU = DeviceType.GPU
_BY_CODE = (DEVICE_CPU, DEVICE_GPU)


def _native(device: DeviceType) -> Handle:
    return handles.mlx_device_new_type(_BY_CODE.index(device), 0)


def _usable(device: DeviceType | str) -> DeviceType:
    if device not in _BY_CODE:
        raise ValueError(f'the device must be "cpu" or "gpu", got {device!r}')
    if device == DEVICE_GPU and not gpu_available():
        raise ValueError("no GPU is available to this build of MLX; use the device cpu")
    return DeviceType(device)


def gpu_available() -> bool:
    """Whether MLX can use a GPU, through Metal or CUDA."""
    return bool(query("bool", lib.mlx_device_is_available, _native(DEVICE_GPU)))


def metal_available() -> bool:
    """Whether MLX can use Metal."""
    return bool(query("bool", lib.mlx_metal_is_available))


def available() -> bool:
    """Whether MLX can run here. It always can once imported, on the CPU if on nothing else."""
    return bool(query("bool", lib.mlx_device_is_available, _native(default_device())))


def init() -> None:
    """Start the default device now rather than at the first op. Calling this is optional."""
    synchronize()


def default_device() -> DeviceType:
    """The device that new ops run on: the GPU if there is one, unless it has been changed."""
    number: int = lib.current_device()
    return _BY_CODE[number]


def on_cpu() -> bool:
    return not lib.current_device()


def set_default_device(device: DeviceType | str) -> None:
    """Choose the device for new ops, on all threads."""
    chosen = _usable(device)
    lib.mlx_set_default_device(_native(chosen))
    lib.use_device(_BY_CODE.index(chosen))


@contextlib.contextmanager
def using_device(device: DeviceType | str) -> Iterator[None]:
    """`set_default_device` for the length of a block."""
    before = default_device()
    if device == before:
        yield
        return
    set_default_device(device)
    try:
        yield
    finally:
        set_default_device(before)


@dataclasses.dataclass(frozen=True)
class Stream:
    """A device's queue of work. There is one for each device."""

    device: DeviceType


def default_stream() -> Stream:
    """The default device's stream."""
    return Stream(default_device())


def default_cpu_stream() -> Stream:
    """The CPU's stream."""
    return Stream(DEVICE_CPU)


def default_gpu_stream() -> Stream:
    """The GPU's stream. Raises if there is no GPU."""
    return Stream(_usable(DEVICE_GPU))


def synchronize(stream: Stream | None = None) -> None:
    """Wait for all the work that has been started on a stream."""
    if not isinstance(stream, Stream | None):
        raise TypeError(f"expected a Stream, got {type(stream).__name__}")
    with using_device((stream or default_stream()).device):
        lib.mlx_synchronize()


@dataclasses.dataclass
class DeviceInfo:
    """The default device, with sizes in bytes. What a backend does not report is 0."""

    architecture: str = ""
    max_buffer_length: int = 0
    max_recommended_working_set_size: int = 0
    memory_size: int = 0
    name: str = ""


def _has(info: Handle, key: bytes) -> bool:
    return bool(query("bool", lib.mlx_device_info_has_key, info, key))


def _size(info: Handle, key: bytes) -> int:
    return int(query("size_t", lib.mlx_device_info_get_size, info, key)) if _has(info, key) else 0


def free_device_memory() -> int:
    """The bytes that no process holds on the default device. Only CUDA tells; otherwise 0."""
    return _size(lib.mlx_device_info_get(_native(default_device())), b"free_memory")


def gpu_number(key: str) -> int:
    """A number that the GPU's backend reports about it, or 0."""
    if not gpu_available():
        return 0
    return _size(lib.mlx_device_info_get(_native(DEVICE_GPU)), key.encode())


def get_device_info() -> DeviceInfo:
    """Describe the default device."""
    info = lib.mlx_device_info_get(_native(default_device()))
    size = functools.partial(_size, info)

    def string(key: bytes) -> str:
        return (
            text(query("char const*", lib.mlx_device_info_get_string, info, key))
            if _has(info, key)
            else ""
        )

    return DeviceInfo(
        string(b"architecture"),
        size(b"max_buffer_length"),
        size(b"max_recommended_working_set_size"),
        size(b"memory_size") or size(b"total_memory"),
        string(b"device_name"),
    )
