"""The gated activations of transformer MLPs."""

from pymlxc import core as mx
from pymlxc.core import Array, kernels

_ACTIVATIONS = {"silu": mx.silu, "gelu_tanh": mx.gelu_tanh}


def gated(gate: Array, up: Array, activation: str) -> Array:
    """`activation(gate) * up`: SwiGLU with "silu", and GeGLU with "gelu_tanh"."""
    function = _ACTIVATIONS[activation]
    if gate.shape == up.shape and kernels.usable(gate, up):
        return kernels.gated(gate, up, function is mx.gelu_tanh)
    return function(gate) * up
