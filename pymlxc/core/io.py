"""Loading and saving named arrays as safetensors, by path or through a stream."""

import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

from pymlxc.common.atomic import atomic_file
from pymlxc.common.records import StrPath
from pymlxc.core.arrays import Array, live
from pymlxc.core.tensorfile import TensorFile, TensorSpec, write_tensors

_BLOCK = 2**20


def load_safetensors(path: StrPath) -> Iterator[tuple[str, Array]]:
    """Each name and array of a file, in name order, read as the iterator reaches it."""
    file = TensorFile(path)
    return ((name, file.read(name)) for name in file.specs)


def all_tensors(tensors: Iterator[tuple[str, Array]], source: object) -> dict[str, Array]:
    found = dict(tensors)
    if not found:
        raise ValueError(f"{source} holds no tensors")
    return found


def load_all_safetensors(path: StrPath) -> dict[str, Array]:
    """All the arrays of a file, by name. A file without any raises."""
    return all_tensors(load_safetensors(path), path)


def load_safetensors_from_reader(
    reader: IO[bytes], size: int, label: str = "the stream"
) -> Iterator[tuple[str, Array]]:
    """`load_safetensors` of a stream's next `size` bytes. `label` names it in errors."""
    with tempfile.TemporaryDirectory() as folder:
        # MLX would call a reader from its own threads, long after this returns.
        copy = Path(folder, "tensors.safetensors")
        with copy.open("wb") as target:
            while (remaining := size - target.tell()) > 0:
                block = reader.read(min(remaining, _BLOCK))
                if not block:
                    raise ValueError(f"{label} ends after {target.tell()} of {size} bytes")
                target.write(block)
        file = TensorFile(copy, label)
        return iter([(name, file.read(name)) for name in file.specs])


def load_all_safetensors_from_reader(
    reader: IO[bytes], size: int, label: str = "the stream"
) -> dict[str, Array]:
    """`load_all_safetensors` of a stream's next `size` bytes."""
    return all_tensors(load_safetensors_from_reader(reader, size, label), label)


def save_safetensors_to_writer(
    writer: IO[bytes],
    size: int,
    label: str,
    tensors: Mapping[str, Array],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write arrays to a stream. `size` and `label` mirror Go's signature and are not needed."""
    if not isinstance(tensors, Mapping):
        raise TypeError(f"expected a dict of Arrays, got {type(tensors).__name__}")
    specs = {name: TensorSpec(live(a).dtype, a.shape) for name, a in tensors.items()}
    write_tensors(writer, specs, tensors.__getitem__, metadata)


def save_safetensors(
    path: StrPath, weights: Mapping[str, Array], metadata: Mapping[str, str] | None = None
) -> None:
    """Write arrays to a file, atomically: a failure leaves whatever was there before.

    Example:
        >>> mlx.save_safetensors("weights.safetensors", {"w": mlx.ones((2, 3))})
        >>> mlx.load_all_safetensors("weights.safetensors")["w"].shape
        (2, 3)
    """
    with atomic_file(path) as stream:
        save_safetensors_to_writer(stream, 0, str(path), weights, metadata)


def map_get(tensors: Mapping[str, Array], key: str) -> tuple[Array | None, bool]:
    """Go's map lookup: the array or None, and whether it is there."""
    return tensors.get(key), key in tensors
