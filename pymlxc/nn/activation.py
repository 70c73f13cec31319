"""The gated activations of transformer MLPs."""

from pymlxc import core as mx
from pymlxc.core import Array, kernels

_ACTIVATIONS = {"silu": mx.silu, "gelu_tanh": mx.gelu_tanh}


@kernels.op("gated")
def gated(gate: Array, up: Array, activation: str, /) -> Array:
    """`activation(gate) * up`: SwiGLU with "silu", and GeGLU with "gelu_tanh"."""
    return _ACTIVATIONS[activation](gate) * up


def clamped_gated(gate: Array, up: Array, limit: float, sharpness: float) -> Array:
    """gpt-oss's `(up + 1) * gate * sigmoid(sharpness * gate)`, with both held within `limit`."""
    gate, up = mx.minimum(gate, limit), mx.clip(up, -limit, limit)
    return gated(gate * sharpness, (up + 1) / sharpness, "silu")
