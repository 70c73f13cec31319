"""One decoder layer, for every family."""

from __future__ import annotations

from pymlxc import core as mx
from pymlxc.core import Array
from pymlxc.models.attention import Attention, KeysValues, Span
from pymlxc.models.feed_forward import MLP, Experts, LayerInputGate
from pymlxc.models.weights import WeightReader
from pymlxc.nn import Cache
from pymlxc.nn.fused import kept_and_normed
from pymlxc.packs.config import DecoderConfig


class Layer:
    """Attention, then the MLP, each normalised and added to the residual stream."""

    def __init__(self, weights: WeightReader, config: DecoderConfig, index: int) -> None:
        name, family = f"model.layers.{index}", config.family

        def norm(part: str) -> Array:
            return weights.norm(f"{name}.{part}_layernorm", config.hidden_size)

        self.eps, self.kv_source = config.rms_norm_eps, config.layers[index].kv_source
        self.lends_keys = any(layer.kv_source == index for layer in config.layers)
        self.attention = Attention(weights, config, index)
        self.mlp = MLP(weights, config, index)
        self.before_attention = norm("input")
        # "post_attention" is the MLP's input norm in Llama, and attention's output norm in Gemma.
        self.after_attention = norm("post_attention") if family.sandwich_norms else None
        self.before_mlp = norm("pre_feedforward" if family.sandwich_norms else "post_attention")
        self.after_mlp = norm("post_feedforward") if family.sandwich_norms else None
        self.experts = Experts(weights, config, index, config.experts) if config.experts else None
        self.input_gate = None
        if config.per_layer_input_size:
            self.input_gate = LayerInputGate(weights, config, index)
        self.scalar = weights.vector(f"{name}.layer_scalar", 1) if family.layer_scalars else None

    def forward(
        self,
        x: Array,
        span: Span,
        cache: Cache | None,
        shared: KeysValues | None,
        layer_input: Array | None,
    ) -> tuple[Array, KeysValues | None]:
        """[B, L, hidden] -> the same, and its keys and values if later layers share them."""
        x, normed = kept_and_normed(x, self.before_attention, self.eps)
        update, keys_values = self.attention.forward(normed, span, cache, shared)
        if self.after_attention is not None:
            update = mx.rms_norm(update, self.after_attention, self.eps)
        x = mx.add(x, update)

        x, normed = kept_and_normed(x, self.before_mlp, self.eps)
        update = self.mlp.forward(normed)
        if self.experts is not None:
            update = self.experts.forward(x, update)
        if self.after_mlp is not None:
            update = mx.rms_norm(update, self.after_mlp, self.eps)
        x = mx.add(x, update)

        if self.input_gate is not None and layer_input is not None:
            x = mx.add(x, self.input_gate.forward(x, layer_input))
        if self.scalar is not None:
            x = mx.mul(x, self.scalar)
        return x, keys_values if self.lends_keys else None

    def checkpointed(
        self, x: Array, span: Span, shared: KeysValues | None, layer_input: Array | None
    ) -> tuple[Array, KeysValues | None]:
        """As `forward` without a cache, recomputing its activations in the backward pass."""

        def run(inputs: list[Array]) -> list[Array]:
            output, lent = self.forward(inputs[0], span, None, shared, layer_input)
            return [output, *(lent or ())]

        output, *lent = mx.checkpoint(run)([x])
        return output, (lent[0], lent[1]) if lent else None
