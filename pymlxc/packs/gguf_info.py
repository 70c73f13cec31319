"""Summarise a GGUF file from its header.

The gguf package's reader builds an array for every token, which takes seconds, and trusts the
file's counts. This one skips what it does not need and checks each count against the file's size.
"""

import math
import os
import struct
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pymlxc.common.records import StrPath, errors_about, untagged
from pymlxc.core.gguf_io import ARRAY, MOST_AXES, SCALARS, STRING, HeaderReader
from pymlxc.packs.layout import files_ending

_MAX_NESTING = 4
# Bits and block size, then the ggml tensor types and the llama.cpp file types that have them.
_QUANTIZATIONS = {
    (2, 256): ((10, 16, 17, 22), (10, 19, 20, 21, 28, 29)),
    (3, 256): ((11, 18, 21), (11, 12, 13, 22, 23, 26, 27)),
    (4, 32): ((2, 3, 20), (2, 3, 25)),
    (4, 256): ((12, 23), (14, 15, 30)),
    (5, 32): ((6, 7), (8, 9)),
    (5, 256): ((13,), (16, 17)),
    (6, 256): ((14,), (18,)),
    (8, 32): ((8,), (7,)),
}


@untagged
@dataclass
class GGUFInfo:
    """A GGUF file's main facts. The quantisation is the nominal one, and 0 for float weights."""

    path: str = ""
    architecture: str = ""
    vocab_size: int = 0
    hidden_size: int = 0
    num_layers: int = 0
    context_length: int = 0
    quant_bits: int = 0
    quant_group: int = 0
    tensor_count: int = 0
    metadata_count: int = 0


def read_gguf_info(model_path: StrPath) -> GGUFInfo:
    """Read the header of a GGUF file, or of the only one in a folder."""
    path = _only_gguf(Path(os.path.abspath(os.path.expanduser(model_path))))
    with path.open("rb") as stream, errors_about(f"{path} is not a valid GGUF file"):
        metadata, values_by_type, tensor_count = _Header(stream).read()
    architecture = str(metadata.get("general.architecture", ""))

    def size(key: str) -> int:
        value = metadata.get(key.format(architecture))
        return value if isinstance(value, int) else 0

    bits, group = _quantization(metadata.get("general.file_type"), values_by_type)
    return GGUFInfo(
        path=str(path),
        architecture=architecture,
        vocab_size=size("{}.vocab_size") or size("tokenizer.ggml.tokens"),
        hidden_size=size("{}.embedding_length"),
        num_layers=size("{}.block_count"),
        context_length=size("{}.context_length"),
        quant_bits=bits,
        quant_group=group,
        tensor_count=tensor_count,
        metadata_count=len(metadata),
    )


def _only_gguf(path: Path) -> Path:
    if not path.is_dir():
        return path
    files = files_ending(path, ".gguf")
    if not files:
        raise FileNotFoundError(f"{path} holds no GGUF file")
    if len(files) > 1:
        raise ValueError(f"{path} holds {len(files)} GGUF files; name one of them")
    return files[0]


def _quantization(file_type: object, values_by_type: Counter[int]) -> tuple[int, int]:
    commonest = max(values_by_type, key=values_by_type.__getitem__, default=None)
    for quantization, (tensor_types, file_types) in _QUANTIZATIONS.items():
        if (commonest in tensor_types) if file_type is None else (file_type in file_types):
            return quantization
    return 0, 0


class _Header(HeaderReader):
    def read(self) -> tuple[dict[str, Any], Counter[int], int]:
        """The metadata (an array as its length), each tensor type's values, the tensor count."""
        if self._take(4) != b"GGUF":
            raise ValueError("it does not begin with GGUF")
        if (version := self._number("I")) not in (2, 3):
            raise ValueError(f"it has version {version}; little-endian versions 2 and 3 are read")
        tensor_count, metadata_count = self._count(24), self._count(13)
        metadata = {self._text(): self._value(self._number("I")) for _ in range(metadata_count)}
        values_by_type: Counter[int] = Counter()
        last_offset = 0
        for _ in range(tensor_count):
            name, dimensions = self._text(), self._number("I")
            if dimensions > MOST_AXES:
                raise ValueError(f"the tensor {name!r:.80} has {dimensions} dimensions")
            values = math.prod(self._number("Q") for _ in range(dimensions))
            values_by_type[self._number("I")] += values
            last_offset = max(last_offset, self._number("Q"))
        self._need(last_offset)
        return metadata, values_by_type, tensor_count

    def _count(self, least_bytes_each: int) -> int:
        count: int = self._number("Q")
        self._need(count * least_bytes_each)
        return count

    def _text(self) -> str:
        return self._take(self._count(1)).decode(errors="replace")

    def _value(self, kind: int, depth: int = 0) -> Any:
        if kind in SCALARS:
            return self._number(SCALARS[kind])
        if kind == STRING:
            return self._text()
        if kind != ARRAY or depth > _MAX_NESTING:
            raise ValueError(f"it has a value of unknown type {kind}, or one nested too deeply")
        item_kind = self._number("I")
        if item_kind in SCALARS:
            item_size = struct.calcsize("<" + SCALARS[item_kind])
            return len(self._take(self._count(item_size) * item_size)) // item_size
        count = self._count(8)
        for _ in range(count):
            self._value(item_kind, depth + 1)
        return count
