"""AdamW (Loshchilov and Hutter, 2019) with bias correction, as in go-mlx and PyTorch."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from pymlxc import core as mx
from pymlxc.common.adamw_config import AdamWConfig
from pymlxc.core import Array, DType, kernels


class Moments(NamedTuple):
    """AdamW's state as plain values: its count of updates, and both float32 moments."""

    updates: Array | int  # an array, where the update is to be traced
    m: list[Array]
    v: list[Array]

    @classmethod
    def of(
        cls, params: list[Array], updates: int = 0, m: Sequence[Array] = (), v: Sequence[Array] = ()
    ) -> "Moments":
        """The state of float32 `params`, with zeros for moments that are not given."""
        return cls(updates, *(list(each or map(mx.zeros_like, params)) for each in (m, v)))


def check_gradients(params: Sequence[Array], grads: Sequence[Array]) -> None:
    """Raise unless each parameter is floating and has a gradient of its shape."""
    if len(grads) != len(params):
        raise ValueError(
            f"got {len(grads)} gradients for {len(params)} parameters; to get them all, "
            "use value_and_grad(fn, *range(len(params)))"
        )
    for index, (param, grad) in enumerate(zip(params, grads, strict=True)):
        if grad.shape != param.shape or not param.dtype.is_floating:
            raise ValueError(
                f"parameter {index} ({param.dtype} {param.shape}) must be floating and have "
                f"its gradient's shape, {grad.shape}"
            )


def advance(
    params: list[Array],
    state: Moments,
    grads: list[Array],
    rate: Array | float,
    config: AdamWConfig,
    grad_scale: Array | float = 1.0,
    bias_correction: bool = True,
) -> tuple[list[Array], Moments]:
    """One update of float32 arrays at `rate`, by `grads * grad_scale` of any floating dtype."""
    updates = state.updates + 1
    betas = config.beta1, config.beta2
    mean_bias, square_bias = (_bias(beta, updates) if bias_correction else 1.0 for beta in betas)
    decays = (config.beta1, 1 - config.beta1, config.beta2, 1 - config.beta2)
    pace, kept = rate / mean_bias, 1 - rate * config.weight_decay
    numbers = (grad_scale, *decays, square_bias, config.eps, pace, kept)
    terms = [mx.array(number, DType.FLOAT32) for number in numbers]
    new = [_update(*each, *terms) for each in zip(params, state.m, state.v, grads, strict=True)]
    updated, m, v = ([arrays[place] for arrays in new] for place in range(3))
    return updated, Moments(updates, m, v)


@kernels.op("adamw")
def _update(p: Array, m: Array, v: Array, g: Array, *terms: Array) -> list[Array]:
    scale, beta1, gain1, beta2, gain2, square_bias, eps, pace, kept = terms
    g = g.astype(DType.FLOAT32) * scale
    m, v = m * beta1 + g * gain1, v * beta2 + mx.square(g) * gain2
    return [p * kept - m * pace / (mx.sqrt(v / square_bias) + eps), m, v]


def _bias(beta: float, updates: Array | int) -> Array | float:
    """`1 - beta^updates`; for an array, in a form that float32 holds to its last digits."""
    if isinstance(updates, Array):
        return -mx.expm1(updates * (math.log(beta) if beta else -math.inf))
    return 1 - beta**updates


def norm_of(runs: Sequence[Array]) -> Array:
    """The float32 L2 norm of a few large arrays together."""
    return mx.sqrt(sum(map(_square_sum, runs), mx.zeros(())))


@kernels.op("square_sum")
def _square_sum(x: Array) -> Array:
    return mx.sum(mx.square(x.astype(DType.FLOAT32)))
