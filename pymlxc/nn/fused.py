"""Steps of a decoder layer that a backend may run as one kernel each way."""

import itertools
from collections.abc import Sequence

from pymlxc import core as mx
from pymlxc.core import Array, kernels
from pymlxc.nn.activation import gated
from pymlxc.nn.rotary import Rotation


@kernels.op("kept_and_normed")
def kept_and_normed(x: Array, gain: Array, eps: float, /) -> list[Array]:
    """`[x, rms_norm(x, gain, eps)]`, the two branches of a residual block."""
    return [x, mx.rms_norm(x, gain, eps)]


@kernels.op("residual_sum")
def residual_sum(x: Array, update: Array, /) -> Array:
    """`x + update`, where a residual block's branches meet."""
    return mx.add(x, update)


@kernels.op("gated_halves")
def gated_halves(both: Array, activation: str, /) -> Array:
    """`gated(gate, up, activation)` for the two side by side: [..., 2 * N] -> [..., N]."""
    gate, up = mx.split(both, 2, axis=-1)
    return gated(gate, up, activation)


@kernels.op("rotated_heads")
def rotated_heads(stacked: Array, widths: Sequence[int], rotation: Rotation, /) -> list[Array]:
    """[B, L, sum(widths)] -> rotated queries, rotated keys and values, each [B, heads, L, dims]."""
    parts = mx.split(stacked, list(itertools.accumulate(widths[:-1])), axis=-1)
    shape = (*stacked.shape[:2], -1, rotation.rotary.dims)
    queries, keys, values = (part.reshape(shape).transpose(0, 2, 1, 3) for part in parts)
    return [rotation(queries), rotation(keys), values]
