"""safetensors files, a tensor at a time: a checked reader and the one streaming writer."""

import contextlib
import dataclasses
import json
import math
import os
import stat
import struct
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO

from pymlxc.core import evaluation, host
from pymlxc.core.arrays import Array
from pymlxc.core.dtype import DType
from pymlxc.core.native import c_string, lib
from pymlxc.core.shaping import checked_shape

_METADATA = "__metadata__"


@dataclasses.dataclass(frozen=True)
class TensorSpec:
    dtype: DType
    shape: tuple[int, ...]

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def readable_file(path: str | os.PathLike[str]) -> Path:
    """`path`, known to be a plain file. Opening a pipe would hang, and MLX's errors are vague."""
    path = Path(path)
    mode = path.stat().st_mode
    if not stat.S_ISREG(mode):
        kind = IsADirectoryError if stat.S_ISDIR(mode) else OSError
        raise kind(f"{path} is not a regular file")
    path.open("rb").close()
    return path


@contextlib.contextmanager
def native_path(path: Path) -> Iterator[bytes]:
    """A name for the file that has no % in it, since Apple's mlx-c gives MLX's errors to printf."""
    if "%" not in str(path):
        yield os.fsencode(path)
        return
    with scratch_folder() as folder:
        link = Path(folder, "file" + path.suffix.replace("%", ""))
        link.symlink_to(path.absolute())
        yield os.fsencode(link)


def scratch_folder() -> contextlib.AbstractContextManager[str]:
    """A temporary folder that is safe to name to MLX; see `native_path`."""
    return tempfile.TemporaryDirectory(dir="/tmp" if "%" in tempfile.gettempdir() else None)


class TensorFile:
    """An open safetensors file whose header has been checked against its size."""

    def __init__(
        self, path: str | os.PathLike[str], label: str | None = None, takes_fp8: bool = False
    ) -> None:
        import safetensors  # Its import is left out of ours.

        self.path = readable_file(path)
        self.specs: dict[str, TensorSpec] = {}
        self.fp8: set[str] = set()  # With `takes_fp8`, the E4M3 tensors, which are read as bytes.
        self._identity = self._identify()
        try:
            with safetensors.safe_open(self.path, framework="numpy") as header:
                self.metadata: dict[str, str] = header.metadata() or {}
                for name in sorted(header.keys()):
                    tensor = header.get_slice(name)
                    if takes_fp8 and tensor.get_dtype() == "F8_E4M3":
                        self.fp8.add(name)
                    dtype = DType.UINT8 if name in self.fp8 else DType.parse(tensor.get_dtype())
                    self.specs[name] = TensorSpec(dtype, checked_shape(tensor.get_shape()))
        except (safetensors.SafetensorError, ValueError) as error:
            raise ValueError(f"{label or path} is not a usable safetensors file: {error}") from None
        self._lazy: dict[str, Array] = {}

    def _identify(self) -> tuple[int, int, int]:
        status = self.path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns

    def read(self, name: str) -> Array:
        """The tensor, evaluated, so that nothing depends on the file afterwards."""
        if name not in self.specs:
            raise KeyError(f"{self.path} has no tensor {name!r}")
        if self._identify() != self._identity:
            raise OSError(f"{self.path} changed while it was being read")
        if any(spec.dtype is DType.FLOAT64 for spec in self.specs.values()):
            return self._read_without_mlx(name)
        if name not in self._lazy:
            with native_path(self.path) as file:
                tensors, _ = lib.mlx_load_safetensors(file)
            get = lib.mlx_map_string_to_array_get
            self._lazy = {key: get(tensors, c_string(key)) for key in self.specs}
        array = self._lazy.pop(name)
        evaluation.eval(array)
        return array

    def _read_without_mlx(self, name: str) -> Array:
        """MLX refuses a whole file that has a float64 tensor in it."""
        spec = self.specs[name]
        with self.path.open("rb") as stream:
            (length,) = struct.unpack("<Q", stream.read(8))
            start = json.loads(stream.read(length))[name]["data_offsets"][0]
            stream.seek(start, os.SEEK_CUR)
            return host.from_bytes(stream.read(spec.num_bytes), spec.shape, spec.dtype)


def write_tensors(
    stream: IO[bytes],
    specs: Mapping[str, TensorSpec],
    produce: Callable[[str], Array],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write a safetensors file, asking `produce` for one tensor at a time.

    They are asked for in the order of `specs`, with odd sizes last, which aligns them all.
    """
    if _METADATA in specs:
        raise ValueError(f"{_METADATA} is reserved and cannot name a tensor")
    for text in (*specs, *(metadata or {}), *(metadata or {}).values()):
        c_string(text)
    names = sorted(specs, key=lambda name: -math.gcd(specs[name].num_bytes, 8))
    header: dict[str, object] = {_METADATA: dict(metadata)} if metadata else {}
    offset = 0
    for name in names:
        spec = specs[name]
        span = [offset, offset := offset + spec.num_bytes]
        header[name] = {
            "dtype": spec.dtype.safetensors_name,
            "shape": list(spec.shape),
            "data_offsets": span,
        }
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    stream.write(struct.pack("<Q", len(encoded)) + encoded)
    for name in names:
        _write_tensor(stream, name, specs[name], produce(name))


def _write_tensor(stream: IO[bytes], name: str, spec: TensorSpec, array: Array) -> None:
    if (array.dtype, array.shape) != (spec.dtype, tuple(spec.shape)):
        raise ValueError(f"{name} was announced as {spec} but is {array.dtype} {array.shape}")
    for block in host.stored_blocks(array):
        remaining = memoryview(block)
        while remaining:
            # An unbuffered stream may take only part of it.
            remaining = remaining[stream.write(remaining) or len(remaining) :]
