"""A GGUF file's header, and which files make up a model.

The gguf package's reader builds an array for every token, which takes seconds, and trusts the
file's counts. This one checks each count against the file's size and a limit.
"""

import re
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePath
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pymlxc.common.records import errors_about
from pymlxc.core.gguf_io import ARRAY, MOST_AXES, SCALARS, STRING, HeaderReader
from pymlxc.core.tensorfile import readable_file
from pymlxc.packs.layout import files_ending, listed, weight_files

SUFFIX = ".gguf"
_MAGIC = b"GGUF"
_PART = re.compile(r"(?P<stem>.*)-\d{5}(?P<end>-of-(?P<count>\d{5})\.gguf)", re.IGNORECASE)
_MOST_BYTES, _MOST_ENTRIES, _MOST_NESTING = 256 << 20, 1 << 22, 4
_MOST_NAMES = 1 << 16  # of tensors, and of keys
_Path = TypeVar("_Path", bound=PurePath)


class StoredTensor(NamedTuple):
    """Where a tensor lies."""

    offset: int  # from the start of the file's data
    kind: int  # ggml's number for its type
    shape: tuple[int, ...]  # with the innermost axis last


class Header(NamedTuple):
    """An array of numbers is a NumPy array, and any other a list."""

    metadata: Mapping[str, Any]
    tensors: Mapping[str, StoredTensor]
    size: int


def read_header(path: Path) -> Header:
    """Read all that comes before the tensors' data."""
    with readable_file(path).open("rb") as stream, errors_about(f"{path} is not a valid GGUF file"):
        return _Reader(stream).read()


def is_gguf(path: Path) -> bool:
    """Whether it is a GGUF file by its name, or by its first bytes, as Ollama's have no suffix."""
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return path.suffix.lower() == SUFFIX or stream.read(4) == _MAGIC


def parts_of(path: _Path) -> list[_Path]:
    """All the files of the model that `path` is one of, as llama.cpp names them."""
    if not (part := _PART.fullmatch(path.name)) or not int(part["count"]):
        return [path]
    numbers = range(1, int(part["count"]) + 1)
    return [path.with_name(f"{part['stem']}-{number:05}{part['end']}") for number in numbers]


def models_among(files: Iterable[_Path]) -> list[_Path]:
    """Each model's first file. An `mmproj` file is the vision tower of another."""
    firsts = sorted({parts_of(file)[0] for file in files if file.suffix.lower() == SUFFIX})
    return [file for file in firsts if "mmproj" not in file.name.lower()] or firsts


def is_tagged(file: PurePath, tag: str) -> bool:
    """Whether `tag` is a model's file name, or the end of it, such as `Q4_K_M`, in any case."""
    part = _PART.fullmatch(file.name)
    ending = rf"(.*[-._])?{re.escape(tag)}"
    is_ending = re.fullmatch(ending, part["stem"] if part else file.stem, re.IGNORECASE)
    return bool(is_ending) or tag.lower() == file.name.lower()


def models_in(folder: Path) -> list[Path]:
    """The first file of each GGUF model in a folder."""
    return models_among(files_ending(folder, SUFFIX))


def only_model(path: Path) -> Path:
    """The first file of the model that a GGUF file belongs to, or of the only one in a folder."""
    models = models_in(path) if path.is_dir() else parts_of(path)[:1]
    if not models:
        raise FileNotFoundError(f"{path} holds no GGUF file")
    if len(models) > 1:
        names = listed([model.name for model in models])
        raise ValueError(f"{path} holds {len(models)} GGUF files; name one of them: {names}")
    return models[0]


def model_at(path: Path) -> Path:
    """What stands for the model at a path: its folder, or its first file if it is GGUF."""
    if is_gguf(path):
        return only_model(path)
    folder = path if path.is_dir() else path.parent
    return only_model(folder) if models_in(folder) and not weight_files(folder) else folder


class _Reader(HeaderReader):
    _entries = 0

    def read(self) -> Header:
        if self._take(4) != _MAGIC:
            raise ValueError("it does not begin with GGUF")
        if (version := self._number("I")) not in (2, 3):
            raise ValueError(f"it has version {version}; little-endian versions 2 and 3 are read")
        tensor_count, key_count = self._count(24, _MOST_NAMES), self._count(13, _MOST_NAMES)
        metadata = {self._text(): self._value(self._number("I")) for _ in range(key_count)}
        tensors = {}
        for _ in range(tensor_count):
            name, axes = self._text(), self._number("I")
            if axes > MOST_AXES:
                raise ValueError(f"the tensor {name!r:.80} has {axes} dimensions")
            shape, kind = [self._number("Q") for _ in range(axes)], self._number("I")
            tensors[name] = StoredTensor(self._number("Q"), kind, tuple(reversed(shape)))
        if (len(metadata), len(tensors)) != (key_count, tensor_count):
            raise ValueError("it has two keys or two tensors of one name")
        self._need(max((tensor.offset for tensor in tensors.values()), default=0))
        return Header(metadata, tensors, self._size - self._left)

    def _take(self, size: int) -> bytes:
        if size <= self._left and self._size - self._left + size > _MOST_BYTES:
            raise ValueError(f"its header is longer than the limit of {_MOST_BYTES:,} bytes")
        return super()._take(size)

    def _count(self, least_bytes_each: int, limit: int) -> int:
        count: int = self._number("Q")
        self._need(count * least_bytes_each)
        if count > limit:
            raise ValueError(f"it claims {count:,} entries, where the limit is {limit:,}")
        return count

    def _text(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def _value(self, kind: int, depth: int = 0) -> Any:
        if kind in SCALARS:
            number = self._number(SCALARS[kind])
            # The shortest decimal that gives a float32 is the one that its config had.
            return float(str(np.float32(number))) if SCALARS[kind] == "f" else number
        if kind == STRING:
            return self._text()
        if kind != ARRAY or depth > _MOST_NESTING:
            raise ValueError(f"it has a value of unknown type {kind}, or one nested too deeply")
        item_kind = self._number("I")
        if item_kind in SCALARS:
            code = "<" + SCALARS[item_kind]
            return np.frombuffer(self._take(self._number("Q") * struct.calcsize(code)), code)
        count = self._count(8, _MOST_ENTRIES - self._entries)
        self._entries += count
        return [self._value(item_kind, depth + 1) for _ in range(count)]
