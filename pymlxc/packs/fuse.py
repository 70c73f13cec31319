"""Fuse a LoRA adapter into a model's weights on disk: W + scale * B @ A."""

import math
import threading
import warnings
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from pymlxc import core as mx
from pymlxc.common.atomic import write_json
from pymlxc.common.options import configured
from pymlxc.common.records import OMITEMPTY, StrPath
from pymlxc.core.tensorfile import TensorSpec
from pymlxc.packs import output
from pymlxc.packs.adapter_files import LoRAAdapterInfo, inspect_lora_adapter, read_adapter
from pymlxc.packs.adapter_tables import BaseTables, fitted, with_row_count
from pymlxc.packs.adapter_weights import AdapterWeights
from pymlxc.packs.layout import HEAD, INDEX_FILE, TABLE, TABLES
from pymlxc.packs.output import LORA_FUSE_PROVENANCE_FILE, Piece
from pymlxc.packs.pack import inspect_model_pack
from pymlxc.packs.pack_types import ModelPack
from pymlxc.packs.quantization import quantization_table, quantize_rows
from pymlxc.packs.renaming import for_transformers
from pymlxc.packs.source import DenseTensor, Floats, SourceModel, quantized_parts, quantized_specs

LOW_SURVIVAL = 0.9


@dataclass
class FuseLoRAOptions:
    """What to fuse, and how wide to write it.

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

    `survival` is 1 - |rounding error|^2 / |update|^2 over all layers, and at least 0: 1 when the
    weights hold the update exactly, 0 when they are no nearer to it than the base was.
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
    """Write a model with an adapter's update in its weights, added in float32 and rounded once.

    Options come as `opts` or as keywords. One tensor is in memory at a time, and the output
    appears whole or not at all. Warns when rounding lost more than a tenth of the update.
    """
    options = configured(FuseLoRAOptions, opts, keywords)
    if options.dequantize and options.requantize:
        raise ValueError("dequantize and requantize exclude each other")
    dtype = output.output_dtype(options.dtype)
    target = output.check_output(options.output_path, options.model_path, options.adapter_path)
    adapter, info = read_adapter(options.adapter_path), inspect_lora_adapter(options.adapter_path)
    source = SourceModel(options.model_path)
    fusion = _Fusion(source, adapter, dtype, options)
    pieces = fusion.pieces()

    with output.new_pack(target, source, output.total_bytes(pieces), adapter.carried) as staging:
        had_index = (source.root / INDEX_FILE).exists()
        files = output.write_weights(
            staging, pieces, "fusing", index=had_index, cancel=cancel, progress=progress
        )
        output.write_config(staging, source, dtype, fusion.quantization(), fusion.config_changes())
        keys, survival = sorted(fusion.layers), fusion.survival(*fusion.layers)
        provenance = LoRAFuseProvenance(
            source_model=source.pack,
            adapter=info,
            output_weight=files[0],
            output_weights=files,
            fused_weight_keys=keys,
            labels=options.labels,
            survival=survival,
        )
        write_json(staging / LORA_FUSE_PROVENANCE_FILE, provenance)

    if survival < LOW_SURVIVAL:
        requantised = any(name in fusion.packed for name in keys)
        remedy = "do not requantise" if requantised else "write float32 (--dtype float32)"
        warnings.warn(
            f"only {survival:.0%} of the adapter's update survived rounding, so the fused model "
            f"will differ from the base with its adapter; {remedy}, or keep the adapter separate",
            stacklevel=2,
        )
    return FuseLoRAResult(
        output_path=str(target),
        weight_path=str(target / files[0]),
        weight_files=[str(target / file) for file in files],
        provenance_path=str(target / LORA_FUSE_PROVENANCE_FILE),
        pack=inspect_model_pack(target),
        adapter=info,
        fused_weights=len(keys),
        fused_weight_keys=keys,
        survival=survival,
        layer_survival={name: fusion.survival(name) for name in keys},
    )


class _Fusion:
    """Plans the output's tensors, and measures the rounding error of those that it computes."""

    def __init__(
        self,
        source: SourceModel,
        adapter: AdapterWeights,
        dtype: mx.DType | None,
        options: FuseLoRAOptions,
    ) -> None:
        adapter = fitted(adapter, BaseTables.of(source), source.layer_shapes())
        self._source, self._adapter, self._dtype = source, adapter, dtype
        keys = {*adapter.arrays(), *(TABLES if adapter.vocab_size else ())}
        self._unties = bool(adapter.base_is_tied and adapter.changes_tables)
        self._unties &= not adapter.head_follows
        stored = {key: source.stored_names.get(f"{key}.weight") for key in (*keys, *TABLES)}
        # Each changed tensor with its layer. A stored head that is tied counts as the table.
        self.layers = {name: key for key in keys if (name := stored[key])}
        if adapter.head_follows and (name := stored[HEAD]):
            self.layers[name] = TABLE
        self._origins = {}  # of tensors that the source lacks
        if self._unties and not stored[HEAD] and (table := stored[TABLE]):
            self.layers[source.head_name], self._origins[source.head_name] = HEAD, table
        # transformers reads MXFP4 only if all experts are, so a change to one widens them all.
        widens = self._is_shipped_mxfp4() and not source.quantized.keys().isdisjoint(self.layers)
        widens = options.dequantize or (widens and not options.requantize)
        self.packed = {
            name: settings
            for name, settings in source.quantized.items()
            if not widens and (options.requantize or name not in self.layers)
        }
        self._error_energy = dict.fromkeys(self.layers, 0.0)
        self._update_energy = dict.fromkeys(self.layers, 0.0)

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
        pieces += map(self._fused_piece, self._origins)
        return (
            pieces
            if self.packed and not self._is_shipped_mxfp4()
            else for_transformers(source, pieces)
        )

    def quantization(self) -> dict[str, Any] | None:
        """config.json's entry for the output."""
        if not self.packed or self._source.quantization is None:
            return None
        if self._is_shipped_mxfp4():
            return dict(self._source.raw_config["quantization_config"])
        layers = {name: self.packed.get(name) for name in self._source.quantized}
        return quantization_table(self._source.quantization, layers)

    def config_changes(self) -> dict[str, Any]:
        """What else differs in config.json."""
        size = self._adapter.vocab_size
        return ({"vocab_size": size} if size else {}) | (
            {"tie_word_embeddings": False} if self._unties else {}
        )

    def survival(self, *names: str) -> float:
        update = math.fsum(self._update_energy[name] for name in names)
        error = math.fsum(self._error_energy[name] for name in names)
        return max(1 - error / update, 0.0) if update else 1.0

    def _is_shipped_mxfp4(self) -> bool:
        """Whether the base is in the form of MXFP4 that transformers reads, as gpt-oss ships."""
        method = (self._source.raw_config.get("quantization_config") or {}).get("quant_method")
        return method == "mxfp4"

    def _fused_piece(self, name: str) -> Piece:
        origin = self._origins.get(name, name)
        base = self._source.specs[origin]
        count, *others = base.shape
        if self.layers[name] in TABLES:
            count = self._adapter.vocab_size or count
        spec = TensorSpec(self._dtype or base.dtype, (count, *others))
        settings = self.packed.get(name)
        specs = quantized_specs(name, spec, settings) if settings else {name: spec}
        compute = partial(self._fuse, name, spec, list(specs.values()))
        return Piece(output.shard_of(self._source, origin), specs, compute)

    def _fuse(self, name: str, spec: TensorSpec, specs: list[TensorSpec]) -> list[mx.Array]:
        key, settings, dtype = self.layers[name], self.packed.get(name), spec.dtype
        tensor = self._source.load(self._origins.get(name, name))
        if tensor.shape != spec.shape:
            table = with_row_count(tensor.whole(), spec.shape[0])
            tensor = DenseTensor(spec.shape, [mx.from_numpy(table)])
        blocks, row = [], 0
        for base in tensor.chunks():
            update = self._adapter.change(key, base, row)
            row += len(base)
            if settings is None:
                parts = [output.rounded(name, base + update, dtype)]
            else:
                parts = quantize_rows(name, base + update, dtype, settings)
            blocks.append(parts)
            written = DenseTensor(base.shape, parts, settings).whole()
            self._error_energy[name] += _energy(written - base - update)
            self._update_energy[name] += _energy(update)
        return output.joined(blocks, specs)


def _energy(values: Floats) -> float:
    return float(np.square(values, dtype=np.float64).sum())
