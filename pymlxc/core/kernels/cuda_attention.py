"""Attention over packed rows on CUDA (vendor/cuda/attention.cuh). No new length compiles."""

from pymlxc.core.arrays import Array, list_ops
from pymlxc.core.creation import zeros
from pymlxc.core.custom_grad import custom_vjp
from pymlxc.core.dtype import DType
from pymlxc.core.kernels import cuda
from pymlxc.core.kernels.table import kernel
from pymlxc.core.shaping import broadcast_to

_Options = tuple[Array | None, float, int, float]  # first, scale, window and softcap


def serves(dtype: DType, head_dim: int) -> bool:
    """Whether the kernels run here on such heads."""
    fits = dtype in (DType.BFLOAT16, DType.FLOAT16) and head_dim % 16 == 0 and 0 < head_dim <= 256
    return fits and cuda.has_tensor_cores()


def _takes(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    sinks: Array | None,
    _: object,
    options: _Options,
) -> bool:
    if mask is not None or not cuda.in_use():
        return False
    (first, _, window, softcap), (_, heads, length, width) = options, q.shape
    if not (length == k.dim(2) > 1 and v.dim(3) == width and q.dtype is k.dtype is v.dtype):
        return False
    is_plain = first is None and sinks is None and not window and not softcap
    # Long rows of few lengths repay the time that cuDNN takes to plan for each.
    suits_cudnn = is_plain and width <= 128 and length >= 1024 and length % 128 == 0
    return not suits_cudnn and (sinks is None or sinks.shape == (heads,)) and serves(q.dtype, width)


@kernel("attention", _takes, gradients=(0, 1, 2))
def _attend(
    q: Array, k: Array, v: Array, _: None, sinks: Array | None, __: object, options: _Options
) -> Array:
    (first, *settings), shape = options, (q.dim(0), q.dim(2))
    starts = zeros(shape, DType.INT32) if first is None else broadcast_to(first, shape)
    starts = starts.astype(DType.INT32)
    logits = [] if sinks is None else [sinks.astype(DType.FLOAT32)]
    # As an output of `forward`, the log-sum-exp would be given a cotangent of zeros.
    kept: list[Array] = []

    def forward(inputs: list[Array]) -> Array:
        out, *kept[:] = list_ops.pymlxc_cuda_attend([*inputs, starts, *logits], *settings)
        return out

    def backward(inputs: list[Array], seeds: list[Array], outputs: list[Array]) -> list[Array]:
        arrays = [*inputs, starts, *outputs, *kept, seeds[0].astype(outputs[0].dtype)]
        return list_ops.pymlxc_cuda_attend_backward(arrays, *settings)

    (out,) = custom_vjp(forward, backward)([x.transpose(0, 2, 1, 3) for x in (q, k, v)])
    return out.transpose(0, 2, 1, 3)
