"""The gated activations of transformer MLPs."""

import math
from collections.abc import Callable

from pymlxc import core as mx
from pymlxc.core import Array, kernels

_ACTIVATIONS = {"silu": mx.silu, "gelu_tanh": mx.gelu_tanh}


def gated(gate: Array, up: Array, activation: str) -> Array:
    """`activation(gate) * up`: SwiGLU with "silu", and GeGLU with "gelu_tanh"."""
    function = _ACTIVATIONS[activation]
    if gate.shape != up.shape:
        return function(gate) * up
    if kernels.usable(gate, up):
        return kernels.gated(gate, up, function is mx.gelu_tanh)
    if kernels.training_on_gpu():
        return _recomputing(function, gate, up)
    return function(gate) * up


def _recomputing(function: Callable[[Array], Array], gate: Array, up: Array) -> Array:
    """Keeps no intermediate, so that compile can fuse the result and each gradient whole."""

    def backward(inputs: list[Array], seeds: list[Array], _: list[Array]) -> list[Array]:
        # Each `depends` gives a gate that compile cannot recognise, and so cannot share.
        for_gate, for_up = (mx.depends(inputs[:1], seeds)[0] for _ in range(2))
        slope = (_gelu_tanh_slope if function is mx.gelu_tanh else _silu_slope)(for_gate)
        return [slope * inputs[1] * seeds[0], function(for_up) * seeds[0]]

    return mx.custom_vjp(lambda both: function(both[0]) * both[1], backward)([gate, up])[0]


def _silu_slope(x: Array) -> Array:
    opening = mx.sigmoid(x)
    return opening * (1 + x * (1 - opening))


def _gelu_tanh_slope(x: Array) -> Array:
    linear, cubic = math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715
    opening = mx.sigmoid(x * (linear + cubic * mx.square(x)))
    return opening * (1 + x * (1 - opening) * (linear + 3 * cubic * mx.square(x)))
