"""Sorting and selection along an axis, or with None, along the flattened array.

Under a derivative or vmap, values are gathered by position: MLX 0.31's own rules permute the
gradient the wrong way, and misplace the batch axis.
"""

import math
import operator

from pymlxc.core import indexing, trace
from pymlxc.core.arrays import Array, Axes, live, ops
from pymlxc.core.elementwise import where
from pymlxc.core.native import IS_MLX_0_31
from pymlxc.core.shaping import along, flatten, normal_axes


def _length(a: Array, axis: int | None) -> int:
    return live(a).size if axis is None else live(a).dim(axis)


def _gathers() -> bool:
    return trace.is_differentiating() or trace.is_mapping()


def _gathered(a: Array, positions: Array, axis: int | None) -> Array:
    return indexing.take_along_axis(flatten(a) if axis is None else a, positions, axis or 0)


def sort(a: Array, axis: int | None = -1) -> Array:
    """The values in ascending order, with NaN last."""
    return _gathered(a, argsort(a, axis), axis) if _gathers() else along("sort", a, axis)


def argsort(a: Array, axis: int | None = -1) -> Array:
    """The uint32 positions that would sort the values."""
    return along("argsort", a, axis)


def partition(a: Array, kth: int, axis: int | None = -1) -> Array:
    """The values reordered so that the `kth` is in its sorted place, with the smaller before it."""
    if _gathers():
        return _gathered(a, argpartition(a, kth, axis), axis)
    return along("partition", a, axis, operator.index(kth))


def argpartition(a: Array, kth: int, axis: int | None = -1) -> Array:
    """The uint32 positions that would `partition` the values."""
    length = _length(a, axis)
    if not -length <= operator.index(kth) < length:
        raise IndexError(f"position {kth} is out of range for an axis of {length}")
    if IS_MLX_0_31 and trace.is_mapping():  # Its rule takes the axis for the position.
        return argsort(a, axis)
    return along("argpartition", a, axis, kth)


def top_k(a: Array, k: int, axis: int | None = -1) -> Array:
    """The `k` largest values, in no particular order."""
    length = _length(a, axis)
    if not 0 <= operator.index(k) <= length:
        raise ValueError(f"cannot take the top {k} of {length} values")
    if k and not _gathers():
        return along("topk", a, axis, k)
    if axis is None:
        a, axis = flatten(a), 0
    return indexing.slice_axis(partition(a, -k, axis) if k else a, axis, length - k, length)


def median(a: Array, axis: Axes = None, keep_dims: bool = False) -> Array:
    """The middle value, or the mean of the middle two; NaN wins."""
    shape = live(a).shape
    axes = normal_axes(axis, len(shape))
    others = [i for i in range(len(shape)) if i not in axes]
    count = math.prod(shape[i] for i in axes)
    if not count:
        raise ValueError(f"there are no values to take the median of in an array of shape {shape}")
    rows = sort(a.transpose(others + axes).reshape([*(shape[i] for i in others), count]))
    middle, last = rows[..., (count - 1) // 2 : count // 2 + 1].mean(-1), rows[..., -1]
    middle = where(ops.mlx_isnan(last), math.nan, middle)
    kept = [1 if i in axes else length for i, length in enumerate(shape)]
    return middle.reshape(kept) if keep_dims else middle
