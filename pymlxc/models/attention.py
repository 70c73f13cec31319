"""Self-attention, and the positions that one forward pass gives all its layers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from pymlxc import core as mx
from pymlxc.core import Array
from pymlxc.models.weights import WeightReader
from pymlxc.nn import Cache
from pymlxc.nn.attention import attention, take_tokens
from pymlxc.nn.fused import rotated_heads
from pymlxc.nn.projection import Projections
from pymlxc.nn.rotary import Rotation
from pymlxc.packs.config import DecoderConfig

KeysValues = tuple[Array, Array]


@dataclass
class Span:
    """The `rows` x `length` tokens of one forward pass, which follow `offset` cached ones.

    `first` and `mask` count keys from the start of the sequence, dropped ones included.
    """

    rows: int
    length: int
    offset: int
    rotations: Sequence[Rotation]  # by layer
    first: Array | None = None  # int32 [B, L]: the first key that each query may see
    mask: Array | None = None  # [B or 1, H or 1, L, offset + L], in place of causality
    max_window: int = 0  # above 0, no layer looks further back
    trace: list[tuple[Array, Array]] | None = None  # receives each layer's queries and keys
    # As in `TokenBatch`. With them, all but attention runs on the distinct tokens alone.
    distinct: Array | None = None
    sources: Array | None = None
    _shifted: dict[int, tuple[Array | None, Array | None]] = field(default_factory=dict)

    def visible(self, keys: Array) -> tuple[Array | None, Array | None]:
        """`first` and `mask` for the keys that a rotating cache still holds."""
        if self.first is None and self.mask is None:
            return None, None
        dropped = self.offset + self.length - keys.shape[2]
        if not dropped:
            return self.first, self.mask
        if dropped not in self._shifted:
            self._shifted[dropped] = (
                None if self.first is None else mx.maximum(self.first - dropped, 0),
                None if self.mask is None else self.mask[..., dropped:],
            )
        return self._shifted[dropped]


def _chosen(x: Array, tokens: Array | None) -> Array:
    """x [1, L, D] at `tokens`, or all of x without them."""
    return x if tokens is None else take_tokens(x, tokens)


class Attention:
    """Grouped-query attention with rotary positions."""

    def __init__(self, weights: WeightReader, config: DecoderConfig, index: int) -> None:
        layer, family = config.layers[index], config.family
        name, hidden = f"model.layers.{index}.self_attn", config.hidden_size
        self.index, self.window, self.head_dim = index, layer.window, layer.head_dim
        self.heads, self.kv_heads = config.num_heads, layer.num_kv_heads
        self.scale, self.softcap = config.query_scale, config.attention_softcap
        self.eps, self.value_norm = config.rms_norm_eps, family.value_norm

        width, kv_width = self.heads * self.head_dim, self.kv_heads * self.head_dim
        bias = config.attention_bias or family.qkv_bias
        # The queries' projection, then those of the keys and values that the layer has.
        inputs = [weights.linear(f"{name}.q_proj", width, hidden, bias)]
        self.o_proj = weights.linear(f"{name}.o_proj", hidden, width, bias and not family.qkv_bias)
        self.q_norm = weights.norm(f"{name}.q_norm", self.head_dim) if family.qk_norm else None
        if layer.kv_source is None:
            inputs.append(weights.linear(f"{name}.k_proj", kv_width, hidden, bias))
            self.k_norm = weights.norm(f"{name}.k_norm", self.head_dim) if family.qk_norm else None
            if not layer.keys_are_values:
                inputs.append(weights.linear(f"{name}.v_proj", kv_width, hidden, bias))
        else:
            weights.skip(f"{name}.k_proj", f"{name}.v_proj", f"{name}.k_norm")
        self.inputs = Projections(inputs)
        # Whether one kernel can do all that lies between the projections and attention.
        self.fuses = len(inputs) == 3 and not (family.qk_norm or family.value_norm)

    def forward(
        self, x: Array, span: Span, cache: Cache | None, shared: KeysValues | None
    ) -> tuple[Array, KeysValues]:
        """[B, L, hidden] -> the same, and the keys and values used: `shared`, or its own."""
        queries, *own = self._heads(x, span)
        keys, values = shared or own
        if cache is not None:
            keys, values = cache.update(keys, values, span.length)
        if span.trace is not None:
            span.trace.append((queries, keys))
        first, mask = span.visible(keys)
        window = min(self.window or span.max_window, span.max_window or self.window)
        mixed = attention(
            queries,
            keys,
            values,
            self.scale,
            first=first,
            window=window,
            softcap=self.softcap,
            mask=mask,
        )
        if span.length > 1:
            mixed = mx.transpose(mixed, 0, 2, 1, 3)
        mixed = mx.reshape(mixed, span.rows, span.length, self.heads * self.head_dim)
        return self.o_proj.forward(_chosen(mixed, span.distinct)), (keys, values)

    def _heads(self, x: Array, span: Span) -> list[Array]:
        """The rotated queries, then the layer's own rotated keys and values if it has any."""
        rotation = span.rotations[self.index]
        fuses = self.fuses and rotation.rotary.dims == self.head_dim and span.sources is None
        if fuses and (stacked := self.inputs.stacked(x)) is not None:
            return rotated_heads(stacked, self.inputs.widths, rotation)
        queries, *own = (_chosen(y, span.sources) for y in self.inputs.forward(x))
        queries = rotation(self._by_head(queries, span, self.heads, self.q_norm))
        if not own:
            return [queries]
        keys = rotation(self._by_head(own[0], span, self.kv_heads, self.k_norm))
        values = self._by_head(own[-1], span, self.kv_heads, None)
        return [queries, keys, mx.rms_norm(values, None, self.eps) if self.value_norm else values]

    def _by_head(self, x: Array, span: Span, heads: int, gain: Array | None) -> Array:
        """[B, L, heads * D] -> [B, heads, L, D], each head normalised if there is a gain."""
        # A single position needs no transpose, and decoding counts every op.
        middle = (heads, 1) if span.length == 1 else (span.length, heads)
        x = mx.reshape(x, span.rows, *middle, self.head_dim)
        if gain is not None:
            x = mx.rms_norm(x, gain, self.eps)
        return x if span.length == 1 else mx.transpose(x, 0, 2, 1, 3)
