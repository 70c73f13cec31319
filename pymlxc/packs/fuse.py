"""Fuse a LoRA adapter into a model's weights on disk: W + scale * B @ A."""

import threading
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pymlxc import core as mx
from pymlxc.common.atomic import write_json
from pymlxc.common.options import configured
from pymlxc.common.records import OMITEMPTY, StrPath
from pymlxc.core.tensorfile import TensorSpec
from pymlxc.packs import output
from pymlxc.packs.adapted import Adaptation, Rounding
from pymlxc.packs.adapters.files import LoRAAdapterInfo
from pymlxc.packs.base_model import adapter_base
from pymlxc.packs.layout import INDEX_FILE
from pymlxc.packs.output import LORA_FUSE_PROVENANCE_FILE, Piece
from pymlxc.packs.pack import inspect_model_pack
from pymlxc.packs.pack_types import ModelPack
from pymlxc.packs.quantization import quantization_table, quantize_rows
from pymlxc.packs.renaming import for_mlx_lm, for_transformers
from pymlxc.packs.source import DenseTensor, quantized_parts, quantized_specs


@dataclass
class FuseLoRAOptions:
    """What to fuse, and how wide to write it.

    Without `model_path`, the model is the one that the adapter names.
    `dtype` applies to every floating tensor; by default each keeps its own. On a quantised base
    the changed layers are written dense, unless `requantize` packs them again; `dequantize`
    writes all layers dense.
    """

    model_path: StrPath = ""
    adapter_path: StrPath = ""
    output_path: StrPath = ""
    labels: dict[str, str] = field(default_factory=dict, metadata=OMITEMPTY)
    dtype: mx.DType | str | None = field(default=None, metadata=OMITEMPTY)
    dequantize: bool = field(default=False, metadata=OMITEMPTY)
    requantize: bool = field(default=False, metadata=OMITEMPTY)


@dataclass
class FuseLoRAResult:
    """Where the fused pack is, and how much of the update it kept.

    `update_kept` is how far the weights moved in the update's direction, as a share of the update.
    `survival` is stricter, and counts rounding in any direction: 1 - |error|^2 / |update|^2 over
    all layers, and at least 0.
    """

    output_path: str
    weight_path: str
    weight_files: list[str] = field(metadata=OMITEMPTY)
    provenance_path: str
    pack: ModelPack
    adapter: LoRAAdapterInfo
    fused_weights: int
    fused_weight_keys: list[str] = field(metadata=OMITEMPTY)
    survival: float
    layer_survival: dict[str, float]
    update_kept: float = 1.0


@dataclass
class LoRAFuseProvenance:
    """The content of adapter_provenance.json. go-mlx's files have no `survival`."""

    version: int = output.PROVENANCE_VERSION
    source_model: ModelPack = field(default_factory=ModelPack)
    adapter: LoRAAdapterInfo = field(default_factory=LoRAAdapterInfo)
    output_weight: str = ""
    output_weights: list[str] = field(default_factory=list, metadata=OMITEMPTY)
    fused_weight_keys: list[str] = field(default_factory=list)
    labels: dict[str, str] = field(default_factory=dict, metadata=OMITEMPTY)
    survival: float | None = None


def fuse_lora_into_model_pack(
    opts: FuseLoRAOptions | None = None,
    *,
    cancel: threading.Event | None = None,
    progress: bool = False,
    **keywords: Any,
) -> FuseLoRAResult:
    """Write a model folder that has an adapter's update added into its weights.

    The sum is taken in float32 and rounded once, with a warning if rounding takes back much of the
    update. One tensor is in memory at a time, and the output appears whole or not at all.

    Args:
        opts: The options as one object.
        **keywords: Its fields, such as `adapter_path`, `output_path` (a new folder) and `dtype`.
            Without `model_path`, the model is the one that the adapter names.

    Example:
        >>> mlx.new_lora(mlx.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")).save("adapter")
        >>> result = mlx.fuse_lora_into_model_pack(adapter_path="adapter", output_path="fused")
        >>> tuned = mlx.load_model("fused")
    """
    options = configured(FuseLoRAOptions, opts, keywords)
    if options.dequantize and options.requantize:
        raise ValueError("dequantize and requantize exclude each other")
    dtype = output.output_dtype(options.dtype)
    options.model_path = options.model_path or adapter_base(options.adapter_path)
    target = output.check_output(options.output_path, options.model_path, options.adapter_path)
    adaptation = Adaptation(options.model_path, options.adapter_path)
    source, info, carried = adaptation.source, adaptation.info, adaptation.adapter.carried
    fusion = _Fusion(adaptation, dtype, options)
    pieces = fusion.pieces()

    with output.new_pack(target, source, output.total_bytes(pieces), carried) as staging:
        had_index = (source.root / INDEX_FILE).exists()
        files = output.write_weights(
            staging, pieces, "fusing", index=had_index, cancel=cancel, progress=progress
        )
        changes = adaptation.config_changes()
        output.write_config(
            staging, source, dtype, fusion.quantization(), changes, adaptation.fused
        )
        keys, rounding = sorted(fusion.layers), sum(fusion.rounding.values(), Rounding())
        provenance = LoRAFuseProvenance(
            source_model=source.pack,
            adapter=info,
            output_weight=files[0],
            output_weights=files,
            fused_weight_keys=keys,
            labels=options.labels,
            survival=rounding.survival,
        )
        write_json(staging / LORA_FUSE_PROVENANCE_FILE, provenance)

    requantised = any(name in fusion.packed for name in keys)
    rounding.warn_if_lost("do not requantise" if requantised else "write float32 (--dtype float32)")
    return FuseLoRAResult(
        output_path=str(target),
        weight_path=str(target / files[0]),
        weight_files=[str(target / file) for file in files],
        provenance_path=str(target / LORA_FUSE_PROVENANCE_FILE),
        pack=inspect_model_pack(target),
        adapter=info,
        fused_weights=len(keys),
        fused_weight_keys=keys,
        survival=rounding.survival,
        layer_survival={name: fusion.rounding[name].survival for name in keys},
        update_kept=rounding.kept,
    )


class _Fusion:
    """Plans the output's tensors, and measures the rounding error of those that it computes."""

    def __init__(
        self, adaptation: Adaptation, dtype: mx.DType | None, options: FuseLoRAOptions
    ) -> None:
        self._adaptation, self._dtype, self.layers = adaptation, dtype, adaptation.layers
        self._source = source = adaptation.source
        # transformers reads MXFP4 only if all experts are, so a change to one widens them all.
        widens = self._is_shipped_mxfp4() and not source.quantized.keys().isdisjoint(self.layers)
        widens = options.dequantize or (widens and not options.requantize)
        self.packed = {
            name: settings
            for name, settings in source.quantized.items()
            if not widens and (options.requantize or name not in self.layers)
        }
        self.rounding = {name: Rounding() for name in self.layers}

    def pieces(self) -> list[Piece]:
        source, pieces = self._source, []
        for name in source.specs:
            if name in self.layers:
                pieces.append(self._fused_piece(name))
            elif name in self.packed:
                parts = quantized_parts(name, self.packed[name])
                pieces += [output.copied(source, part, self._dtype) for part in parts]
            elif name in source.quantized:
                pieces.append(output.dense(source, name, self._dtype))
            else:
                pieces.append(output.copied(source, name, self._dtype))
        pieces += map(self._fused_piece, self._adaptation.origins)
        is_for_mlx = self.packed and not self._is_shipped_mxfp4()
        return (for_mlx_lm if is_for_mlx else for_transformers)(source, pieces)

    def quantization(self) -> dict[str, Any] | None:
        """config.json's entry for the output."""
        if not self.packed or self._source.quantization is None:
            return None
        if self._is_shipped_mxfp4():
            return dict(self._source.raw_config["quantization_config"])
        layers = {name: self.packed.get(name) for name in self._source.quantized}
        return quantization_table(self._source.quantization, layers)

    def _is_shipped_mxfp4(self) -> bool:
        """Whether the base is in the form of MXFP4 that transformers reads, as gpt-oss ships."""
        method = (self._source.raw_config.get("quantization_config") or {}).get("quant_method")
        return method == "mxfp4"

    def _fused_piece(self, name: str) -> Piece:
        origin, stored = self._adaptation.origins.get(name, name), self._adaptation.spec(name)
        spec = TensorSpec(self._dtype or stored.dtype, stored.shape)
        settings = self.packed.get(name)
        specs = quantized_specs(name, spec, settings) if settings else {name: spec}
        compute = partial(self._fuse, name, spec, list(specs.values()))
        return Piece(output.shard_of(self._source, origin), specs, compute)

    def _fuse(self, name: str, spec: TensorSpec, specs: list[TensorSpec]) -> list[mx.Array]:
        settings, dtype, blocks = self.packed.get(name), spec.dtype, []
        for base, update in self._adaptation.blocks(name):
            if settings is None:
                parts = [output.rounded(name, base + update, dtype)]
            else:
                parts = quantize_rows(name, base + update, dtype, settings)
            blocks.append(parts)
            written = DenseTensor(base.shape, parts, settings).whole()
            self.rounding[name].add(base, update, written)
        return output.joined(blocks, specs)
