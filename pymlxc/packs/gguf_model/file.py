"""A GGUF model's metadata and tensors, gathered from its files and checked against their sizes."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pymlxc.common.extras import require
from pymlxc.common.records import errors_about
from pymlxc.packs.gguf_header import Header, parts_of, read_header
from pymlxc.packs.layout import listed
from pymlxc.packs.settings import Settings

_CHUNK_VALUES = 1 << 20


@dataclass(frozen=True)
class Tensor:
    """A tensor that lies whole in its file."""

    file: Path
    start: int
    kind: Any  # the gguf package's GGMLQuantizationType
    shape: tuple[int, ...]
    row_bytes: int

    def rows(self) -> Iterator[NDArray[np.uint8]]:
        """The stored bytes, a few rows at a time."""
        count, step = math.prod(self.shape[:-1]), max(_CHUNK_VALUES // self.shape[-1], 1)
        with self.file.open("rb") as stream:
            stream.seek(self.start)
            for first in range(0, count, step):
                rows = np.empty((min(step, count - first), self.row_bytes), np.uint8)
                if stream.readinto(rows.data) != rows.size:
                    raise ValueError(f"{self.file} was cut short after it was opened")
                yield rows


class GGUFFile(NamedTuple):
    """The first file's header, and the tensors of all."""

    path: Path
    header: Header
    tensors: Mapping[str, Tensor]

    @property
    def architecture(self) -> str:
        """llama.cpp's name for it."""
        return str(self.header.metadata.get("general.architecture", ""))

    @property
    def is_bare(self) -> bool:
        """Whether it holds only a folder's weights, under transformers' names, as go-mlx's do."""
        return any(name.endswith("embed_tokens.weight") for name in self.tensors)

    def section(self, prefix: str) -> Settings:
        """The keys that begin with `prefix` and a dot."""
        values = {
            key[len(prefix) + 1 :]: value.tolist() if isinstance(value, np.ndarray) else value
            for key, value in self.header.metadata.items()
            if key.startswith(f"{prefix}.")
        }
        return Settings(values, prefix)


def open_gguf(path: Path) -> GGUFFile:
    """Open a model by any of its files."""
    files = parts_of(path)
    if missing := [file.name for file in files if not file.exists()]:
        raise FileNotFoundError(f"the split model {path} lacks {listed(missing)}")
    states = [(each.st_ino, each.st_size, each.st_ctime_ns) for each in map(Path.stat, files)]
    return _open(tuple(files), tuple(states))


@lru_cache(maxsize=1)  # The weights, the config and the tokenizer each ask, and a header is long.
def _open(files: tuple[Path, ...], _states: object) -> GGUFFile:
    headers = [read_header(file) for file in files]
    tensors: dict[str, Tensor] = {}
    for file, header in zip(files, headers, strict=True):
        with errors_about(f"{file} is not a valid GGUF file"):
            tensors |= _located(file, header)
    model = GGUFFile(files[0], headers[0], tensors)
    with errors_about(model.path):
        split, found = model.section("split"), sum(len(header.tensors) for header in headers)
        count = max(split.integer("count", 1, minimum=0), 1)
        if count != len(files) or {found, split.integer("tensors.count", found, 0)} != {
            len(tensors)
        }:
            raise ValueError(
                f"the {count} parts of this split model must all be in its folder, and have names "
                f"that end as in -00001-of-{count:05}.gguf"
            )
    return model


def _located(file: Path, header: Header) -> dict[str, Tensor]:
    gguf = require("gguf", "gguf")
    alignment = header.metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1:
        raise ValueError(f"its alignment is {alignment!r:.40}")
    data = end = header.size + -header.size % alignment
    size, tensors = file.stat().st_size, {}
    for name, (offset, kind, shape) in sorted(header.tensors.items(), key=lambda t: t[1].offset):
        if kind not in gguf.GGML_QUANT_SIZES:
            raise ValueError(f"{name} has the type {kind}, which the gguf package does not know")
        values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        if not shape or not all(shape) or shape[-1] % values:
            raise ValueError(f"{name} has the shape {list(shape)}, which its type cannot hold")
        if data + offset < end:  # Sharing bytes, a small file could claim any amount of memory.
            raise ValueError(f"{name} overlaps another tensor")
        row_bytes = shape[-1] // values * block_bytes
        end = data + offset + math.prod(shape[:-1]) * row_bytes
        if end > size:
            raise ValueError(f"it is cut short: {name} ends at byte {end:,} of {size:,}")
        tensors[name] = Tensor(
            file, data + offset, gguf.GGMLQuantizationType(kind), shape, row_bytes
        )
    return tensors
