"""Summarise a GGUF file from its header."""

import os
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pymlxc.common.records import OMITEMPTY, SKIP, StrPath, read_json, untagged
from pymlxc.packs import gguf_types
from pymlxc.packs.families import architecture_of
from pymlxc.packs.gguf_header import Header, only_model, read_header
from pymlxc.packs.gguf_types import GGUFTensorInfo, GGUFValidationIssue
from pymlxc.packs.layout import CONFIG_FILE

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
    path = Path(os.path.abspath(os.path.expanduser(model_path)))
    path = only_model(path) if path.is_dir() else path
    header = read_header(path)
    metadata = {key: len(x) if isinstance(x, list) else x for key, x in header.metadata.items()}
    tensors = _tensors(header)
    config = _config_beside(path)
    architecture = str(metadata.get("general.architecture", "")) or architecture_of(config)

    def size(config_key: str, *keys: str) -> int:
        values = [*(metadata.get(key.format(architecture)) for key in keys), config.get(config_key)]
        return next((value for value in values if value and isinstance(value, int)), 0)

    layers = [int(found[1]) + 1 for tensor in tensors if (found := _LAYER.search(tensor.name))]
    kind = nominal_type(header)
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
        tensor_count=size("", "split.tensors.count") or len(tensors),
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


def nominal_type(header: Header) -> str:
    """The one that the file states, or else the one that most of its values have."""
    stated, values = header.metadata.get("general.file_type"), Counter[str]()
    if isinstance(stated, int) and stated in gguf_types.FILE_TYPES:
        return gguf_types.FILE_TYPES[stated]
    for tensor in _tensors(header):
        values[tensor.type_name] += tensor.elements
    return max(values, key=values.__getitem__, default="")


def _tensors(header: Header) -> list[GGUFTensorInfo]:
    return [
        gguf_types.tensor_info(name, list(reversed(shape)), kind, offset)
        for name, (offset, kind, shape) in header.tensors.items()
    ]
