"""Ops that rearrange elements, and the checks on shapes and axes that all ops share."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from pymlxc.core import trace
from pymlxc.core.arrays import Array, Axes, Scalar, list_ops, live, ops
from pymlxc.core.native import ints

LONGEST_AXIS = 2**31 - 1
MOST_AXES = 64
_MOST_ELEMENTS = 2**56  # MLX would overflow counting the bytes of a larger array.


def checked_shape(shape: int | Iterable[int]) -> tuple[int, ...]:
    """`shape` as a tuple, once it is known to be one that MLX can represent."""
    dims = tuple(map(operator.index, shape if hasattr(shape, "__iter__") else [shape]))
    if dims and (len(dims) > MOST_AXES or min(dims) < 0 or max(dims) > LONGEST_AXIS):
        raise ValueError(
            f"shape {dims} must have at most {MOST_AXES} axes, each of 0 to {LONGEST_AXIS}"
        )
    if math.prod(filter(None, dims)) > _MOST_ELEMENTS:
        raise ValueError(f"shape {dims} has too many elements")
    return dims


def spread(arguments: tuple[Any, ...]) -> Sequence[int]:
    """Lets a variadic function be called as `f(2, 3)` or as `f((2, 3))`."""
    if len(arguments) == 1 and type(first := arguments[0]) is not int:
        if isinstance(first, (tuple, list, Sequence)):
            return first
        if isinstance(first, np.ndarray) and first.ndim:
            return list(first)
    return arguments


def normal_axis(axis: int, ndim: int) -> int:
    """`axis` counted from the front."""
    axis = operator.index(axis)
    if not -ndim <= axis < ndim:
        raise IndexError(f"axis {axis} is out of range for an array of {ndim} dimensions")
    return axis % ndim


def normal_axes(axes: Axes, ndim: int) -> list[int]:
    if axes is None:
        return list(range(ndim))
    return [normal_axis(axis, ndim) for axis in spread((axes,))]


def over_axes(name: str, a: Array, axis: Axes, *options: object) -> Array:
    """Call the form of an mlx-c op that fits `axis`: for all axes, for one, or for several."""
    where: tuple[object, ...]
    if axis is None:
        form, where = "", ()
    elif type(axis) is int:
        form, where = "_axis", (normal_axis(axis, live(a).ndim),)
    else:
        form, where = "_axes", ints(normal_axes(axis, live(a).ndim))
    result: Array = getattr(ops, f"mlx_{name}{form}")(a, *where, *options)
    return result


def along(name: str, a: Array, axis: int | None, *arguments: object) -> Array:
    """The same for an op that takes its axis last, and without one works on the flattened array."""
    if axis is None:
        checked_shape([live(a).size])
        form = ""
    else:
        form, arguments = "_axis", (*arguments, normal_axis(axis, live(a).ndim))
    result: Array = getattr(ops, f"mlx_{name}{form}")(a, *arguments)
    return unless_empty(result)


def unless_empty(result: Array) -> Array:
    """`result`, but cut from its graph if it is empty, since computing that can crash MLX."""
    return ops.mlx_zeros_like(result) if 0 in result.shape else result


def reshape(a: Array, *shape: int | Sequence[int]) -> Array:
    """The same elements in another shape. One length may be -1.

    Example:
        >>> mlx.reshape(mlx.zeros((2, 3, 4)), -1, 4).shape
        (6, 4)
    """
    dims = spread(shape)
    if type(dims) is tuple and 0 < len(dims) <= MOST_AXES and min(dims) > 0:
        return ops.mlx_reshape(a, dims, len(dims))  # cffi and the shim check the rest.
    if -1 not in dims:
        dims = checked_shape(dims)
    else:
        given = checked_shape([1 if dim == -1 else dim for dim in dims])
        checked_shape(live(a).size // (math.prod(given) or 1))
    return ops.mlx_reshape(a, *ints(dims))


def flatten(a: Array, start_axis: int = 0, end_axis: int = -1) -> Array:
    """Merge the axes from `start_axis` to `end_axis`, both included."""
    start, end = normal_axes((start_axis, end_axis), live(a).ndim or 1)
    checked_shape([math.prod(a.shape[start : end + 1])])
    return ops.mlx_flatten(a, start, end)


def transpose(a: Array, *axes: int | Sequence[int]) -> Array:
    """Permute the axes, or with none given, reverse them."""
    order = spread(axes)
    return ops.mlx_transpose_axes(a, *ints(order)) if order else ops.mlx_transpose(a)


def swapaxes(a: Array, axis1: int, axis2: int) -> Array:
    """Exchange two axes."""
    return ops.mlx_swapaxes(a, *normal_axes((axis1, axis2), live(a).ndim))


def moveaxis(a: Array, source: int, destination: int) -> Array:
    """Move one axis, keeping the others in order."""
    return ops.mlx_moveaxis(a, *normal_axes((source, destination), live(a).ndim))


def expand_dims(a: Array, axis: int | Sequence[int]) -> Array:
    """Insert an axis of length 1, or several. Their places are those in the result."""
    if isinstance(axis, Sequence):
        places = normal_axes(axis, live(a).ndim + len(axis))
        expanded = ops.mlx_expand_dims_axes(a, *ints(places))
        # MLX's vmap rule for several axes misplaces the batch axis.
        return reshape(a, expanded.shape) if trace.is_mapping() else expanded
    return ops.mlx_expand_dims(a, normal_axis(axis, live(a).ndim + 1))


def squeeze(a: Array, *axes: int | Sequence[int]) -> Array:
    """Remove the given axes of length 1, or with none given, all of them."""
    return over_axes("squeeze", a, spread(axes) or None)


def broadcast_to(a: Array, shape: Sequence[int]) -> Array:
    """A view that repeats `a` to fill `shape`."""
    return ops.mlx_broadcast_to(a, *ints(checked_shape(shape)))


def contiguous(a: Array) -> Array:
    """The same values, laid out in row-major order."""
    return ops.mlx_contiguous(a, False)


def as_strided(a: Array, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Array:
    """A view of the row-major elements of `a`, with strides and offset counted in elements."""
    live(a)
    dims = checked_shape(shape)
    steps, offset = ints(strides)[0], operator.index(offset)
    if len(steps) != len(dims):
        raise ValueError(f"{len(steps)} strides do not fit shape {dims}")
    if offset < 0 or min(steps, default=0) < 0:
        raise ValueError(f"strides and offset must not be negative, got {steps} and {offset}")
    if 0 in dims:
        return reshape(flatten(a)[:0], dims)
    last = offset + sum((dim - 1) * step for dim, step in zip(dims, steps, strict=True))
    if last >= a.size:
        raise IndexError(f"the view reaches element {last} of an array of {a.size}")
    return ops.mlx_as_strided(a, *ints(dims), *ints(steps), offset)


def _listed(arrays: Iterable[Array]) -> list[Array]:
    listed = [live(array) for array in arrays]
    if not listed:
        raise ValueError("at least one array is needed")
    return listed


def concatenate(arrays: Iterable[Array], axis: int | None = 0) -> Array:
    """Join arrays along an axis that they have, or with None, flattened.

    Example:
        >>> mlx.concatenate([mlx.zeros((2, 3)), mlx.ones((2, 1))], axis=1).shape
        (2, 4)
    """
    arrays = _listed(arrays)
    if axis is None:
        checked_shape([sum(array.size for array in arrays)])
        return ops.mlx_concatenate(arrays)
    axis = normal_axis(axis, arrays[0].ndim)
    checked_shape(sum(sum(array.shape[axis : axis + 1]) for array in arrays))
    return ops.mlx_concatenate_axis(arrays, axis)


def stack(arrays: Iterable[Array], axis: int = 0) -> Array:
    """Join arrays of one shape along a new axis."""
    arrays = _listed(arrays)
    axis = normal_axis(axis, arrays[0].ndim + 1)
    return ops.mlx_stack_axis(arrays, axis) if axis else ops.mlx_stack(arrays)


def split(a: Array, sections: int | Sequence[int], axis: int = 0) -> list[Array]:
    """Cut into that many equal parts, or at the given ascending positions."""
    axis = normal_axis(axis, live(a).ndim)
    length = a.shape[axis]
    if not isinstance(sections, Sequence):
        if not 1 <= operator.index(sections) <= max(length, 1) or length % sections:
            raise ValueError(f"an axis of {length} cannot be cut into {sections} equal parts")
        return list_ops.mlx_split(a, sections, axis)
    cuts = ints(sections)[0]
    if [0, *cuts, length] != sorted([0, *cuts, length]):
        raise ValueError(f"positions {cuts} must ascend within an axis of {length}")
    return _cut(a, cuts, axis)


def _cut(a: Array, cuts: list[int], axis: int) -> list[Array]:
    """Cut in stages: past 9 cuts MLX takes slices, each with a gradient as large as `a`."""
    step = len(cuts) // 10 + 1
    coarse = cuts[step - 1 :: step]
    pieces = list_ops.mlx_split_sections(a, *ints(coarse), axis)
    if step == 1:
        return pieces
    parts: list[Array] = []
    for index, (piece, start) in enumerate(zip(pieces, [0, *coarse], strict=True)):
        parts += _cut(piece, [cut - start for cut in cuts[index * step :][: step - 1]], axis)
    return parts


def repeat(a: Array, repeats: int, axis: int | None = None) -> Array:
    """Repeat each element along `axis`, or along the flattened array."""
    length = live(a).size if axis is None else live(a).dim(axis)
    checked_shape([operator.index(repeats) * (length or 1)])
    if not repeats and axis is not None:  # MLX 0.31 would drop the other axes.
        return split(a, [0], axis)[0]
    return along("repeat", a, axis, repeats)


def tile(a: Array, reps: int | Sequence[int]) -> Array:
    """Repeat the whole array `reps` times along each of the last axes."""
    live(a)
    counts = checked_shape(reps)
    lengths = ((1,) * len(counts) + a.shape)[-len(counts) :]
    checked_shape([count * length for count, length in zip(counts, lengths, strict=False)])
    return ops.mlx_tile(a, *ints(counts))


def flip(a: Array, axis: Axes = None) -> Array:
    """Reverse the order along axes."""
    axes = normal_axes(axis, live(a).ndim)
    return a[tuple(slice(None, None, -1 if i in axes else 1) for i in range(a.ndim))]


def roll(a: Array, shift: int | Sequence[int], axis: Axes = None) -> Array:
    """Shift elements along axes, or along the flattened array, wrapping round."""
    axes = normal_axes(axis, live(a).ndim)
    lengths = checked_shape([a.size]) if axis is None else [a.shape[i] for i in axes]
    shifts = ints(shift if isinstance(shift, Sequence) else [shift] * len(lengths))[0]
    if len(shifts) != len(lengths):
        raise ValueError(f"the shifts {shifts} do not fit axis={axis}")
    if not a.size:
        return a.clone()
    steps = ints(map(operator.mod, shifts, lengths))
    if axis is None:
        return ops.mlx_roll(a, *steps)
    if isinstance(axis, Sequence):
        return ops.mlx_roll_axes(a, *steps, *ints(axes))
    return ops.mlx_roll_axis(a, *steps, *axes)


def pad(a: Array, widths: int | Sequence[Sequence[int]], value: Scalar = 0) -> Array:
    """Surround with `value`. `widths` is one number, or a (before, after) pair for each axis."""
    live(a)
    pairs = widths if isinstance(widths, Sequence) else [(widths, widths)] * a.ndim
    if len(pairs) != a.ndim or not all(isinstance(p, Sequence) and len(p) == 2 for p in pairs):
        raise ValueError(f"widths must hold a (before, after) pair for each of {a.ndim} axes")
    low, high = (checked_shape([pair[side] for pair in pairs]) for side in (0, 1))
    checked_shape(map(sum, zip(low, a.shape, high, strict=True)))
    filler, axes = Array(value, a.dtype), ints(range(a.ndim))
    if filler.ndim:
        raise TypeError("the padding value must be a number")
    if not isinstance(widths, Sequence):
        return ops.mlx_pad_symmetric(a, widths, filler, b"constant")
    return ops.mlx_pad(a, *axes, *ints(low), *ints(high), filler, b"constant")


def diagonal(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """The elements `a[i, i + offset]` of two axes, as a new last axis."""
    axes = normal_axes((axis1, axis2), live(a).ndim)
    offset = max(-a.dim(axis1), min(offset, a.dim(axis2)))
    return unless_empty(ops.mlx_diagonal(a, offset, *axes))


def _near_diagonal(a: Array, k: int) -> int:
    """`k`, or the nearest diagonal that means the same and cannot overflow in MLX."""
    reach = max(live(a).shape[-2:], default=0)
    return max(-reach, min(operator.index(k), reach))


def tril(a: Array, k: int = 0) -> Array:
    """Zero the elements above diagonal `k` of the last two axes."""
    return ops.mlx_tril(a, _near_diagonal(a, k))


def triu(a: Array, k: int = 0) -> Array:
    """Zero the elements below diagonal `k` of the last two axes."""
    return ops.mlx_triu(a, _near_diagonal(a, k))
