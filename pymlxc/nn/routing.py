"""Sending each token to a few experts, and adding up their answers."""

from collections.abc import Callable

from pymlxc import core as mx
from pymlxc.core import Array, DType, kernels
from pymlxc.nn.attention import take_tokens

# With fewer choices than this, as in decoding, sorting them costs more than it saves.
_SORTED_FROM = 64


def route(scores: Array, top_k: int, normalised: bool = True) -> tuple[Array, Array]:
    """scores [..., experts] -> the best experts and their float32 shares, both [..., top_k].

    The shares are a softmax over the chosen experts if `normalised`, and otherwise over all.
    """
    ranked = mx.argpartition(mx.stop_gradient(scores), -top_k, -1)
    chosen, scores = mx.stop_gradient(ranked[..., -top_k:]), scores.astype(DType.FLOAT32)
    if normalised:
        return chosen, mx.softmax(mx.take_along_axis(scores, chosen, -1))
    return chosen, mx.take_along_axis(mx.softmax(scores), chosen, -1)


def mix(
    x: Array, chosen: Array, shares: Array, experts: Callable[[Array, Array, bool], Array]
) -> Array:
    """x [B, L, D] through its `chosen` experts [B, L, K], weighted by their `shares`: [B, L, D].

    `experts` is called as `SwitchLinear.forward` is. Sorted by expert, the rows of each make one
    matrix product.
    """
    width, top_k = x.dim(-1), chosen.dim(-1)
    if chosen.size < _SORTED_FROM:
        answers = experts(x.reshape(*x.shape[:2], 1, 1, width), chosen, False)
    else:
        order = mx.argsort(mx.flatten(chosen))
        places = mx.argsort(order)
        rows = spread(x.reshape(1, -1, width), order // top_k, places.reshape(-1, top_k))
        answers = experts(rows.reshape(-1, 1, width), mx.take(mx.flatten(chosen), order, 0), True)
        answers = spread(answers.reshape(1, -1, width), places, order.reshape(-1, 1))
    return mx.sum(answers.reshape(*chosen.shape, width) * mx.expand_dims(shares, -1), -2)


@kernels.op("spread")
def spread(x: Array, sources: Array, places: Array, /) -> Array:
    """x [1, T, D] at `sources` [T * K], where token t comes to lie at `places[t]` [T, K]."""
    return take_tokens(x, sources)
