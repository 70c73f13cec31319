"""The gated delta rule on GPUs: MLX's fused op on Metal, and vendor/cuda/scans.cuh on CUDA."""

from collections.abc import Sequence

from pymlxc.core import unary
from pymlxc.core.arrays import Array, list_ops
from pymlxc.core.custom_grad import custom_vjp
from pymlxc.core.kernels import cuda, metal
from pymlxc.core.kernels.table import kernel, suit
from pymlxc.core.native import c_string, ints, lib
from pymlxc.core.reduction import cumsum

_ALL_INPUTS = (0, 1, 2, 3, 4, 5)
_WIDTH = 128  # That of the heads on Metal, and their limit on CUDA.
_METAL_HEADS = (16, 24, 32)  # For others MLX loops over the tokens in plain ops.


def _metal_takes(q: Array, _: Array, v: Array, *rest: object) -> bool:
    if not (metal.in_use() and hasattr(lib, "pymlxc_gated_delta_update")):
        return False
    # It lets a little of the state through a decay of 0, so it cannot restart.
    fits = q.dim(2) in _METAL_HEADS and q.dim(3) == v.dim(3) == _WIDTH
    return fits and suit(q) and not rest[-1]


@kernel("delta_rule", _metal_takes, _ALL_INPUTS)
def _fused(
    q: Array, k: Array, v: Array, log_decay: Array, beta: Array, state: Array, _: bool
) -> list[Array]:
    out, last = list_ops.pymlxc_gated_delta_update(q, k, v, unary.exp(log_decay), beta, state, None)
    return [out.astype(v.dtype), last]


def _scan(name: str, inputs: list[Array], like: Sequence[int]) -> list[Array]:
    """Run a kernel of vendor/cuda/scans.cuh. It checks no shape."""
    return list_ops.pymlxc_cuda_scan(c_string(name), inputs, *ints(like))


def _cuda_takes(q: Array, k: Array, v: Array, *_: object) -> bool:
    fits = max(q.dim(3), v.dim(3)) <= _WIDTH and q.dtype is k.dtype is v.dtype
    return cuda.in_use() and fits and suit(q)


@kernel("delta_rule", _cuda_takes, _ALL_INPUTS)
def _scanned(
    q: Array, k: Array, v: Array, log_decay: Array, beta: Array, state: Array, _: bool
) -> list[Array]:
    flat_state = state.reshape(state.dim(0), 1, state.dim(1), -1)
    inputs = [log_decay[..., None], beta[..., None], flat_state, q, k, v]
    out, _error, last = custom_vjp(_forward, _backward)(inputs)
    return [out, last.reshape(state.shape)]


def _forward(inputs: list[Array]) -> list[Array]:
    out, error, last = _scan("delta_rule", [unary.exp(inputs[0]), *inputs[1:]], (5, 5, 2))
    return [out.astype(inputs[5].dtype), error, last]


def _backward(inputs: list[Array], seeds: list[Array], outputs: list[Array]) -> list[Array]:
    (log_decay, beta, first, q, k, _), (d_out, _, d_last), (_, error, last) = inputs, seeds, outputs
    rates = [unary.exp(log_decay), beta]
    going_back = [*rates, d_last, q, k, d_out]
    d_correction, d_first = _scan("corrections_backward", going_back, (5, 2))
    (written,) = _scan("writes_backward", [*going_back, error, d_correction], (4,))
    d_q, read = _scan("reads_backward", [*rates, first, k, d_out, error, d_correction], (3, 3))
    # A token's decay scales all later reads of what was written before it.
    changes = (q * d_q + k * (read - written)).sum(-1, keep_dims=True)
    d_log_decay = cumsum(changes, 1, reverse=True) + (d_last * last).sum(-1, keep_dims=True)
    d_beta = (d_correction * error).sum(-1, keep_dims=True)
    return [d_log_decay, d_beta, d_first, d_q, read + written, beta * d_correction]
