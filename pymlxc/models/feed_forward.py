"""The position-wise parts of a layer: the gated MLP, experts, and per-layer inputs."""

from typing import Protocol

from pymlxc import core as mx
from pymlxc.core import Array
from pymlxc.models.weights import Norm, WeightReader
from pymlxc.nn.activation import gated
from pymlxc.nn.fused import gated_halves
from pymlxc.nn.projection import Projections
from pymlxc.packs.config import DecoderConfig


class FeedForward(Protocol):
    """A block that treats each position alone."""

    def forward(self, x: Array, residual: Array) -> Array:
        """The update for `residual`, which normalised is x. All are [B, L, hidden]."""


class MLP:
    """down(activation(gate(x)) * up(x))."""

    def __init__(self, weights: WeightReader, config: DecoderConfig, index: int) -> None:
        name, hidden = f"model.layers.{index}.mlp", config.hidden_size
        inner = config.layers[index].intermediate_size
        self.activation = config.activation
        self.inputs = Projections(
            [
                weights.linear(f"{name}.{part}", inner, hidden, config.mlp_bias)
                for part in ("gate_proj", "up_proj")
            ]
        )
        self.down_proj = weights.linear(f"{name}.down_proj", hidden, inner, config.mlp_bias)

    def forward(self, x: Array, residual: Array) -> Array:
        if (both := self.inputs.stacked(x)) is not None:
            return self.down_proj.forward(gated_halves(both, self.activation))
        gate, up = self.inputs.forward(x)
        return self.down_proj.forward(gated(gate, up, self.activation))


class MLPAndExperts:
    """Gemma 4's mixture of experts, and the MLP that runs beside it."""

    def __init__(self, weights: WeightReader, config: DecoderConfig, index: int) -> None:
        assert config.experts is not None
        name, hidden, dtype = f"model.layers.{index}", config.hidden_size, weights.dtype
        count, inner = config.experts.count, config.experts.intermediate_size
        self.top_k, self.activation = config.experts.top_k, config.activation
        self.mlp = MLP(weights, config, index)
        self.router = weights.linear(f"{name}.router.proj", count, hidden)
        gain = weights.vector(
            f"{name}.router.scale", hidden, lambda scale: scale.astype(dtype) * hidden**-0.5
        )
        self.router_norm = Norm(gain, config.rms_norm_eps)
        self.expert_gains = weights.vector(f"{name}.router.per_expert_scale", count)
        self.dense_norm = weights.norm(f"{name}.post_feedforward_layernorm_1", hidden)
        self.input_norm = weights.norm(f"{name}.pre_feedforward_layernorm_2", hidden)
        self.output_norm = weights.norm(f"{name}.post_feedforward_layernorm_2", hidden)

        # transformers stores the gate and up projections as one tensor, and mlx-lm as two.
        joined = f"{name}.experts.gate_up_proj"
        if weights.has(joined) or weights.has(f"{joined}.weight"):
            stack, widths = f"{name}.experts", {"gate_up_proj": 2 * inner}
        else:
            stack, widths = f"{name}.experts.switch_glu", {"gate_proj": inner, "up_proj": inner}
        self.gate_and_up = [
            weights.experts(f"{stack}.{part}", count, width, hidden)
            for part, width in widths.items()
        ]
        self.down = weights.experts(f"{stack}.down_proj", count, hidden, inner)

    def forward(self, x: Array, residual: Array) -> Array:
        dense = self.mlp.forward(x, residual)
        chosen, shares = self._route(residual)
        rows, length, hidden = residual.shape
        x = self.input_norm.forward(residual).reshape(rows, length, 1, 1, hidden)
        parts = [projection.forward(x, chosen) for projection in self.gate_and_up]
        gate, up = parts if len(parts) == 2 else mx.split(parts[0], 2, axis=-1)
        answers = self.down.forward(gated(gate, up, self.activation), chosen)
        mixed = mx.sum(mx.squeeze(answers, -2) * mx.expand_dims(shares, -1), -2)
        return self.dense_norm.forward(dense) + self.output_norm.forward(mixed)

    def _route(self, residual: Array) -> tuple[Array, Array]:
        """Each token's experts and their shares of its output, both [B, L, top_k]."""
        scores = self.router.forward(self.router_norm.forward(residual))
        ranked = mx.argpartition(mx.stop_gradient(scores), -self.top_k, -1)
        chosen = mx.stop_gradient(ranked[..., -self.top_k :])
        shares = mx.softmax(mx.take_along_axis(scores, chosen, -1).astype(mx.DTYPE_FLOAT32))
        return chosen, shares.astype(residual.dtype) * mx.take(self.expert_gains.value, chosen, 0)


class LayerInputs:
    """Gemma 4's second embedding, which gives every layer a small input of its own."""

    def __init__(self, weights: WeightReader, config: DecoderConfig) -> None:
        self.count, self.size = config.num_layers, config.per_layer_input_size
        self.hidden = config.hidden_size
        width = self.count * self.size
        self.table = weights.embedding("model.embed_tokens_per_layer", config.vocab_size, width)
        self.projection = weights.linear("model.per_layer_model_projection", width, self.hidden)
        self.norm = weights.norm("model.per_layer_projection_norm", self.size)

    def forward(self, tokens: Array, embedded: Array) -> list[Array]:
        """tokens [B, L] and their embeddings -> [B, L, size] for each layer."""
        shape = (*tokens.shape, self.count, self.size)
        own = self.table.lookup(tokens, embedded.dtype).reshape(*shape) * self.size**0.5
        projected = (self.projection.forward(embedded) * self.hidden**-0.5).reshape(*shape)
        inputs = (self.norm.forward(projected) + own) * 2**-0.5
        return [mx.squeeze(part, 2) for part in mx.split(inputs, self.count, axis=2)]


class LayerInputGate:
    """Turns one layer's own input into an update of the residual stream."""

    def __init__(self, weights: WeightReader, config: DecoderConfig, index: int) -> None:
        name, hidden = f"model.layers.{index}", config.hidden_size
        size, self.activation = config.per_layer_input_size, config.activation
        self.gate = weights.linear(f"{name}.per_layer_input_gate", size, hidden)
        self.projection = weights.linear(f"{name}.per_layer_projection", hidden, size)
        self.norm = weights.norm(f"{name}.post_per_layer_input_norm", hidden)

    def forward(self, residual: Array, layer_input: Array) -> Array:
        """[B, L, hidden] and [B, L, size] -> [B, L, hidden]."""
        inner = gated(self.gate.forward(residual), layer_input, self.activation)
        return self.norm.forward(self.projection.forward(inner))
