"""The position-wise parts of a layer: the gated MLP, experts, and per-layer inputs."""

from __future__ import annotations

from pymlxc import core as mx
from pymlxc.core import Array
from pymlxc.models.weights import WeightReader
from pymlxc.nn.activation import gated
from pymlxc.nn.fused import gated_halves
from pymlxc.nn.projection import Projections
from pymlxc.packs.config import DecoderConfig, ExpertsConfig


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

    def forward(self, x: Array) -> Array:
        """[..., hidden] -> [..., hidden]."""
        if (both := self.inputs.stacked(x)) is not None:
            return self.down_proj.forward(gated_halves(both, self.activation))
        gate, up = self.inputs.forward(x)
        return self.down_proj.forward(gated(gate, up, self.activation))


class Experts:
    """Gemma 4's mixture of experts, which runs beside the layer's MLP."""

    def __init__(
        self, weights: WeightReader, config: DecoderConfig, index: int, experts: ExpertsConfig
    ) -> None:
        name, hidden = f"model.layers.{index}", config.hidden_size
        count, inner = experts.count, experts.intermediate_size
        self.top_k, self.activation, self.eps = (
            experts.top_k,
            config.activation,
            config.rms_norm_eps,
        )
        self.router = weights.linear(f"{name}.router.proj", count, hidden)
        self.router_gain = weights.vector(f"{name}.router.scale", hidden) * hidden**-0.5
        mx.eval(self.router_gain)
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

    def forward(self, residual: Array, dense: Array) -> Array:
        """Add the experts' answer for `residual` to the MLP's output; all are [B, L, hidden]."""
        chosen, shares = self._route(residual)
        rows, length, hidden = residual.shape
        x = mx.rms_norm(residual, self.input_norm, self.eps).reshape(rows, length, 1, 1, hidden)
        parts = [projection.forward(x, chosen) for projection in self.gate_and_up]
        gate, up = parts if len(parts) == 2 else mx.split(parts[0], 2, axis=-1)
        answers = self.down.forward(gated(gate, up, self.activation), chosen)
        mixed = mx.sum(mx.squeeze(answers, -2) * mx.expand_dims(shares, -1), -2)
        sparse = mx.rms_norm(mixed, self.output_norm, self.eps)
        return mx.rms_norm(dense, self.dense_norm, self.eps) + sparse

    def _route(self, residual: Array) -> tuple[Array, Array]:
        """Each token's experts and their shares of its output, both [B, L, top_k]."""
        scores = self.router.forward(mx.rms_norm(residual, self.router_gain, self.eps))
        ranked = mx.argpartition(mx.stop_gradient(scores), -self.top_k, -1)
        chosen = mx.stop_gradient(ranked[..., -self.top_k :])
        shares = mx.softmax(mx.take_along_axis(scores, chosen, -1).astype(mx.DTYPE_FLOAT32))
        return chosen, shares.astype(residual.dtype) * mx.take(self.expert_gains, chosen, 0)


class LayerInputs:
    """Gemma 4's second embedding, which gives every layer a small input of its own."""

    def __init__(self, weights: WeightReader, config: DecoderConfig) -> None:
        self.count, self.size = config.num_layers, config.per_layer_input_size
        self.eps, self.hidden = config.rms_norm_eps, config.hidden_size
        width = self.count * self.size
        self.table = weights.embedding("model.embed_tokens_per_layer", config.vocab_size, width)
        self.projection = weights.linear("model.per_layer_model_projection", width, self.hidden)
        self.norm = weights.norm("model.per_layer_projection_norm", self.size)

    def forward(self, tokens: Array, embedded: Array) -> list[Array]:
        """tokens [B, L] and their embeddings -> [B, L, size] for each layer."""
        shape = (*tokens.shape, self.count, self.size)
        own = self.table.lookup(tokens, embedded.dtype).reshape(*shape) * self.size**0.5
        projected = (self.projection.forward(embedded) * self.hidden**-0.5).reshape(*shape)
        inputs = (mx.rms_norm(projected, self.norm, self.eps) + own) * 2**-0.5
        return [mx.squeeze(part, 2) for part in mx.split(inputs, self.count, axis=2)]


class LayerInputGate:
    """Turns one layer's own input into an update of the residual stream."""

    def __init__(self, weights: WeightReader, config: DecoderConfig, index: int) -> None:
        name, hidden, size = (
            f"model.layers.{index}",
            config.hidden_size,
            config.per_layer_input_size,
        )
        self.activation, self.eps = config.activation, config.rms_norm_eps
        self.gate = weights.linear(f"{name}.per_layer_input_gate", size, hidden)
        self.projection = weights.linear(f"{name}.per_layer_projection", hidden, size)
        self.norm = weights.norm(f"{name}.post_per_layer_input_norm", hidden)

    def forward(self, residual: Array, layer_input: Array) -> Array:
        """[B, L, hidden] and [B, L, size] -> [B, L, hidden]."""
        inner = gated(self.gate.forward(residual), layer_input, self.activation)
        return mx.rms_norm(self.projection.forward(inner), self.norm, self.eps)
