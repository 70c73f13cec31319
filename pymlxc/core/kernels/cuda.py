"""Steps of a decoder layer as one CUDA kernel each way (vendor/cuda/), for training.

The host takes about as long to launch a kernel as a GPU takes to run one on a chat's tokens, so
a step is bound by their number.
"""

import functools
import os
from collections.abc import Sequence
from typing import Any

from pymlxc.core import device
from pymlxc.core.arrays import Array, list_ops, ops
from pymlxc.core.custom_grad import custom_vjp
from pymlxc.core.kernels import gpu, table
from pymlxc.core.kernels.table import kernel
from pymlxc.core.native import c_string, ints, lib, query

_BUILT = hasattr(lib, "pymlxc_cuda_rows")  # On Linux alone.
_LANES = 8  # The kernels take rows whose width is a multiple of this.
CHOICES = gpu.CHOICES._replace(
    chunk_logits=2**27, stack_multiple=_LANES, fused_head=128, replay_bytes=2**30
)

# MLX's CUDA backend reads these when it starts. A user's own values stand.
_DEFAULTS = {
    # By default it throws after some hundreds of new shapes, which a long run can reach.
    "MLX_ENABLE_CACHE_THRASHING_CHECK": "0",
    # A graph ends when its inputs pass this many Mi elements. They are held until it has run, and
    # the host gets ten graphs ahead, so smaller graphs keep the peak lower.
    "MLX_MAX_MB_PER_BUFFER": "50",
}


def is_the_build() -> bool:
    """Whether the MLX that is loaded is the one for CUDA, whichever pymlxc was installed with."""
    return bool(query("bool", lib.mlx_cuda_is_available))


if is_the_build():
    for _name, _value in _DEFAULTS.items():
        os.putenv(_name, os.environ.get(_name, _value))


def in_use() -> bool:
    return _BUILT and table.enabled and gpu.in_use()


@functools.cache
def capability() -> int:
    """The major number of the card's compute capability, or 0 without a card."""
    return device.gpu_number("compute_capability_major") if is_the_build() else 0


def is_running() -> bool:
    """Whether ops really go to a card, as they do not where tests stand in for one."""
    return in_use() and capability() > 0


def has_tensor_cores() -> bool:
    """Whether the card has Ampere's instructions for 16-bit matrices."""
    return in_use() and capability() >= 8


def _takes(x: Array, parts: int = 1) -> bool:
    return in_use() and table.training() and table.suit(x) and x.dim(-1) % (parts * _LANES) == 0


def _rows(name: str, setting: float, matrices: list[Array], widths: Sequence[int]) -> list[Array]:
    """Run a kernel of vendor/cuda/kernels.cuh on each row. It checks no shape."""
    return list_ops.pymlxc_cuda_rows(c_string(name), setting, matrices, *ints(widths))


def _matrices(*arrays: Array) -> list[Array]:
    return [array.reshape(-1, array.dim(-1)) for array in arrays]


@kernel("kept_and_normed", lambda x, *_: _takes(x), (0,))
def _kept_and_normed(x: Array, gain: Array, eps: float) -> list[Array]:
    def forward(inputs: list[Array]) -> list[Array]:
        return [inputs[0], ops.mlx_fast_rms_norm(inputs[0], gain, eps).astype(x.dtype)]

    def backward(inputs: list[Array], seeds: list[Array], _: list[Array]) -> Array:
        matrices = _matrices(inputs[0], gain, *seeds)
        return _rows("norm_backward", eps, matrices, [gain.size])[0].reshape(x.shape)

    return custom_vjp(forward, backward)([x])


@kernel("gated_halves", lambda both, name: _takes(both, 2) and name in ("silu", "gelu_tanh"), (0,))
def _gated_halves(both: Array, activation: str) -> Array:
    gelu, width = activation == "gelu_tanh", both.dim(-1)
    function = custom_vjp(
        lambda inputs: _rows("gated", gelu, inputs, [width // 2]),
        lambda inputs, seeds, _: _rows("gated_backward", gelu, inputs + seeds, [width]),
    )
    return function(_matrices(both))[0].reshape(*both.shape[:-1], -1)


@kernel("rotated_heads", lambda x, _, by: _takes(x) and by.rotary.dims % (2 * _LANES) == 0, (0,))
def _rotated_heads(stacked: Array, widths: Sequence[int], rotation: Any) -> list[Array]:
    tables = rotation.tables
    function = custom_vjp(
        lambda inputs: _rows("part_heads", 1, inputs + tables, widths),
        lambda _, seeds, __: _rows("join_heads", -1, seeds + tables, [sum(widths)]),
    )
    shape = (*stacked.shape[:2], -1, rotation.rotary.dims)
    return [part.reshape(shape).transpose(0, 2, 1, 3) for part in function(_matrices(stacked))]
