"""Sorting and selection along an axis.

Under a derivative, values are gathered by position, because MLX 0.31's own rules permute the
gradient the wrong way.
"""

import operator
from collections.abc import Callable

from pymlxc.core import indexing, trace
from pymlxc.core.arrays import Array, live, ops
from pymlxc.core.dtype import DType
from pymlxc.core.shaping import normal_axis


def _axis(a: Array, axis: int) -> int:
    return normal_axis(axis, live(a).ndim)


def _ordered(function: Callable[..., Array], a: Array, dtype: DType, *options: int) -> Array:
    """MLX 0.31 divides by zero in sorting an empty array."""
    return function(a, *options) if a.size else a.astype(dtype)


def sort(a: Array, axis: int = -1) -> Array:
    """The values in ascending order, with NaN last."""
    if trace.is_differentiating():
        return indexing.take_along_axis(a, argsort(a, axis), axis)
    return _ordered(ops.mlx_sort_axis, a, live(a).dtype, _axis(a, axis))


def argsort(a: Array, axis: int = -1) -> Array:
    """The uint32 positions that would sort the values."""
    return _ordered(ops.mlx_argsort_axis, a, DType.UINT32, _axis(a, axis))


def partition(a: Array, kth: int, axis: int = -1) -> Array:
    """The values reordered so that the `kth` is in its sorted place, with the smaller before it."""
    if trace.is_differentiating():
        return indexing.take_along_axis(a, argpartition(a, kth, axis), axis)
    return _ordered(ops.mlx_partition_axis, a, live(a).dtype, operator.index(kth), _axis(a, axis))


def argpartition(a: Array, kth: int, axis: int = -1) -> Array:
    """The uint32 positions that would `partition` the values."""
    return _ordered(ops.mlx_argpartition_axis, a, DType.UINT32, operator.index(kth), _axis(a, axis))


def top_k(a: Array, k: int, axis: int = -1) -> Array:
    """The `k` largest values, in no particular order."""
    length = live(a).dim(axis)
    if not 0 <= operator.index(k) <= length:
        raise ValueError(f"cannot take the top {k} of {length} values")
    ordered = partition(a, -k, axis) if 0 < k < length else a
    return indexing.slice_axis(ordered, axis, length - k, length)
