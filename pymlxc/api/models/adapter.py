"""go-mlx's `LoRAAdapter`, and the decoder that holds one."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace
from math import isfinite
from typing import Any

from pymlxc import core as mx
from pymlxc.api.models.batch import Batch, Targets, mean_loss_and_gradient
from pymlxc.api.models.lora_config import InferenceLoRAConfig, LoRAConfig, lora_settings
from pymlxc.api.models.model_info import ModelInfo
from pymlxc.common.checks import check_type
from pymlxc.common.probe import ProbeTraining, emit_training
from pymlxc.common.records import StrPath
from pymlxc.core import Array, DType
from pymlxc.models.decoder import Decoder
from pymlxc.nn import AdamW, LoRALinear
from pymlxc.nn.optim import global_norm
from pymlxc.packs import lineage
from pymlxc.packs.adapters.files import LoRAAdapterInfo, inspect_lora_adapter, read_adapter
from pymlxc.packs.layout import layer_paths
from pymlxc.tuning.lora import LoRA, off_its_model
from pymlxc.tuning.settings import LoRASettings, are_given
from pymlxc.tuning.targets import targets_for
from pymlxc.tuning.updates import TableChanges, new_updates, saved_updates


class AdaptableDecoder(Decoder):
    """The `InternalModel` that `training_model` returns: a decoder that knows its adapter."""

    adapter: LoRAAdapter | None = None
    merged_adapters: tuple[lineage.FusedAdapter, ...] = ()  # since it was loaded

    def apply_lora(self, cfg: LoRAConfig | InferenceLoRAConfig | None = None) -> LoRAAdapter:
        """Attach a new adapter, which changes nothing until it is trained."""
        if isinstance(cfg, InferenceLoRAConfig):
            cfg = cfg.concrete()
        check_type("the config", cfg := cfg or LoRAConfig(), LoRAConfig)
        cfg = replace(cfg)  # a checked copy: fields may have been set since it was made
        if not are_given(cfg.target_keys):
            cfg.target_keys = targets_for(self, lora_settings(cfg))
        if cfg.method == "full":
            raise ValueError('method="full" makes no adapter; give it to a training run')
        with off_its_model(self.adapter):
            layers, tables = new_updates(self, lora_settings(cfg))
            adapter = LoRAAdapter(layers, cfg, self, tables=tables)
        adapter._is_new = True
        if self.adapter is not None:
            warnings.warn(
                "the new adapter replaces the model's current one; merge that first to build on it",
                stacklevel=3,
            )
        adapter.attach()
        return adapter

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
            context_length=self.context_length,
        )
        return info if self.adapter is None else replace(info, adapter=self.adapter.info())


class LoRAAdapter(LoRA):
    """The `LoRALinear` layers on one model, by names such as `model.layers.0.self_attn.q_proj`.

    A model has one adapter at a time. An unloaded adapter keeps its weights and can be saved.
    One that is built by hand needs no model to be saved, and steps with any `InternalModel`.
    """

    model: AdaptableDecoder

    def __init__(
        self,
        layers: dict[str, LoRALinear] | None = None,
        config: LoRAConfig | None = None,
        model: Any = None,
        source: LoRAAdapterInfo | None = None,
        *,
        tables: TableChanges | None = None,
    ) -> None:
        layers = {} if layers is None else layers
        if config is None and (first := next(iter(layers.values()), None)):
            config = LoRAConfig(first.rank, scale=abs(first.scale), target_keys=layer_paths(layers))
        self.config = config or LoRAConfig()
        super().__init__(layers, model, lora_settings(self.config), tables)
        self._source = source  # the files that still hold exactly these weights

    def settings(self) -> LoRASettings:
        return lora_settings(self.config)

    def total_params(self) -> int:
        """The number of trainable values."""
        return sum(param.size for param in self.values())

    def all_trainable_params(self) -> list[Array]:
        """A [rank, in] and then B [out, rank] of each layer."""
        return self.values()

    def set_all_params(self, params: Sequence[Array]) -> None:
        """Replace the matrices, given in the order of `all_trainable_params`."""
        self.assign(params)

    def assign(self, params: Sequence[Array]) -> None:
        super().assign(params)
        self._source = None

    def attach(self) -> None:
        if isinstance(self.model, AdaptableDecoder):
            if self.model.adapter is not None:
                self.model.adapter.unload()
            self.model.adapter = self
        super().attach()

    def unload(self) -> None:
        super().unload()
        if getattr(self.model, "adapter", None) is self:
            self.model.adapter = None

    def merge(self, dtype: DType | str = mx.DTYPE_FLOAT32) -> None:
        record = self._as_fused() if self.layers else None
        super().merge(dtype)
        if record and isinstance(self.model, AdaptableDecoder):
            self.model.merged_adapters += (record,)

    def _as_fused(self) -> lineage.FusedAdapter:
        info = self.info()
        return lineage.FusedAdapter(info.name, info.hash, lineage.sketch(self.weights()))

    def step(self, batch: Batch, targets: Targets, optimizer: AdamW) -> Array:
        """Make one optimiser step on one batch, and return the mean loss from before it.

        Args:
            batch: Rows of input ids, which may differ in length, and optionally their `loss_mask`.
            targets: For each input id, the id that follows it. `new_lora` has an example.
            optimizer: From `new_adamw`. Pass the same one at each step, since it holds the moments.

        Raises:
            FloatingPointError: The loss or the gradient is not finite. The adapter is unchanged.
        """
        return self.step_accumulated([batch], [targets], optimizer)

    def step_accumulated(
        self, batches: Sequence[Batch], targets: Sequence[Targets], optimizer: AdamW
    ) -> Array:
        """Make one update from several batches, weighing every token alike."""
        if self._was_unloaded:
            raise ValueError("cannot train an adapter that is no longer on its model")
        if self.model is None or not self.layers:
            raise ValueError("cannot train an adapter that has no model or no layers")
        is_ours = isinstance(self.model, Decoder)
        if self._is_disabled or (is_ours and any(s.lora is not u for s, u in self._slots())):
            raise ValueError("cannot train an adapter while it is disabled or not attached")
        with mx.using_device(self.model.device if is_ours else mx.default_device()):
            loss, *grads = mean_loss_and_gradient(self, batches, targets)
            value, norm = loss.float(), global_norm(grads).float()
            if not (isfinite(value) and isfinite(norm)):
                raise FloatingPointError(
                    f"the loss is {value} and the gradient's norm is {norm}; "
                    "the adapter is unchanged"
                )
            # The optimiser is the caller's, and may be a subclass with a step of its own.
            self.assign(optimizer.step(self.values(), grads))
        event = ProbeTraining(optimizer.state().step, 0, value, optimizer.lr, norm)
        emit_training(self.config.probe_sink, event)
        return loss

    def info(self) -> LoRAAdapterInfo:
        """The adapter's settings; its name, path and hash too while it is as it was loaded."""
        config = self.config
        return self._source or LoRAAdapterInfo(
            rank=config.rank,
            alpha=config.alpha,
            scale=config.scale,
            target_keys=list(config.target_keys),
        )


def load_adapter(model: AdaptableDecoder, path: StrPath) -> LoRAAdapter:
    """Attach a saved adapter in place of any that the model has. A bad one changes nothing."""
    weights = read_adapter(path)
    with off_its_model(model.adapter):
        layers, tables = saved_updates(model, weights)
        config = LoRAConfig(
            rank=weights.rank,
            alpha=abs(weights.alpha) / (weights.rank**0.5 if weights.rank_stabilised else 1),
            target_keys=layer_paths(layers),
            dtype=next(iter(layers.values())).a.dtype,
            dropout=weights.dropout,
            method="dora" if weights.magnitudes else "lora",
            rslora=weights.rank_stabilised,
        )
        adapter = LoRAAdapter(layers, config, model, inspect_lora_adapter(path), tables=tables)
    if held := [*lineage.fused_adapters(model.root, model.config.raw), *model.merged_adapters]:
        lineage.warn_if_held(adapter._as_fused(), held, model.name)
    adapter.attach()
    return adapter


def concrete_adapter(adapter: object) -> LoRAAdapter:
    """The `LoRAAdapter` behind an `inference.Adapter`."""
    if not isinstance(adapter, LoRAAdapter):
        raise TypeError(f"expected an adapter made by pymlxc, got {type(adapter).__name__}")
    return adapter
