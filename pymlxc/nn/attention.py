"""Causal attention as decoders need it: packed rows, sliding windows and soft-capped scores."""

import itertools
import math

import numpy as np

from pymlxc import core as mx
from pymlxc.core import Array, DType, kernels, trace
from pymlxc.core.closure import ArrayFunction
from pymlxc.core.custom_grad import checkpoint_in_turn
from pymlxc.core.fast import check_heads, fitted_mask
from pymlxc.nn.chunked import even_cuts
from pymlxc.nn.rotary import Rotation

Masks = dict[tuple[int, int], Array]  # By the number of keys, and the window.
_Options = tuple[Array | None, float, int, float]
_MOST_SCORES = 2**24  # Unfused attention keeps this many for its backward pass,
_BLOCK_SCORES = 2**26  # and otherwise holds at most this many at a time,
_FEWEST_BLOCKS = 4  # in at least this many blocks.


def attention(
    q: Array,
    k: Array,
    v: Array,
    scale: float,
    *,
    first: Array | None = None,
    window: int = 0,
    softcap: float = 0.0,
    sinks: Array | None = None,
    mask: Array | None = None,
    masks: Masks | None = None,
) -> Array:
    """q [B, H, L, D] over k and v [B, Hkv, S, D] -> [B, H, L, D].

    The queries are the last L of the S positions. Each sees itself, and the keys before it from
    `first` [B, L] on, at most `window` in all. A boolean or additive `mask` takes the place of
    causality and `first`. Calls with the same of those may share `masks`, to build each once.
    `sinks` [H] gives each head one more score, which joins the softmax and has no value.
    """
    check_heads(q, k, v)
    if softcap and sinks is not None:
        raise ValueError("attention takes a softcap or sinks, not both")
    window = window if window < k.dim(2) else 0
    return _attend(q, k, v, mask, sinks, masks, (first, scale, window, softcap))


@kernels.op("self_attention")
def self_attention(
    q: Array,
    k: Array,
    v: Array,
    width: int,
    rotation: Rotation | None,
    masks: Masks,
    options: _Options,
    /,
) -> Array:
    """`attention` among the positions of q, k and v, after any rotation of q and k.

    Each is [B, L, H * width] or [B, L, H, width], and the result is [B, L, H * width].
    `options` are `first`, `scale`, `window` and `softcap`.
    """
    (first, scale, window, softcap), ahead = options, q.shape[:2]
    q, k, v = (x.reshape(*ahead, -1, width).transpose(0, 2, 1, 3) for x in (q, k, v))
    if rotation is not None:
        q, k = rotation(q), rotation(k)
    mixed = attention(q, k, v, scale, first=first, window=window, softcap=softcap, masks=masks)
    return mixed.transpose(0, 2, 1, 3).reshape(*ahead, -1)


@kernels.op("attention")
def _attend(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    sinks: Array | None,
    masks: Masks | None,
    options: _Options,
    /,
) -> Array:
    (first, scale, window, softcap), length, keys = options, q.dim(2), k.dim(2)
    is_unfused = sinks is not None or softcap or 0 < kernels.choices().fused_head < q.dim(3)
    is_large = q.size // q.dim(3) * keys > _MOST_SCORES
    if mask is None and is_unfused and is_large and kernels.training():
        return _in_blocks(q, k, v, sinks, options)
    if mask is None and first is None and not window and not softcap:
        return mx.scaled_dot_product_attention(q, k, v, scale, causal=length > 1, sinks=sinks)
    if mask is None and length == keys and (starts := _row_starts(first)):
        # One mask over joined rows would take memory for every pair of them.
        rows = zip(*(mx.split(x, starts, 2) for x in (q, k, v)), strict=True)
        alone = (None, scale, window, softcap)
        return mx.concatenate([_attend(q, k, v, None, sinks, None, alone) for q, k, v in rows], 2)
    masks = {} if masks is None else masks
    if (keys, window) not in masks:
        masks[keys, window] = _visible(mx.arange(keys - length, keys), keys, first, window, mask)
    return _masked(q, k, v, masks[keys, window], sinks, options)


def _in_blocks(q: Array, k: Array, v: Array, sinks: Array | None, options: _Options) -> Array:
    """A few queries at a time, over the keys in reach. The backward pass scores them again."""
    (first, _, window, _), (rows, heads, length, _), keys = options, q.shape, k.dim(2)
    most = _BLOCK_SCORES // (rows * heads)
    # A block of n queries reaches all the keys, or n more than the window.
    size = max(most // keys, (math.isqrt(window**2 + 4 * most) - window) // 2 if window else 0)
    cuts = even_cuts(length, min(size, -(-length // _FEWEST_BLOCKS)))

    def block(start: int, stop: int) -> ArrayFunction:
        begin, end = start + keys - length, stop + keys - length
        low = max(begin - window + 1, 0) if window else 0

        def attend(inputs: list[Array]) -> Array:
            starts = None if first is None else first[:, start:stop] - low
            mask = _visible(mx.arange(begin - low, end - low), end - low, starts, window, None)
            reached = k[:, :, low:end], v[:, :, low:end]
            return _masked(inputs[0], *reached, mask, sinks, options)

        return attend

    blocks = itertools.starmap(block, itertools.pairwise([0, *cuts, length]))
    parts = ([part] for part in mx.split(q, cuts, 2))
    return mx.concatenate(checkpoint_in_turn(zip(blocks, parts, strict=True)), 2)


def _masked(
    q: Array, k: Array, v: Array, mask: Array, sinks: Array | None, options: _Options
) -> Array:
    _, scale, _, softcap = options
    if softcap:
        return _capped(q, k, v, scale, softcap, mask)
    return mx.scaled_dot_product_attention_with_mask(q, k, v, mask, scale, sinks=sinks)


@kernels.op("take_tokens")
def take_tokens(x: Array, tokens: Array, /) -> Array:
    """x [1, T, D] at tokens [N] -> [1, N, D]."""
    return mx.take(x, tokens, 1)


def _row_starts(first: Array | None) -> list[int]:
    """Where each row but the first begins, if `first` describes one sequence of joined rows."""
    if first is None or first.dim(0) != 1 or trace.has_stand_ins():
        return []
    places = first.numpy().ravel()
    starts = np.flatnonzero(places == np.arange(places.size))
    is_joined = np.array_equal(places, np.repeat(starts, np.diff(starts, append=places.size)))
    return starts[1:].tolist() if is_joined else []


def _visible(
    places: Array, keys: int, first: Array | None, window: int, mask: Array | None
) -> Array:
    key, query = mx.arange(keys), places[:, None]
    if mask is None:
        mask = key <= query
        if first is not None:
            mask = mask & (key >= mx.minimum(first.reshape(-1, 1, places.size, 1), query))
    if not window:
        return mask
    near = key > query - window
    return mask & near if mask.dtype is DType.BOOL else mx.where(near, mask, -float("inf"))


def _capped(q: Array, k: Array, v: Array, scale: float, softcap: float, mask: Array) -> Array:
    """MLX's fused attention has no place for the cap."""
    k, v = (mx.repeat(x, q.dim(1) // x.dim(1), axis=1) for x in (k, v))
    scores = mx.matmul(q, mx.swapaxes(k, -1, -2)).astype(DType.FLOAT32)
    scores = mx.tanh(scores * (scale / softcap)) * softcap
    if mask.dtype is DType.BOOL:
        mask = mx.where(mask, 0.0, -float("inf"))
    weights = mx.softmax(scores + fitted_mask(mask, DType.FLOAT32))
    return mx.matmul(weights.astype(v.dtype), v)
