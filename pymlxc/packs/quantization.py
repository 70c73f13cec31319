"""Write a model in MLX's affine 4-bit or 8-bit format, as a base for QLoRA that mlx-lm loads."""

import math
import threading
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pymlxc import core as mx
from pymlxc.common.checks import check_count
from pymlxc.common.options import configured
from pymlxc.common.records import OMITEMPTY, StrPath, to_json
from pymlxc.core.quantized import MODES
from pymlxc.packs import output
from pymlxc.packs.config import QuantizationConfig
from pymlxc.packs.hybrid_layouts import is_convolution
from pymlxc.packs.layout import is_other_modality
from pymlxc.packs.output import QUANTIZE_PROVENANCE_FILE, Piece
from pymlxc.packs.pack import inspect_model_pack
from pymlxc.packs.pack_types import ModelPack
from pymlxc.packs.renaming import for_mlx_lm
from pymlxc.packs.source import Floats, SourceModel, quantized_specs

_BITS = (4, 8)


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
    """Write a copy of a model with 4-bit or 8-bit weights, in MLX's format.

    One matrix is in memory at a time. Vision and audio towers are left out, as in mlx-lm.

    Args:
        opts: The options as one object.
        **keywords: Its fields: `model_path`, `output_path` (a new folder), `bits` (4 or 8) and
            `group_size` (32, 64 or 128), the number of weights that share a scale.

    Example:
        >>> name = "HuggingFaceTB/SmolLM2-135M-Instruct"
        >>> result = mlx.quantize_model_pack(model_path=name, output_path="smol-4bit", bits=4)
        >>> mlx.load_model("smol-4bit").info().quant_bits
        4
    """
    options = configured(QuantizeOptions, opts, keywords)
    check_count("bits", options.bits)
    check_count("group_size", options.group_size)
    if options.bits not in _BITS:
        raise ValueError(f"bits must be 4 or 8, got {options.bits!r}")
    if options.group_size not in MODES["affine"][0]:
        raise ValueError(f"group_size must be 32, 64 or 128, got {options.group_size!r}")
    target = output.check_output(options.output_path, options.model_path)
    source = SourceModel(options.model_path)
    default = QuantizationConfig(options.group_size, options.bits)

    pieces, layers, values = [], {}, 0
    prefix = "language_model." if source.multimodal else ""  # as mlx-lm's modules are named
    for name, shape in source.needed_shapes().items():
        if is_other_modality(stored := source.stored_names[name]):
            continue
        is_matrix = name.endswith(".weight") and len(shape) > 1 and not is_convolution(name)
        settings = _settings_for(source, stored, default) if is_matrix else None
        if is_matrix:
            layers[prefix + name] = settings
        pieces.append(_piece(source, stored, prefix + name, settings))
        values += math.prod(shape)
    pieces = for_mlx_lm(source, pieces)
    if not any(layers.values()):
        raise ValueError(f"no matrix in {source.root} has rows that divide by {default.group_size}")
    if any(own.mode == "affine" for own in source.quantized.values()):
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
    layout = settings.group_size, settings.bits, settings.mode
    parts = mx.quantize(output.rounded(name, rows, dtype), *layout)
    mx.eval(*parts)
    return list(parts)


def quantization_table(
    default: QuantizationConfig, weights: Mapping[str, QuantizationConfig | None]
) -> dict[str, Any]:
    """config.json's entry as mlx-lm reads it: the default, then the layers that differ from it."""
    table = dict(to_json(default))
    for name, settings in sorted(weights.items()):
        if settings != default:
            table[name.removesuffix(".weight")] = settings.entry() if settings else False
    return table


def _settings_for(
    source: SourceModel, stored: str, default: QuantizationConfig
) -> QuantizationConfig | None:
    spec, own = source.specs[stored], source.quantized.get(stored)
    if own and own.mode != "affine":  # gpt-oss was trained for its MXFP4, which is as small.
        return own
    if spec.shape[-1] % default.group_size or not spec.dtype.is_floating:
        return None
    # A router is tiny, and its errors send tokens to the wrong experts.
    if stored.endswith((f".{source.family.experts.router}.weight", ".shared_expert_gate.weight")):
        return QuantizationConfig(default.group_size, 8)
    return default


def _piece(
    source: SourceModel, stored: str, name: str, settings: QuantizationConfig | None
) -> Piece:
    spec = source.specs[stored]
    specs = quantized_specs(name, spec, settings) if settings else {name: spec}

    def compute() -> list[mx.Array]:
        if not spec.dtype.is_floating:
            return [source.read(stored)]
        tensor = source.load(stored)
        if settings is None:
            return [output.assembled(name, spec, tensor.chunks())]
        if settings.mode != "affine":
            return tensor.parts
        blocks = [quantize_rows(name, rows, spec.dtype, settings) for rows in tensor.chunks()]
        return output.joined(blocks, specs.values())

    return Piece(output.shard_of(source, stored), specs, compute)
