"""One decoder layer, for every family."""

from collections.abc import Callable
from dataclasses import replace

from pymlxc import core as mx
from pymlxc.core import Array
from pymlxc.models.attention import Attention
from pymlxc.models.delta_net import DeltaNet
from pymlxc.models.experts import Experts, MLPAndExperts
from pymlxc.models.feed_forward import MLP, FeedForward, LayerInputGate
from pymlxc.models.mixer import Mixer
from pymlxc.models.short_conv import ShortConv
from pymlxc.models.span import Span
from pymlxc.models.weights import Norm, WeightReader
from pymlxc.nn.fused import kept_and_normed, residual_sum
from pymlxc.nn.low_rank import need_not_keep
from pymlxc.packs.config import DecoderConfig

# By the kinds that a `LayerConfig` names. A block is made from the weights, config and layer index.
MIXERS: dict[str, Callable[[WeightReader, DecoderConfig, int], Mixer]] = {
    "attention": Attention,
    "linear_attention": DeltaNet,
    "conv": ShortConv,
}
FEED_FORWARDS: dict[str, Callable[[WeightReader, DecoderConfig, int], FeedForward]] = {
    "mlp": MLP,
    "experts": Experts,
    "mlp_and_experts": MLPAndExperts,
}


class Layer:
    """A mixer, then a feed-forward block, each normalised and added to the residual stream."""

    def __init__(self, weights: WeightReader, config: DecoderConfig, index: int) -> None:
        name, family, layer = f"model.layers.{index}", config.family, config.layers[index]

        def norm(part: str) -> Norm | None:
            return weights.norm(f"{name}.{part}", config.hidden_size) if part else None

        self.index, self.has_state = index, layer.kv_source is None
        self.mixer = MIXERS[layer.mixer](weights, config, index)
        self.feed_forward = FEED_FORWARDS[layer.feed_forward](weights, config, index)
        self.before_mixer, self.after_mixer, self.before_feed, self.after_feed = map(
            norm, family.norms
        )
        self.residual_scale = config.residual_scale
        self.input_gate = None
        if config.per_layer_input_size:
            self.input_gate = LayerInputGate(weights, config, index)
        self.scalar = weights.vector(f"{name}.layer_scalar", 1) if family.layer_scalars else None

    def forward(self, x: Array, span: Span, state: object, layer_input: Array | None) -> Array:
        """[B, L, hidden] -> the same. `state` is the mixer's, or None."""
        x, normed = _branched(x, self.before_mixer)
        x = self._added(x, self.mixer.forward(normed, span, state), self.after_mixer)
        x, normed = _branched(x, self.before_feed)
        x = self._added(x, self.feed_forward.forward(normed, x), self.after_feed)
        if self.input_gate is not None and layer_input is not None:
            x = residual_sum(x, self.input_gate.forward(x, layer_input))
        return x if self.scalar is None else mx.mul(x, self.scalar.value)

    def checkpointed(self, x: Array, span: Span, layer_input: Array | None) -> Array:
        """As `forward` without a state, recomputing its activations in the backward pass."""

        def run(inputs: list[Array]) -> list[Array]:
            # Both runs must do the same, so each builds its own mask.
            output = self.forward(inputs[0], replace(span, masks={}), None, layer_input)
            # What it lends must be an output, for later layers' gradients to come back through it.
            return [output, *span.lent.pop(self.index, ())]

        output, *span.lent[self.index] = mx.checkpoint(run)([x])
        return output

    def _added(self, x: Array, update: Array, norm: Norm | None) -> Array:
        update = norm.forward(update) if norm else update
        return residual_sum(x, update if self.residual_scale == 1 else update * self.residual_scale)


def _branched(x: Array, norm: Norm | None) -> list[Array]:
    """The residual stream, and a block's input."""
    if norm is None:
        return [x, x]
    gain = norm.gain.value  # By the backward pass, the norm may have another.
    both = kept_and_normed(x, gain, norm.eps)
    need_not_keep(both[1], lambda x: mx.rms_norm(x, gain, norm.eps), x)
    return both
