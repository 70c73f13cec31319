"""GPU kernels from the user's own source. mlx-c gives Metal and CUDA the same functions."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from pymlxc.common.errors import MLXError
from pymlxc.core import device
from pymlxc.core.arrays import Array
from pymlxc.core.dtype import DType, code
from pymlxc.core.freeable import Freeable
from pymlxc.core.native import Handle, c_string, handles, ints, lib, query
from pymlxc.core.shaping import checked_shape


def _identifier(name: str) -> bytes:
    """MLX writes names into the kernel's source."""
    encoded = c_string(name)
    if not (name.isascii() and name.isidentifier()):
        raise ValueError(f"{name!r} is not a C identifier")
    return encoded


def _identifiers(names: Iterable[str]) -> Handle:
    if isinstance(names, str):
        raise TypeError(f"expected a list of names, got the str {names!r}")
    vector = handles.mlx_vector_string_new()
    for name in names:
        lib.mlx_vector_string_append_value(vector, _identifier(name))
    return vector


class _Native(Freeable[Any]):
    """Holds what `mlx_fast_<_stem>_new` makes."""

    _stem: ClassVar[str]

    def __init__(self, *arguments: object) -> None:
        super().__init__(getattr(lib, f"mlx_fast_{self._stem}_new")(*arguments))

    def _call(self, function: str, *arguments: object) -> Any:
        return getattr(lib, f"mlx_fast_{self._stem}_{function}")(self._live(), *arguments)


class _Config(_Native):
    def __init__(self) -> None:
        super().__init__()
        self.set_grid(1, 1, 1)
        self.set_thread_group(1, 1, 1)

    def _set_extent(self, what: str, *extent: int) -> None:
        if min(checked_shape(extent)) < 1:
            raise ValueError(f"each length of the {what} must be at least 1, got {extent}")
        self._call(f"set_{what}", *extent)

    def set_grid(self, x: int, y: int, z: int) -> None:
        """How many threads run in all, along each axis. On CUDA too it counts threads."""
        self._set_extent("grid", x, y, z)

    def set_thread_group(self, x: int, y: int, z: int) -> None:
        """How many threads make up a group."""
        self._set_extent("thread_group", x, y, z)

    def add_template_dtype(self, name: str, dtype: DType) -> None:
        """Give the source a type called `name`."""
        self._call("add_template_arg_dtype", _identifier(name), code(dtype))

    def add_template_int(self, name: str, value: int) -> None:
        """Give the source an int constant."""
        self._call("add_template_arg_int", _identifier(name), value)

    def add_template_bool(self, name: str, value: bool) -> None:
        """Give the source a bool constant."""
        self._call("add_template_arg_bool", _identifier(name), value)

    def add_output_arg(self, shape: Sequence[int], dtype: DType) -> None:
        """Describe the next output."""
        self._call("add_output_arg", *ints(checked_shape(shape)), code(dtype))

    def set_init_value(self, value: float) -> None:
        """Fill the outputs first. Without it, what the kernel does not write is undefined."""
        self._call("set_init_value", value)

    def set_verbose(self, verbose: bool) -> None:
        """Print the whole source that MLX generates."""
        self._call("set_verbose", verbose)


class MetalKernelConfig(_Config):
    """The outputs, threads and template arguments that a MetalKernel is applied with."""

    _stem = "metal_kernel_config"


class CudaKernelConfig(_Config):
    """The same for a CudaKernel."""

    _stem = "cuda_kernel_config"


class _Kernel(_Native):
    _backend: ClassVar[str]
    _config_type: ClassVar[type[_Config]]

    def __init__(
        self,
        name: str,
        names: tuple[Iterable[str], Iterable[str]],
        texts: tuple[str, str],
        *options: object,
    ) -> None:
        checked = _identifier(name), *map(_identifiers, names), *map(c_string, texts)
        is_built = query("bool", getattr(lib, f"mlx_{self._backend.lower()}_is_available"))
        if not (is_built and device.gpu_available()):
            raise MLXError(
                f"a {type(self).__name__} needs MLX's {self._backend} back end and its GPU, "
                "which this installation lacks; `pymlxc info` shows what it has"
            )
        super().__init__(*checked, *options)

    def apply(self, config: _Config, *inputs: Array) -> list[Array]:
        """The outputs, which are computed on the GPU. The source is compiled when they are."""
        if not isinstance(config, self._config_type):
            raise TypeError(f"expected a {self._config_type.__name__}, got {type(config).__name__}")
        with device.using_device(device.DEVICE_GPU):
            outputs: list[Array] = self._call("apply", inputs, config._live())
        return outputs


class MetalKernel(_Kernel):
    """A kernel in Metal. `source` is its body, which sees each input and output under its name."""

    _stem, _backend, _config_type = "metal_kernel", "Metal", MetalKernelConfig

    def __init__(
        self,
        name: str,
        input_names: Iterable[str],
        output_names: Iterable[str],
        source: str,
        header: str = "",
        ensure_row_contiguous: bool = True,
        atomic_outputs: bool = False,
    ) -> None:
        names, texts = (input_names, output_names), (source, header)
        super().__init__(name, names, texts, ensure_row_contiguous, atomic_outputs)


class CudaKernel(_Kernel):
    """The same in CUDA. `shared_memory` is the bytes of dynamic shared memory for each group."""

    _stem, _backend, _config_type = "cuda_kernel", "CUDA", CudaKernelConfig

    def __init__(
        self,
        name: str,
        input_names: Iterable[str],
        output_names: Iterable[str],
        source: str,
        header: str = "",
        ensure_row_contiguous: bool = True,
        shared_memory: int = 0,
    ) -> None:
        names, texts = (input_names, output_names), (source, header)
        super().__init__(name, names, texts, ensure_row_contiguous, shared_memory)


def new_metal_kernel(*arguments: Any, **keywords: Any) -> MetalKernel:
    """`MetalKernel(...)`, under Go's name."""
    return MetalKernel(*arguments, **keywords)


def new_metal_kernel_config() -> MetalKernelConfig:
    """A MetalKernelConfig for one thread and no outputs."""
    return MetalKernelConfig()
