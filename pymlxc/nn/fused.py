"""Steps of a decoder layer as one CUDA kernel each way (vendor/cuda/), for training.

The host takes about as long to launch a kernel as a GPU takes to run one on a chat's tokens, so
a step is bound by their number.
"""

from collections.abc import Sequence

from pymlxc import core as mx
from pymlxc.core import Array, kernels, trace


def _matrices(*arrays: Array) -> list[Array]:
    return [array.reshape(-1, array.dim(-1)) for array in arrays]


def kept_and_normed(x: Array, gain: Array, eps: float) -> list[Array]:
    """`[x, rms_norm(x, gain, eps)]`, the two branches of a residual block."""

    def forward(inputs: list[Array]) -> list[Array]:
        return [inputs[0], mx.rms_norm(inputs[0], gain, eps)]

    def backward(inputs: list[Array], seeds: list[Array], _: list[Array]) -> Array:
        matrices = _matrices(inputs[0], gain, *seeds)
        return kernels.cuda_rows("norm_backward", eps, matrices, [gain.size])[0].reshape(x.shape)

    if not kernels.usable_on_cuda(x) or trace.is_traced(gain):
        return forward([x])
    return mx.custom_vjp(forward, backward)([x])


def gated_halves(both: Array, activation: str) -> Array:
    """`gated(gate, up, activation)` for the two side by side: [..., 2 * N] -> [..., N]."""
    gelu, width = activation == "gelu_tanh", both.dim(-1)
    function = mx.custom_vjp(
        lambda inputs: kernels.cuda_rows("gated", gelu, inputs, [width // 2]),
        lambda inputs, seeds, _: kernels.cuda_rows("gated_backward", gelu, inputs + seeds, [width]),
    )
    return function(_matrices(both))[0].reshape(*both.shape[:-1], -1)


def rotated_heads(stacked: Array, widths: Sequence[int], tables: list[Array]) -> list[Array]:
    """[B, L, sum(widths)] -> rotated queries, rotated keys and values, each [B, heads, L, D].

    `tables` are the cosines and sines, [L, D / 2].
    """
    function = mx.custom_vjp(
        lambda inputs: kernels.cuda_rows("part_heads", 1, inputs + tables, widths),
        lambda _, seeds, __: kernels.cuda_rows("join_heads", -1, seeds + tables, [sum(widths)]),
    )
    shape = (*stacked.shape[:2], -1, 2 * tables[0].dim(1))
    return [part.reshape(shape).transpose(0, 2, 1, 3) for part in function(_matrices(stacked))]
