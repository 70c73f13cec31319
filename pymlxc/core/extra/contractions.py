"""More products, and the other ops that sum over axes of their inputs."""

import math
import operator
from collections.abc import Sequence

from pymlxc.core import indexing
from pymlxc.core.arrays import Array, live, ops
from pymlxc.core.dtype import DType, code
from pymlxc.core.native import ints
from pymlxc.core.products import widened
from pymlxc.core.shaping import checked_shape, diagonal, normal_axes, unless_empty


def inner(a: Array, b: Array) -> Array:
    """The sums of products over the last axes."""
    return widened(ops.mlx_inner, a, b)


def kron(a: Array, b: Array) -> Array:
    """The Kronecker product."""
    checked_shape(map(operator.mul, live(a).shape[::-1], live(b).shape[::-1]))
    return ops.mlx_kron(a, b)


def tensordot(a: Array, b: Array, axes: int | Sequence[Sequence[int]] = 2) -> Array:
    """The sums of products over the last `axes` of `a` and the first of `b`, or over two lists."""
    if not isinstance(axes, Sequence):
        return widened(lambda *both: ops.mlx_tensordot_axis(*both, axes), a, b)
    if len(axes) != 2:
        raise ValueError(f"axes must be a number or a pair of lists, got {axes}")
    left, right = normal_axes(axes[0], live(a).ndim), normal_axes(axes[1], live(b).ndim)
    return widened(lambda *both: ops.mlx_tensordot(*both, *ints(left), *ints(right)), a, b)


def trace(
    a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DType | None = None
) -> Array:
    """The sum of `diagonal`."""
    values = diagonal(a if dtype is None else live(a).astype(dtype), offset, axis1, axis2)
    if not values.size or values.dtype.itemsize < 4:  # `sum` accumulates in 32 bits.
        return values.sum(-1)
    return ops.mlx_trace(a, offset, *normal_axes((axis1, axis2), a.ndim), code(values.dtype))


def hadamard_transform(a: Array, scale: float | None = None) -> Array:
    """The Walsh-Hadamard transform of the last axis, times `scale`. By default it is orthonormal.

    The axis's length is 1, 12, 20 or 28 times a power of two.
    """
    length = live(a).dim(-1)
    if length not in {factor << power for factor in (1, 12, 20, 28) for power in range(27)}:
        raise ValueError(f"{length} is not 1, 12, 20 or 28 times a power of two")
    if a.dtype in (DType.FLOAT64, DType.COMPLEX64):
        raise TypeError(f"MLX has no Hadamard transform in {a.dtype}")
    return unless_empty(ops.mlx_hadamard_transform(a, math.nan if scale is None else scale))


def block_masked_mm(
    a: Array,
    b: Array,
    block_size: int = 64,
    mask_out: Array | None = None,
    mask_lhs: Array | None = None,
    mask_rhs: Array | None = None,
) -> Array:
    """`a @ b`, with square blocks of the result, of `a` and of `b` each times its mask's entry."""
    masks = mask_out, mask_lhs, mask_rhs
    return widened(lambda *both: ops.mlx_block_masked_mm(*both, block_size, *masks), a, b)


def segmented_mm(a: Array, b: Array, segments: Array) -> Array:
    """`a[:, start:stop] @ b[start:stop]` for each pair in `segments` [..., 2]."""
    left, right, pairs = (live(array).shape for array in (a, b, segments))
    if len(left) != 2 or right[:-1] != left[1:] or pairs[-1:] != (2,):
        raise ValueError(f"expected [M, K], [K, N] and [..., 2], got {left}, {right} and {pairs}")
    safe = indexing.in_range(segments, a.shape[1] + 1, negative=False).astype(DType.UINT32)
    return unless_empty(widened(lambda *both: ops.mlx_segmented_mm(*both, safe), a, b))
