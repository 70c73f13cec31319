"""Write a model whose tensors are in memory, in the files and under the names of its source."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pymlxc import core as mx
from pymlxc.common.records import StrPath
from pymlxc.core.tensorfile import TensorSpec
from pymlxc.packs import output
from pymlxc.packs.layout import HEAD, INDEX_FILE, TABLE, canonical_name
from pymlxc.packs.renaming import for_transformers
from pymlxc.packs.source import SourceModel
from pymlxc.packs.tokenizer_files import TokenizerFiles


def write_trained_model(
    path: StrPath,
    source: SourceModel,
    tensors: Mapping[str, mx.Array],
    dtype: mx.DType,
    config_changes: Mapping[str, Any],
    carried: TokenizerFiles,
) -> None:
    """`tensors` go by their canonical names. The source gives the rest, such as a vision tower."""
    head, table = f"{HEAD}.weight", source.stored_names[f"{TABLE}.weight"]
    pieces = []
    for name in source.specs:
        key = canonical_name(name)
        if key in tensors:
            pieces.append(_piece(output.shard_of(source, name), name, tensors[key], dtype))
        elif key != head:  # a stored copy of a tied table would be out of date
            pieces.append(output.copied(source, name, dtype))
    if head in tensors and head not in source.stored_names:
        pieces.append(
            _piece(output.shard_of(source, table), source.head_name, tensors[head], dtype)
        )
    pieces = for_transformers(source, pieces)
    target = Path(path).expanduser().absolute()
    with output.new_pack(target, source, output.total_bytes(pieces), carried) as staging:
        had_index = (source.root / INDEX_FILE).exists()
        output.write_weights(staging, pieces, "", index=had_index, cancel=None, progress=False)
        output.write_config(staging, source, dtype, None, config_changes)


def _piece(file: str, name: str, tensor: mx.Array, dtype: mx.DType) -> output.Piece:
    return output.Piece(
        file, {name: TensorSpec(dtype, tensor.shape)}, lambda: [tensor.astype(dtype)]
    )
