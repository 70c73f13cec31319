"""LFM2's mixer: a convolution over the last few tokens, gated before and after."""

from pymlxc import core as mx
from pymlxc.core import Array
from pymlxc.models.recurrent import RunningState, held, latest
from pymlxc.models.span import Span
from pymlxc.models.weights import WeightReader
from pymlxc.nn.convolution import causal_convolution
from pymlxc.nn.projection import Projections
from pymlxc.packs.config import DecoderConfig


class ShortConv:
    """out_proj(C * conv(B * x)), where in_proj gives B, C and x."""

    joins_rows = True

    def __init__(self, weights: WeightReader, config: DecoderConfig, index: int) -> None:
        name, hidden = f"model.layers.{index}.conv", config.hidden_size
        own = config.layers[index].recurrence
        assert own is not None
        self.inputs = Projections([weights.linear(f"{name}.in_proj", 3 * hidden, hidden, own.bias)])
        self.taps = weights.taps(f"{name}.conv.weight", hidden, own.taps)
        self.bias = weights.vector(f"{name}.conv.bias", hidden) if own.bias else None
        self.out_proj = weights.linear(f"{name}.out_proj", hidden, hidden, own.bias)
        self.earlier = own.taps - 1, hidden

    def new_state(self, limit: int) -> RunningState:
        return RunningState()

    def forward(self, x: Array, span: Span, state: RunningState | None) -> Array:
        (earlier,) = held(state, [mx.zeros((span.rows, *self.earlier), x.dtype)])
        before, after, values = mx.split(self.inputs.forward(x)[0], 3, axis=-1)
        values = mx.concatenate([earlier, span.at_all(before * values)], 1)
        if state is not None:
            state.advance([latest(values, earlier.dim(1))], span.length)
        mixed = span.at_distinct(causal_convolution(values, self.taps.value, span.ages))
        if self.bias is not None:
            mixed = mixed + self.bias.value
        return self.out_proj.forward(after * mixed)
