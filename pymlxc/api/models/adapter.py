"""A model's LoRA adapter: its layers, its parameters and its life from attaching to merging."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from pymlxc import core as mx
from pymlxc.api.models.batch import Batch, Targets, take_step
from pymlxc.api.models.interfaces import ModelInfo
from pymlxc.api.models.lora_config import (
    InferenceLoRAConfig,
    LoRAConfig,
    layer_paths,
    match_targets,
)
from pymlxc.common.records import StrPath
from pymlxc.core import Array, DType
from pymlxc.models.decoder import Decoder
from pymlxc.models.weights import float_dtype
from pymlxc.nn import AdamW, LoRALinear, new_lora_linear
from pymlxc.packs.adapter_files import (
    AdapterWeights,
    LoRAAdapterInfo,
    inspect_lora_adapter,
    read_adapter,
    write_adapter,
)

__all__ = ["Batch", "LoRAAdapter", "LoRAConfig", "concrete_adapter", "load_adapter", "new_adapter"]


class AdaptableDecoder(Decoder):
    """The `InternalModel` that `training_model` returns: a decoder that knows its adapter."""

    adapter: LoRAAdapter | None = None

    def apply_lora(self, cfg: LoRAConfig | InferenceLoRAConfig | None = None) -> LoRAAdapter:
        """Attach a new adapter, which changes nothing until it is trained."""
        if isinstance(cfg, InferenceLoRAConfig):
            cfg = cfg.concrete()
        return new_adapter(self, cfg or LoRAConfig())

    def info(self) -> ModelInfo:
        """The model's sizes and its current adapter."""
        config = self.config
        info = ModelInfo(
            architecture=config.architecture,
            vocab_size=config.vocab_size,
            num_layers=config.num_layers,
            hidden_size=config.hidden_size,
            quant_bits=config.quantization.bits if config.quantization else 0,
            quant_group=config.quantization.group_size if config.quantization else 0,
            context_length=self.context_limit or config.context_length,
        )
        return info if self.adapter is None else replace(info, adapter=self.adapter.info())


class LoRAAdapter:
    """The `LoRALinear` layers on one model, by names such as `model.layers.0.self_attn.q_proj`.

    A model has one adapter at a time. An unloaded adapter keeps its weights and can be saved.
    """

    def __init__(
        self,
        layers: dict[str, LoRALinear],
        config: LoRAConfig,
        model: AdaptableDecoder,
        source: LoRAAdapterInfo | None = None,
    ) -> None:
        self.layers, self.config, self.model = layers, config, model
        self._source = source  # the files that still hold exactly these weights

    def total_params(self) -> int:
        """The number of trainable values."""
        return sum(layer.param_count() for layer in self.layers.values())

    def sorted_names(self) -> list[str]:
        """The layers' names in byte order, which is the order of the parameters."""
        return sorted(self.layers)

    def all_trainable_params(self) -> list[Array]:
        """A [rank, in] and then B [out, rank] of each layer."""
        return [p for name in self.sorted_names() for p in self.layers[name].trainable_params()]

    def set_all_params(self, params: Sequence[Array]) -> None:
        """Replace the matrices, given in the order of `all_trainable_params`."""
        self._check_params(params)
        self._assign(params)
        self._source = None

    @contextmanager
    def using(self, params: Sequence[Array]) -> Iterator[None]:
        """Use `params` within the block and restore the adapter's own after it, come what may."""
        self._check_params(params)
        own = self.all_trainable_params()
        try:
            self._assign(params)
            yield
        finally:
            self._assign(own)

    @contextmanager
    def disabled(self) -> Iterator[None]:
        """Within the block, the model computes as if it had no adapter."""
        active = [layer for layer in self.layers.values() if layer.base.lora is layer]
        try:
            for layer in active:
                layer.base.lora = None
            yield
        finally:
            if self.model.adapter is self:  # it may have been unloaded or merged meanwhile
                for layer in active:
                    layer.base.lora = layer

    def step(self, batch: Batch, targets: Targets, optimizer: AdamW) -> Array:
        """Train on one batch and return its mean loss. `targets` are already shifted."""
        return self.step_accumulated([batch], [targets], optimizer)

    def step_accumulated(
        self, batches: Sequence[Batch], targets: Sequence[Targets], optimizer: AdamW
    ) -> Array:
        """Make one update from several batches, weighing every token alike."""
        self._check_attached("train")
        if any(layer.base.lora is not layer for layer in self.layers.values()):
            raise ValueError("cannot train an adapter while it is disabled")
        with mx.using_device(self.model.device):
            return take_step(self, batches, targets, optimizer)

    def save(self, path: StrPath, format: str = "go-mlx") -> None:
        """Write the adapter as `go-mlx`, `mlx-lm` or `peft` does, to a folder or a weight file."""
        write_adapter(path, self.weights(), format=format, num_layers=self.model.num_layers())

    def weights(self) -> AdapterWeights:
        """The matrices and scales, apart from any model."""
        if not self.layers:
            raise ValueError("the adapter is empty: it was merged into its model")
        return AdapterWeights(
            pairs={name: (layer.a, layer.b) for name, layer in self.layers.items()},
            scales={name: layer.scale for name, layer in self.layers.items()},
            rank=self.config.rank,
            alpha=self.config.alpha,
            dropout=self.config.dropout,
            multimodal=bool(self.model.config.raw.get("text_config")),
            base_model=self.model.name,
        )

    def info(self) -> LoRAAdapterInfo:
        """The adapter's settings; its name, path and hash too while it is as it was loaded."""
        config = self.config
        return self._source or LoRAAdapterInfo(
            rank=config.rank,
            alpha=config.alpha,
            scale=config.scale,
            target_keys=list(config.target_keys),
        )

    def merge(self, dtype: DType | str = mx.DTYPE_FLOAT32) -> None:
        """Add `scale * B @ A` to each base weight in float32, and leave the adapter empty.

        The changed layers become dense in `dtype`. 16 bits would round a small update away.
        """
        if not self.layers:
            return
        self._check_attached("merge")
        dtype = float_dtype("dtype", dtype)
        with mx.using_device(self.model.device):
            for name, layer in list(self.layers.items()):
                base = layer.base
                merged = (base.dense_weight(mx.DTYPE_FLOAT32) + layer.delta()).astype(dtype)
                mx.eval(merged)
                base.weight, base.scales, base.biases, base.lora = merged, None, None, None
                base.group_size = base.bits = 0
                del self.layers[name]
        self.model.adapter = None

    def unload(self) -> None:
        """Take the adapter off its model, which is then as it was before."""
        if self.model.adapter is self:
            for layer in self.layers.values():
                layer.base.lora = None
            self.model.adapter = None

    def _assign(self, params: Sequence[Array]) -> None:
        for index, name in enumerate(self.sorted_names()):
            self.layers[name].set_params(params[2 * index], params[2 * index + 1])

    def _check_params(self, params: Sequence[Array]) -> None:
        own = self.all_trainable_params()
        if len(params) != len(own):
            raise ValueError(f"the adapter has {len(own)} matrices, got {len(params)}")
        for index, (new, old) in enumerate(zip(params, own, strict=True)):
            if not isinstance(new, Array):
                raise TypeError(f"parameter {index} must be an Array, got {type(new).__name__}")
            if new.shape != old.shape:
                name = f"{self.sorted_names()[index // 2]}.lora_{'ab'[index % 2]}"
                raise ValueError(f"{name} has shape {list(old.shape)}, got {list(new.shape)}")

    def _check_attached(self, action: str) -> None:
        if self.model.adapter is not self:
            raise ValueError(f"cannot {action} an adapter that is no longer on its model")


def new_adapter(model: AdaptableDecoder, config: LoRAConfig) -> LoRAAdapter:
    """Attach an untrained adapter in place of any that the model has."""
    if not isinstance(config, LoRAConfig):
        raise TypeError(f"expected a LoRAConfig, got {config!r:.60}")
    config = replace(config)  # a checked copy: fields may have been set since it was made
    with mx.using_device(model.device):
        layers = {
            name: new_lora_linear(
                model.projections[name], config.rank, config.alpha, config.dtype, config.dropout
            )
            for name in match_targets(config.target_keys, model.projections)
        }
        adapter = LoRAAdapter(layers, config, model)
        mx.eval(*adapter.all_trainable_params())
    if model.adapter is not None:
        warnings.warn(
            "the new adapter replaces the model's current one; merge that first to build on it",
            stacklevel=4,
        )
    return _attach(adapter)


def load_adapter(model: AdaptableDecoder, path: StrPath) -> LoRAAdapter:
    """Attach a saved adapter in place of any that the model has. A bad one changes nothing."""
    weights = _without_unused_layers(read_adapter(path), model)
    projections = model.projections.items()
    weights.check_fits({name: (base.out_features, base.in_features) for name, base in projections})
    layers = {}
    for name, (a, b) in weights.pairs.items():
        rank, scale = a.shape[0], weights.scales[name]
        base = model.projections[name]
        layers[name] = LoRALinear(base, a, b, scale, rank, scale * rank, weights.dropout)
    config = LoRAConfig(
        rank=weights.rank,
        alpha=abs(weights.alpha),
        target_keys=layer_paths(layers),
        dtype=next(iter(layers.values())).a.dtype,
        dropout=weights.dropout,
    )
    return _attach(LoRAAdapter(layers, config, model, inspect_lora_adapter(path)))


def concrete_adapter(adapter: object) -> LoRAAdapter:
    """The `LoRAAdapter` behind an `inference.Adapter`."""
    if not isinstance(adapter, LoRAAdapter):
        raise TypeError(f"expected an adapter made by pymlxc, got {type(adapter).__name__}")
    return adapter


def _without_unused_layers(weights: AdapterWeights, model: AdaptableDecoder) -> AdapterWeights:
    """Checkpoints can hold, and so adapters wrap, projections of layers that borrow their keys."""
    unused = {
        f"model.layers.{index}.self_attn.{projection}"
        for index, layer in enumerate(model.config.layers)
        if layer.kv_source is not None
        for projection in ("k_proj", "v_proj")
    }
    pairs = {name: pair for name, pair in weights.pairs.items() if name not in unused}
    # An adapter with nothing else would load and do nothing, so it is left to be refused.
    return replace(weights, pairs=pairs) if pairs else weights


def _attach(adapter: LoRAAdapter) -> LoRAAdapter:
    model = adapter.model
    if model.adapter is not None:
        model.adapter.unload()
    for layer in adapter.layers.values():
        layer.base.lora = layer
    model.adapter = adapter
    return adapter
