"""Loading and saving named arrays as GGUF, through MLX.

MLX's parser trusts the file and maps it into memory, so the layout is checked here first.
"""

import math
import os
import shutil
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from pymlxc.common.atomic import atomic_file
from pymlxc.common.records import StrPath, errors_about
from pymlxc.core import evaluation
from pymlxc.core.arrays import Array, ops
from pymlxc.core.io import all_tensors
from pymlxc.core.native import c_string, ffi, lib, query
from pymlxc.core.shaping import checked_shape, contiguous
from pymlxc.core.tensorfile import native_path, readable_file, scratch_folder

STRING, ARRAY, _UINT32 = 8, 9, 4
SCALARS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))  # struct's code by type
# The tensor types that MLX reads, as (weights, bytes) of a block: F32, F16, Q4_0, Q4_1, Q8_0, Q2_K,
# Q4_K, Q6_K, I8, I16, I32 and BF16.
_BLOCKS = {
    0: (1, 4), 1: (1, 2), 2: (32, 18), 3: (32, 20), 8: (32, 34), 10: (256, 84),
    12: (256, 144), 14: (256, 210), 24: (1, 1), 25: (1, 2), 26: (1, 4), 30: (1, 2),
}  # fmt: skip
MOST_AXES = 4


class HeaderReader:
    """Reads a header's fields, raising ValueError at anything that would lead outside the file."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._size = self._left = os.fstat(stream.fileno()).st_size

    def _need(self, size: int) -> None:
        if size > self._left:
            raise ValueError("it is cut short")

    def _take(self, size: int) -> bytes:
        self._need(size)
        self._left -= size
        return self._stream.read(size)

    def _number(self, code: str) -> Any:
        return struct.unpack("<" + code, self._take(struct.calcsize("<" + code)))[0]


class _Header(HeaderReader):
    def check(self) -> None:
        if self._take(4) != b"GGUF" or self._number("I") not in (2, 3):
            raise ValueError("it does not begin like GGUF version 2 or 3")
        tensors, entries = self._count(), self._count()
        alignment = 32
        for _ in range(entries):
            key, kind = self._take(self._count()), self._number("I")
            if key == b"general.alignment" and kind == _UINT32:
                alignment = self._number("I")
            else:
                self._skip_value(kind)
        if not alignment or alignment & (alignment - 1):
            raise ValueError(f"its alignment, {alignment}, is not a power of two")
        end = max((self._tensor_end() for _ in range(tensors)), default=0)
        position = self._stream.tell()
        if tensors and position + -position % alignment + end > self._size:
            raise ValueError("its tensors reach past its end")

    def _count(self) -> int:
        count: int = self._number("Q")
        if count > self._size:
            raise ValueError(f"it claims {count} items in {self._size} bytes")
        return count

    def _skip_value(self, kind: int) -> None:
        count = 1
        if kind == ARRAY:
            kind, count = self._number("I"), self._count()
        if kind == STRING:
            for _ in range(count):
                self._take(self._count())
        elif kind in SCALARS:
            self._take(count * struct.calcsize("<" + SCALARS[kind]))
        else:
            raise ValueError(f"it has metadata of type {kind}, which MLX cannot read")

    def _tensor_end(self) -> int:
        name, axes = self._take(self._count()), self._number("I")
        if axes > MOST_AXES or b"\0" in name or b"%" in name:
            raise ValueError(f"tensor {name[:80]!r} has a bad name or more than {MOST_AXES} axes")
        shape = checked_shape([self._number("Q") for _ in range(axes)])
        kind, offset = self._number("I"), self._number("Q")
        if kind not in _BLOCKS:
            raise ValueError(f"tensor {name!r} is of GGML type {kind}, which MLX cannot read")
        weights, size = _BLOCKS[kind]
        if 0 in shape or (shape or (1,))[0] % weights:
            raise ValueError(f"tensor {name!r} of shape {shape} is not whole blocks of {weights}")
        return int(offset) + math.prod(shape) // weights * size


def load_gguf(path: StrPath) -> Iterator[tuple[str, Array]]:
    """Each name and array of a GGUF file, in name order.

    MLX turns a Q4_0, Q4_1 or Q8_0 `x.weight` into its own codes, `x.scales` and `x.biases`, and
    other quantised tensors into float16.
    """
    file = readable_file(path)
    with file.open("rb") as stream, errors_about(f"{path} is not a usable GGUF file"):
        _Header(stream).check()
    with native_path(file) as name:
        gguf = lib.mlx_load_gguf(name)
    keys = lib.mlx_io_gguf_get_keys(gguf)
    count = lib.mlx_vector_string_size(keys)
    names = [ffi.string(query("char*", lib.mlx_vector_string_get, keys, i)) for i in range(count)]
    return (
        (name.decode(errors="replace"), ops.mlx_io_gguf_get_array(gguf, name))
        for name in sorted(names)
    )


def load_all_gguf(path: StrPath) -> dict[str, Array]:
    """All the arrays of a GGUF file, by name. A file without any raises."""
    return all_tensors(load_gguf(path), path)


def save_gguf(path: StrPath, weights: Mapping[str, Array]) -> None:
    """Write float32, float16 and integer arrays to a GGUF file, atomically.

    The file holds arrays only. `quantize_model_pack_to_gguf` writes a model that llama.cpp runs.
    """
    gguf = lib.mlx_io_gguf_new()
    for name, array in weights.items():
        array = contiguous(array)
        if "%" in name or array.ndim > MOST_AXES or not array.size:
            raise ValueError(f"GGUF cannot hold {name!r} of shape {array.shape}")
        evaluation.eval(array)
        lib.mlx_io_gguf_set_array(gguf, c_string(name), array)
    with scratch_folder() as folder:
        written = Path(folder, "arrays.gguf")
        lib.mlx_save_gguf(os.fsencode(written), gguf)
        with written.open("rb") as source, atomic_file(path) as target:
            shutil.copyfileobj(source, target)
