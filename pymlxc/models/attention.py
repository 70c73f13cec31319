"""Self-attention, the mixer that keeps keys and values."""

import itertools
from typing import cast

from pymlxc import core as mx
from pymlxc.core import Array
from pymlxc.models.span import Span
from pymlxc.models.weights import Norm, WeightReader
from pymlxc.nn import Cache, KVCache, RotatingKVCache
from pymlxc.nn.attention import attention, self_attention
from pymlxc.nn.fused import rotated_heads
from pymlxc.nn.projection import Projections
from pymlxc.nn.rotary import Rotation
from pymlxc.packs.config import DecoderConfig


class Attention:
    """Grouped-query attention with rotary positions."""

    joins_rows = True

    def __init__(self, weights: WeightReader, config: DecoderConfig, index: int) -> None:
        layer, family = config.layers[index], config.family
        name, hidden = f"model.layers.{index}.self_attn", config.hidden_size
        self.index, self.window, self.head_dim = index, layer.window, layer.head_dim
        self.heads, self.kv_heads = config.num_heads, layer.num_kv_heads
        self.scale, self.softcap = config.query_scale, config.attention_softcap
        self.eps, self.value_norm = config.rms_norm_eps, family.value_norm
        self.kv_source, self.is_gated = layer.kv_source, family.output_gate
        self.lends = any(other.kv_source == index for other in config.layers)
        self.rotates, self.query_growth = layer.rotates, layer.query_growth
        self.norm_spans_heads = family.qk_norm_spans_heads

        def norm(part: str, heads: int) -> Norm | None:
            size = self.head_dim * (heads if self.norm_spans_heads else 1)
            return weights.norm(f"{name}.{part}_norm", size) if family.qk_norm else None

        width, kv_width = self.heads * self.head_dim, self.kv_heads * self.head_dim
        # The queries' projection, then those of the keys and values that the layer has.
        widths = {"q": width * (1 + self.is_gated)}
        if layer.kv_source is None:
            widths |= dict.fromkeys("k" if layer.keys_are_values else "kv", kv_width)
        self.widths = list(widths.values())
        if family.joined_projections:
            widths = {"qkv": sum(self.widths)}
        bias = config.attention_bias or family.qkv_bias
        self.inputs = Projections(
            [weights.linear(f"{name}.{part}_proj", n, hidden, bias) for part, n in widths.items()]
        )
        self.o_proj = weights.linear(f"{name}.o_proj", hidden, width, bias and not family.qkv_bias)
        self.q_norm = norm("q", self.heads)
        if layer.kv_source is None:
            self.k_norm = norm("k", self.kv_heads)
        else:
            weights.skip(f"{name}.k_proj", f"{name}.v_proj", f"{name}.k_norm")
        self.sinks = weights.vector(f"{name}.sinks", self.heads) if family.attention_sinks else None
        # Whether one kernel can do all that lies between the projections and attention.
        is_plain = self.rotates and not (family.qk_norm or self.value_norm or self.is_gated)
        self.fuses = is_plain and len(self.widths) == 3

    def new_state(self, limit: int) -> KVCache | RotatingKVCache:
        size = self._window(limit)
        return RotatingKVCache(size) if size else KVCache()

    def forward(self, x: Array, span: Span, cache: Cache | None) -> Array:
        if (heads := self._from_stack(x, span)) is not None:
            return self.o_proj.forward(self._mixed(heads, span, cache))
        parts, gate = self._projected(x, span)
        if cache is None and self._is_self_contained(span):
            mixed = self._mixed_at_once(parts, span)
        else:
            mixed = self._mixed(self._heads(parts, span), span, cache)
        mixed = span.at_distinct(mixed)
        return self.o_proj.forward(mixed if gate is None else mixed * mx.sigmoid(gate))

    def _is_self_contained(self, span: Span) -> bool:
        """Whether nothing outside `self_attention` needs the heads, or changes them."""
        if self.kv_source is not None or self.lends or self.value_norm or self.query_growth:
            return False
        is_plain = not (self.sinks or span.offset) and span.mask is None and span.trace is None
        return is_plain and type(span.rotations[self.index]) is Rotation

    def _mixed_at_once(self, parts: list[Array], span: Span) -> Array:
        """`_mixed` of `_heads` in one op, since making the graph takes much of a CPU's step."""
        queries, keys = self._normed(parts[0], self.q_norm), self._normed(parts[1], self.k_norm)
        rotation = cast(Rotation, span.rotations[self.index]) if self.rotates else None
        options = span.first, self.scale, self._window(span.max_window), self.softcap
        return self_attention(
            queries, keys, parts[-1], self.head_dim, rotation, span.masks, options
        )

    def _normed(self, x: Array, norm: Norm | None) -> Array:
        if norm is None:
            return x
        return norm.forward(
            x if self.norm_spans_heads else x.reshape(*x.shape[:2], -1, self.head_dim)
        )

    def _mixed(self, heads: list[Array], span: Span, cache: Cache | None) -> Array:
        """From the queries with any keys and values of its own to [B, L, heads * D]."""
        queries, *own = heads
        if self.query_growth and span.offset + span.length > self.query_growth[1]:
            queries = _grown(queries, span, *self.query_growth)
        keys, values = own if self.kv_source is None else span.lent[self.kv_source]
        if cache is not None:
            keys, values = cache.update(keys, values, span.length)
        if self.lends:
            span.lent[self.index] = [keys, values]
        if span.trace is not None:
            span.trace.append((queries, keys))
        first, mask = span.visible(keys)
        mixed = attention(
            queries,
            keys,
            values,
            self.scale,
            first=first,
            window=self._window(span.max_window),
            softcap=self.softcap,
            sinks=self.sinks.value if self.sinks else None,
            mask=mask,
            masks=span.masks,
        )
        if span.length > 1:
            mixed = mx.transpose(mixed, 0, 2, 1, 3)
        return mx.reshape(mixed, span.rows, span.length, self.heads * self.head_dim)

    def _window(self, limit: int) -> int:
        return min(self.window or limit, limit or self.window)

    def _from_stack(self, x: Array, span: Span) -> list[Array] | None:
        """`_heads` from one product, where a backend stacks the projections."""
        rotation = span.rotations[self.index]
        if self.fuses and isinstance(rotation, Rotation) and span.sources is None:
            is_whole = rotation.rotary.dims == self.head_dim
            if is_whole and (stacked := self.inputs.stacked(x)) is not None:
                return rotated_heads(stacked, self.widths, rotation)
        return None

    def _projected(self, x: Array, span: Span) -> tuple[list[Array], Array | None]:
        """The queries with any keys and values of its own, as [B, L, width], and any gate."""
        (queries, *own), gate = self.inputs.forward(x), None
        if len(own) + 1 < len(self.widths):
            queries, *own = mx.split(queries, [*itertools.accumulate(self.widths[:-1])], axis=-1)
        if self.is_gated:
            halves = mx.split(queries.reshape(-1, 2 * self.head_dim), 2, axis=-1)
            queries, gate = (half.reshape(*x.shape[:2], -1) for half in halves)
        return list(map(span.at_all, (queries, *own))), gate

    def _heads(self, parts: list[Array], span: Span) -> list[Array]:
        """The same by head, with the queries and keys rotated."""
        queries, *own = parts
        queries = self._by_head(queries, span, self.heads, self.q_norm, self.rotates)
        if not own:
            return [queries]
        keys = self._by_head(own[0], span, self.kv_heads, self.k_norm, self.rotates)
        values = self._by_head(own[-1], span, self.kv_heads, None, False)
        if self.value_norm:
            values = mx.rms_norm(values, None, self.eps)
        return [queries, keys, values]

    def _by_head(self, x: Array, span: Span, heads: int, norm: Norm | None, rotates: bool) -> Array:
        """[B, L, heads * D] -> [B, heads, L, D], normalised if there is a norm."""
        if norm is not None and self.norm_spans_heads:
            x, norm = norm.forward(x), None
        # A single position needs no transpose, and decoding counts every op.
        middle = (heads, 1) if span.length == 1 else (span.length, heads)
        x = mx.reshape(x, span.rows, *middle, self.head_dim)
        if norm is not None:
            x = norm.forward(x)
        x = x if span.length == 1 else mx.transpose(x, 0, 2, 1, 3)
        return span.rotations[self.index](x) if rotates else x


def _grown(queries: Array, span: Span, growth: float, period: int) -> Array:
    """The queries times `1 + growth * ln(1 + position // period)`, counted within each row."""
    positions = mx.arange(span.offset, span.offset + span.length)
    if span.first is not None:
        positions = mx.maximum(positions - span.first, 0)
    gains = 1 + growth * mx.log(1 + (positions // period).astype(mx.DTYPE_FLOAT32))
    return queries * gains.reshape(-1, 1, span.length, 1).astype(queries.dtype)
