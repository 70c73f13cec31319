"""A LoRA adapter: its layers, its parameters, and its life from attaching to merging."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from pymlxc import core as mx
from pymlxc.common.changes import check_same_run
from pymlxc.common.records import StrPath
from pymlxc.core import Array, DType
from pymlxc.models.decoder import Decoder
from pymlxc.models.weights import float_dtype
from pymlxc.nn.lora import LoRALinear, new_lora_linear, working_dtype
from pymlxc.packs.adapter_files import AdapterWeights, read_adapter, write_adapter
from pymlxc.tuning.settings import LoRASettings
from pymlxc.tuning.targets import match_targets
from pymlxc.tuning.trainable import Trainable

_SAMPLED_WEIGHTS = 16


class LoRA(Trainable):
    """`LoRALinear` layers for one model, by names such as `model.layers.0.self_attn.q_proj`."""

    def __init__(
        self, layers: dict[str, LoRALinear], model: Decoder, settings: LoRASettings
    ) -> None:
        self.layers, self.model, self._settings = layers, model, settings
        self._attached = False
        self.carried = model.merged_carried  # the tokenizer files that go with it

    def settings(self) -> LoRASettings:
        """The adapter's shape."""
        return self._settings

    def sorted_names(self) -> list[str]:
        """The layers' names in byte order, which is the order of the parameters."""
        return sorted(self.layers)

    def parameters(self) -> dict[str, Array]:
        """A [rank, in] and then B [out, rank] of each layer, by name."""
        return {
            f"{name}.{part}": array
            for name in self.sorted_names()
            for part, array in self.layers[name].parameters().items()
        }

    def _install(self, params: Mapping[str, Array]) -> None:
        for name, layer in self.layers.items():
            layer.set_params(params[f"{name}.lora_a"], params[f"{name}.lora_b"])

    def penalty(self) -> float:
        return self.settings().lambda_

    def working_dtype(self) -> DType:
        return working_dtype(self.model.dtype)

    def attach(self) -> None:
        """Put the layers on the model."""
        self._switch(True)
        self._attached = True
        self.model.use_carried(self.carried)

    def unload(self) -> None:
        """Take the adapter off its model, which is then as it was before."""
        self._switch(False)
        self._attached = False
        self.model.use_carried(self.model.merged_carried)

    @contextmanager
    def reference(self) -> Iterator[None]:
        """Within the block, the model computes as if it had no adapter."""
        active = [layer for layer in self.layers.values() if layer.base.lora is layer]
        try:
            self._switch(False)
            yield
        finally:
            if self._is_attached():  # it may have been unloaded or merged meanwhile
                for layer in active:
                    layer.base.lora = layer

    def merge(self, dtype: DType | str = mx.DTYPE_FLOAT32) -> None:
        """Add `scale * B @ A` to each base weight in float32, and leave the adapter empty.

        The changed layers become dense in `dtype`. 16 bits would round a small update away.
        """
        dtype = float_dtype("dtype", dtype)
        if self.layers and not self._is_attached():
            raise ValueError("cannot merge an adapter that is no longer on its model")
        self._switch(True)
        with mx.using_device(self.model.device):
            for name, layer in list(self.layers.items()):
                layer.base.merge(dtype)
                del self.layers[name]
        self.model.merged_carried = self.carried
        self.unload()

    def weights(self) -> AdapterWeights:
        """The matrices and scales, apart from any model."""
        if not self.layers:
            raise ValueError("the adapter is empty: it was merged into its model")
        settings = self.settings()
        return AdapterWeights(
            pairs={name: (layer.a, layer.b) for name, layer in self.layers.items()},
            scales={name: layer.scale for name, layer in self.layers.items()},
            rank=settings.rank,
            alpha=settings.alpha,
            dropout=settings.dropout,
            multimodal=bool(self.model.config.raw.get("text_config")),
            base_model=self.model.name,
            carried=self.carried,
        )

    def save(self, path: StrPath, format: str = "go-mlx") -> None:
        """Write the adapter as `go-mlx`, `mlx-lm` or `peft` does, to a folder or a weight file."""
        write_adapter(path, self.weights(), format=format, num_layers=self.model.num_layers())

    def read(self, path: Path) -> list[Array]:
        weights, params = read_adapter(path), []
        if sorted(weights.pairs) != self.sorted_names():
            raise ValueError(
                f"cannot resume from {path}: it adapts other layers than this run does"
            )
        for name in self.sorted_names():
            layer, (a, b) = self.layers[name], weights.pairs[name]
            saved = {"shapes": [a.shape, b.shape], "scale": round(weights.scales[name], 6)}
            wanted = {"shapes": [layer.a.shape, layer.b.shape], "scale": round(layer.scale, 6)}
            check_same_run(saved, wanted, f"{path} ({name})")
            params += [a.astype(layer.a.dtype), b.astype(layer.b.dtype)]
        return params

    def identity(self) -> dict[str, Any]:
        names, config = self.sorted_names(), self.model.config
        layers = [self.layers[name] for name in names]
        shape = (config.architecture, config.vocab_size, config.num_layers, config.hidden_size)
        corners = [layer.base.weight[0, :_SAMPLED_WEIGHTS] for layer in layers]
        sample = mx.concatenate([corner.astype(mx.DTYPE_FLOAT32) for corner in corners], 0)
        return {
            "model": hashlib.sha256(repr(shape).encode() + sample.numpy().tobytes()).hexdigest(),
            "LoRA targets": hashlib.sha256(" ".join(names).encode()).hexdigest(),
            "rank": max(layer.rank for layer in layers),
            "alpha": max(layer.alpha for layer in layers),
            "dropout": max(layer.dropout for layer in layers),
            "lambda": self.penalty(),
            "LoRA dtype": str(layers[0].a.dtype),
        }

    def _is_attached(self) -> bool:
        return self._attached

    def _switch(self, on: bool) -> None:
        for layer in self.layers.values():
            if on or layer.base.lora is layer:
                layer.base.lora = layer if on else None


def new_layers(model: Decoder, settings: LoRASettings) -> dict[str, LoRALinear]:
    """Untrained layers for the model's targets."""
    dtype = DType.parse(settings.dtype)
    with mx.using_device(model.device):
        return {
            name: new_lora_linear(
                model.projections[name], settings.rank, settings.alpha, dtype, settings.dropout
            )
            for name in match_targets(settings.target_keys, model.projections)
        }


def saved_layers(model: Decoder, weights: AdapterWeights) -> dict[str, LoRALinear]:
    """The layers of a saved adapter, if it fits the model."""
    weights = _without_unused_layers(weights, model)
    projections = model.projections.items()
    weights.check_fits({name: (base.out_features, base.in_features) for name, base in projections})
    layers = {}
    for name, (a, b) in weights.pairs.items():
        rank, scale = a.shape[0], weights.scales[name]
        base = model.projections[name]
        layers[name] = LoRALinear(base, a, b, scale, rank, scale * rank, weights.dropout)
    return layers


def _without_unused_layers(weights: AdapterWeights, model: Decoder) -> AdapterWeights:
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
