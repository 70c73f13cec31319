"""The gated delta net, which is the mixer of three layers in four in Qwen3.5 and Qwen3-Next."""

import itertools

from pymlxc import core as mx
from pymlxc.core import Array, DType
from pymlxc.models.recurrent import RunningState, held, latest
from pymlxc.models.span import Span
from pymlxc.models.weights import Norm, WeightReader
from pymlxc.nn.activation import gated
from pymlxc.nn.convolution import causal_convolution
from pymlxc.nn.delta_rule import delta_rule
from pymlxc.nn.projection import Projections
from pymlxc.packs.config import DecoderConfig

_LENGTH_EPS = 1e-6  # Added to the squared length of a query or a key.


class DeltaNet:
    """A short convolution gives q, k and v to the delta rule, whose output is normed and gated.

    The projections also give z for that gate, b for the rule's beta, and a for its decay.
    """

    joins_rows = True

    def __init__(self, weights: WeightReader, config: DecoderConfig, index: int) -> None:
        name, hidden = f"model.layers.{index}.linear_attn", config.hidden_size
        own = config.layers[index].recurrence
        assert own is not None
        self.sizes, heads = own, own.value_heads
        self.inputs = Projections(
            [weights.linear(f"{name}.{part}", width, hidden) for part, width in own.projections()]
        )
        self.taps = weights.taps(f"{name}.conv1d.weight", own.channels, own.taps)
        self.rates = weights.vector(
            f"{name}.A_log", heads, lambda log: -mx.exp(log.astype(DType.FLOAT32))
        )
        self.dt_bias = weights.vector(f"{name}.dt_bias", heads, lambda x: x.astype(DType.FLOAT32))
        # Unlike the family's other norms, it is stored without an offset.
        self.norm = Norm(weights.vector(f"{name}.norm.weight", own.value_dim), config.rms_norm_eps)
        self.out_proj = weights.linear(f"{name}.out_proj", hidden, heads * own.value_dim)

    def new_state(self, limit: int) -> RunningState:
        return RunningState()

    def forward(self, x: Array, span: Span, state: RunningState | None) -> Array:
        own, ages = self.sizes, span.ages
        earlier, memory = held(
            state,
            [
                mx.zeros((span.rows, own.taps - 1, own.channels), x.dtype),
                mx.zeros((span.rows, own.value_heads, own.value_dim, own.key_dim)),
            ],
        )
        qkv, z, b, a = self._projected(x)
        qkv, b, a = span.at_all(qkv), *(span.at_all(y).astype(DType.FLOAT32) for y in (b, a))
        # Cheap to compute again, and several times as large as the layer's input.
        q, k, v = mx.checkpoint(lambda both: self._heads(mx.concatenate(both, 1), ages))(
            [earlier, qkv]
        )
        log_decay = self.rates.value * mx.logaddexp(a + self.dt_bias.value, 0.0)
        restarts = None if ages is None else ages == 0
        mixed, memory = delta_rule(q, k, v, log_decay, mx.sigmoid(b), memory, restarts)
        if state is not None:
            earlier = latest(mx.concatenate([earlier, qkv], 1), earlier.dim(1))
            state.advance([earlier, memory], span.length)
        normed = self.norm.forward(mixed).reshape(span.rows, span.length, -1)
        return self.out_proj.forward(gated(z, span.at_distinct(normed), "silu"))

    def _projected(self, x: Array) -> list[Array]:
        """q, k and v side by side, then z, b and a."""
        own, outputs = self.sizes, self.inputs.forward(x)
        if not own.by_key_head:
            return outputs
        qkvz, ba = (y.reshape(*x.shape[:2], own.key_heads, -1) for y in outputs)
        parts = mx.split(qkvz, list(itertools.accumulate(own.group_widths[:-1])), axis=-1)
        *qkv, z, b, a = (y.reshape(*x.shape[:2], -1) for y in (*parts, *mx.split(ba, 2, axis=-1)))
        return [mx.concatenate(qkv, -1), z, b, a]

    def _heads(self, qkv: Array, ages: Array | None) -> list[Array]:
        """q of length `key_dim ** -0.5`, k of length 1, and v, for each of the value heads."""
        own = self.sizes
        mixed = mx.silu(causal_convolution(qkv, self.taps.value, ages))
        qk, v = mx.split(mixed, [2 * own.key_heads * own.key_dim], axis=-1)
        qk = qk.reshape(*qk.shape[:2], -1, own.key_dim)
        qk = mx.rms_norm(qk, None, _LENGTH_EPS / own.key_dim)
        if own.value_heads > own.key_heads:
            qk = mx.repeat(qk, own.value_heads // own.key_heads, axis=2)
        q, k = mx.split(qk, 2, axis=2)
        v = v.reshape(*v.shape[:2], own.value_heads, -1)
        return [q * own.key_dim**-1.0, k * own.key_dim**-0.5, v]
