"""Summarise a GGUF file from its header.

The gguf package's reader builds an array for every token, which takes seconds, and trusts the
file's counts. This one skips what it does not need and checks each count against the file's size.
"""

import os
import re
import struct
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pymlxc.common.records import OMITEMPTY, SKIP, StrPath, errors_about, read_json, untagged
from pymlxc.core.gguf_io import ARRAY, MOST_AXES, SCALARS, STRING, HeaderReader
from pymlxc.packs import gguf_types
from pymlxc.packs.families import architecture_of
from pymlxc.packs.gguf_types import GGUFTensorInfo, GGUFValidationIssue
from pymlxc.packs.layout import CONFIG_FILE, files_ending

_MAX_NESTING = 4
_LAYER = re.compile(r"\b(?:blk|layers)\.(\d{1,9})\.")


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
    quant_type: str = ""  # such as "q4_k_m" or "f16"
    quant_family: str = ""
    tensors: list[GGUFTensorInfo] = field(default_factory=list, repr=False, metadata=SKIP)
    validation_issues: list[GGUFValidationIssue] = field(default_factory=list, metadata=OMITEMPTY)

    def valid(self) -> bool:
        """Whether every tensor has a known type, and a shape that fits it."""
        return not any(issue.severity == "error" for issue in self.validation_issues)


def read_gguf_info(model_path: StrPath) -> GGUFInfo:
    """Read the header of a GGUF file, or of the only one in a folder.

    What the header lacks comes from a `config.json` beside the file.
    """
    path = _only_gguf(Path(os.path.abspath(os.path.expanduser(model_path))))
    with path.open("rb") as stream, errors_about(f"{path} is not a valid GGUF file"):
        metadata, tensors = _Header(stream).read()
    config = _config_beside(path)
    architecture = str(metadata.get("general.architecture") or architecture_of(config))

    def size(config_key: str, *keys: str) -> int:
        values = [*(metadata.get(key.format(architecture)) for key in keys), config.get(config_key)]
        return next((value for value in values if value and isinstance(value, int)), 0)

    layers = [int(found[1]) + 1 for tensor in tensors if (found := _LAYER.search(tensor.name))]
    kind = _nominal_type(metadata.get("general.file_type"), tensors)
    bits, group = gguf_types.bits_and_block(kind)
    return GGUFInfo(
        path=str(path),
        architecture=architecture,
        vocab_size=size("vocab_size", "{}.vocab_size", "tokenizer.ggml.tokens"),
        hidden_size=size("hidden_size", "{}.embedding_length"),
        num_layers=size("num_hidden_layers", "{}.block_count") or max(layers, default=0),
        context_length=size("max_position_embeddings", "{}.context_length"),
        quant_bits=bits if group else 0,
        quant_group=group,
        tensor_count=len(tensors),
        metadata_count=len(metadata),
        quant_type=kind,
        quant_family=gguf_types.family(kind),
        tensors=tensors,
        validation_issues=[issue for each in tensors for issue in gguf_types.tensor_issues(each)],
    )


def _config_beside(path: Path) -> dict[str, Any]:
    """Its keys, with those of its text model. The file is whole without a readable one."""
    with suppress(OSError, ValueError, TypeError):
        config = read_json(path.with_name(CONFIG_FILE))
        return {**(config.get("text_config") or {}), **config}
    return {}


def _only_gguf(path: Path) -> Path:
    if not path.is_dir():
        return path
    files = files_ending(path, ".gguf")
    if not files:
        raise FileNotFoundError(f"{path} holds no GGUF file")
    if len(files) > 1:
        raise ValueError(f"{path} holds {len(files)} GGUF files; name one of them")
    return files[0]


def _nominal_type(file_type: Any, tensors: list[GGUFTensorInfo]) -> str:
    """The one that the file states, or else the one that most of its values have."""
    values: Counter[str] = Counter()
    for tensor in tensors:
        values[tensor.type_name] += tensor.elements
    return gguf_types.FILE_TYPES.get(file_type) or max(values, key=values.__getitem__, default="")


class _Header(HeaderReader):
    def read(self) -> tuple[dict[str, Any], list[GGUFTensorInfo]]:
        """The metadata, with an array as its length, and the tensors."""
        if self._take(4) != b"GGUF":
            raise ValueError("it does not begin with GGUF")
        if (version := self._number("I")) not in (2, 3):
            raise ValueError(f"it has version {version}; little-endian versions 2 and 3 are read")
        tensor_count, metadata_count = self._count(24), self._count(13)
        metadata = {self._text(): self._value(self._number("I")) for _ in range(metadata_count)}
        tensors = []
        for _ in range(tensor_count):
            name, dimensions = self._text(), self._number("I")
            if dimensions > MOST_AXES:
                raise ValueError(f"the tensor {name!r:.80} has {dimensions} dimensions")
            shape = [self._number("Q") for _ in range(dimensions)]
            tensors.append(
                gguf_types.tensor_info(name, shape, self._number("I"), self._number("Q"))
            )
        self._need(max((tensor.offset for tensor in tensors), default=0))
        return metadata, tensors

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
