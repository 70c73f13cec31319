"""Write a model in MLX's affine 4-bit or 8-bit format, as a base for QLoRA that mlx-lm loads."""

import math
import threading
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from pymlxc import core as mx
from pymlxc.common.checks import check_count
from pymlxc.common.options import configured
from pymlxc.common.records import OMITEMPTY, StrPath, to_json
from pymlxc.core.tensorfile import TensorSpec
from pymlxc.packs import output
from pymlxc.packs.config import QUANTIZATION_GROUPS, QuantizationConfig
from pymlxc.packs.layout import is_other_modality
from pymlxc.packs.output import QUANTIZE_PROVENANCE_FILE, Piece
from pymlxc.packs.pack import inspect_model_pack
from pymlxc.packs.pack_types import ModelPack
from pymlxc.packs.source import Floats, SourceModel, quantized_specs

_BITS = (4, 8)
# transformers stacks Gemma 4's experts under bare names; mlx-lm quantises them as these modules.
_EXPERT_MODULES = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


@dataclass
class QuantizeOptions:
    """Which model to quantise, to how many bits, with one scale for how many weights."""

    model_path: StrPath = ""
    output_path: StrPath = ""
    bits: int = 4
    group_size: int = 64
    labels: dict[str, str] = field(default_factory=dict, metadata=OMITEMPTY)


@dataclass
class QuantizeResult:
    """The new pack. `dense_weight_keys` are the matrices whose rows do not divide into groups."""

    output_path: str
    weight_files: list[str]
    provenance_path: str
    pack: ModelPack
    quantized_weights: int
    dense_weight_keys: list[str]
    bits_per_weight: float


def quantize_model_pack(
    opts: QuantizeOptions | None = None,
    *,
    cancel: threading.Event | None = None,
    progress: bool = False,
    **keywords: Any,
) -> QuantizeResult:
    """Quantise a language model's matrices one at a time. Options come as `opts` or as keywords.

    Vision and audio towers are left out, as mlx-lm leaves them out.
    """
    options = configured(QuantizeOptions, opts, keywords)
    check_count("bits", options.bits)
    check_count("group_size", options.group_size)
    if options.bits not in _BITS:
        raise ValueError(f"bits must be 4 or 8, got {options.bits!r}")
    if options.group_size not in QUANTIZATION_GROUPS:
        raise ValueError(f"group_size must be 32, 64 or 128, got {options.group_size!r}")
    target = output.check_output(options.output_path, options.model_path)
    source = SourceModel(options.model_path)
    default = QuantizationConfig(options.group_size, options.bits)

    pieces, layers, values = [], {}, 0
    for tensor in _text_tensors(source):
        is_matrix = tensor.name.endswith(".weight") and len(tensor.spec.shape) > 1
        settings = _settings_for(tensor, default) if is_matrix else None
        if is_matrix:
            layers[tensor.name] = settings
        pieces.append(_piece(source, tensor, settings))
        values += math.prod(tensor.spec.shape)
    if not any(layers.values()):
        raise ValueError(f"no matrix in {source.root} has rows that divide by {default.group_size}")
    if source.quantized:
        warnings.warn(f"{source.root} is already quantised; the errors add up", stacklevel=2)

    with output.new_pack(target, source, output.total_bytes(pieces)) as staging:
        files = output.write_weights(
            staging, pieces, "quantising", index=True, cancel=cancel, progress=progress
        )
        table = quantization_table(default, layers)
        output.write_config(staging, source, None, table)
        output.write_quantize_provenance(staging, source, files, table, options.labels)
    return QuantizeResult(
        output_path=str(target),
        weight_files=[str(target / file) for file in files],
        provenance_path=str(target / QUANTIZE_PROVENANCE_FILE),
        pack=inspect_model_pack(target),
        quantized_weights=sum(map(bool, layers.values())),
        dense_weight_keys=sorted(name for name, settings in layers.items() if not settings),
        bits_per_weight=8 * output.total_bytes(pieces) / values,
    )


def quantize_rows(
    name: str, rows: Floats, dtype: mx.DType, settings: QuantizationConfig
) -> list[mx.Array]:
    """Codes, and scales and biases in `dtype`, for rows `[n, width]` of the tensor `name`."""
    parts = mx.quantize(output.rounded(name, rows, dtype), settings.group_size, settings.bits)
    mx.eval(*parts)
    return list(parts)


def quantization_table(
    default: QuantizationConfig, weights: Mapping[str, QuantizationConfig | None]
) -> dict[str, Any]:
    """config.json's entry as mlx-lm reads it: the default, then the layers that differ from it."""
    table = to_json(default) | {"mode": "affine"}
    for name, settings in sorted(weights.items()):
        if settings != default:
            table[name.removesuffix(".weight")] = to_json(settings) if settings else False
    return table


@dataclass(frozen=True)
class _Tensor:
    """An output tensor: the source's tensor `stored`, or one of `count` equal bands of its rows."""

    name: str
    spec: TensorSpec
    stored: str
    band: int = 0
    count: int = 1


def _text_tensors(source: SourceModel) -> Iterator[_Tensor]:
    """The language model's tensors under the names that mlx-lm's modules have."""
    prefix = "language_model." if source.multimodal else ""
    for name in source.needed_shapes():
        stored = source.stored_names[name]
        if is_other_modality(stored):
            continue
        spec = source.specs[stored]
        owner, _, leaf = name.rpartition(".")
        if not owner.endswith(".experts") or leaf not in _EXPERT_MODULES:
            yield _Tensor(prefix + name, spec, stored)
            continue
        modules = _EXPERT_MODULES[leaf]
        experts, rows, width = spec.shape
        part = TensorSpec(spec.dtype, (experts, rows // len(modules), width))
        for band, module in enumerate(modules):
            full_name = f"{prefix}{owner}.switch_glu.{module}.weight"
            yield _Tensor(full_name, part, stored, band, len(modules))


def _settings_for(tensor: _Tensor, default: QuantizationConfig) -> QuantizationConfig | None:
    if tensor.spec.shape[-1] % default.group_size or not tensor.spec.dtype.is_floating:
        return None
    # A router is tiny, and its errors send tokens to the wrong experts.
    if tensor.name.endswith(".router.proj.weight"):
        return QuantizationConfig(default.group_size, 8)
    return default


def _piece(source: SourceModel, tensor: _Tensor, settings: QuantizationConfig | None) -> Piece:
    name, spec = tensor.name, tensor.spec
    specs = quantized_specs(name, spec, settings) if settings else {name: spec}
    compute = partial(_compute, source, tensor, settings, list(specs.values()))
    return Piece(output.shard_of(source, tensor.stored), specs, compute)


def _compute(
    source: SourceModel,
    tensor: _Tensor,
    settings: QuantizationConfig | None,
    specs: list[TensorSpec],
) -> list[mx.Array]:
    if not tensor.spec.dtype.is_floating:
        return [source.read(tensor.stored)]
    chunks = _band(source.load(tensor.stored).chunks(), tensor)
    if settings is None:
        return [output.assembled(tensor.name, tensor.spec, chunks)]
    blocks = [quantize_rows(tensor.name, rows, tensor.spec.dtype, settings) for rows in chunks]
    return output.joined(blocks, specs)


def _band(chunks: Iterator[Floats], tensor: _Tensor) -> Iterator[Floats]:
    """Keep the rows that belong to `tensor` from each expert's stacked gate and up rows."""
    height, start = math.prod(tensor.spec.shape[-2:-1]), 0
    for chunk in chunks:
        mine = np.arange(start, start + len(chunk)) // height % tensor.count == tensor.band
        start += len(chunk)
        if mine.any():
            yield chunk[mine]
