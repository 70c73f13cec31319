"""The position-wise parts of a layer: the gated MLP, and per-layer inputs."""

from typing import Protocol

from pymlxc import core as mx
from pymlxc.core import Array
from pymlxc.core.captures import is_recorded
from pymlxc.models.weights import WeightReader
from pymlxc.nn.activation import gated
from pymlxc.nn.chunked import tiled
from pymlxc.nn.fused import gated_halves
from pymlxc.nn.projection import Projections
from pymlxc.packs.config import DecoderConfig


class FeedForward(Protocol):
    """A block that treats each position alone."""

    def forward(self, x: Array, residual: Array) -> Array:
        """The update for `residual`, which normalised is x. All are [B, L, hidden]."""


class MLP:
    """down(activation(gate(x)) * up(x)). Above 0, `inner` is its width in place of the layer's."""

    def __init__(
        self,
        weights: WeightReader,
        config: DecoderConfig,
        index: int,
        module: str = "mlp",
        inner: int = 0,
    ) -> None:
        name, hidden = f"model.layers.{index}.{module}", config.hidden_size
        inner = inner or config.layers[index].intermediate_size
        self.activation = config.activation
        widths = {"gate_proj": inner, "up_proj": inner}
        if config.family.joined_projections:
            widths = {"gate_up_proj": 2 * inner}
        self.inputs = Projections(
            [weights.linear(f"{name}.{p}", n, hidden, config.mlp_bias) for p, n in widths.items()]
        )
        self.down_proj = weights.linear(f"{name}.down_proj", hidden, inner, config.mlp_bias)
        self._width = 2 * inner

    def forward(self, x: Array, residual: Array) -> Array:
        # Under dropout, tiles would draw other masks.
        updates = (layer.lora for layer in (*self.inputs.layers, self.down_proj) if layer.lora)
        if not is_recorded() or any(getattr(update, "is_random", True) for update in updates):
            return self._whole(x)
        return tiled(self._whole, x, self._width)

    def _whole(self, x: Array) -> Array:
        if (inner := self.inputs.stacked(x, self.activation)) is not None:
            return self.down_proj.forward(inner)
        first, *up = self.inputs.forward(x)
        inner = gated(first, up[0], self.activation) if up else gated_halves(first, self.activation)
        return self.down_proj.forward(inner)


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
