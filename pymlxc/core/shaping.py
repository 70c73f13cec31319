"""Ops that rearrange elements, and the checks on shapes and axes that all ops share."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from pymlxc.core.arrays import Array, Axes, Scalar, handle, unpack, vector, wrap
from pymlxc.core.native import ints, lib, own

LONGEST_AXIS = 2**31 - 1
MOST_AXES = 64
_MOST_ELEMENTS = 2**56  # MLX would overflow counting the bytes of a larger array.


def checked_shape(shape: int | Iterable[int]) -> tuple[int, ...]:
    """`shape` as a tuple, once it is known to be one that MLX can represent."""
    dims = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    if len(dims) > MOST_AXES or not all(0 <= dim <= LONGEST_AXIS for dim in dims):
        raise ValueError(
            f"shape {dims} must have at most {MOST_AXES} axes, each of 0 to {LONGEST_AXIS}"
        )
    if math.prod(dim or 1 for dim in dims) > _MOST_ELEMENTS:
        raise ValueError(f"shape {dims} has too many elements")
    return dims


def spread(arguments: tuple[Any, ...]) -> Sequence[int]:
    """Lets a variadic function be called as `f(2, 3)` or as `f((2, 3))`."""
    if len(arguments) == 1 and isinstance(arguments[0], Sequence):
        return arguments[0]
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
    return [normal_axis(axis, ndim) for axis in (axes if isinstance(axes, Sequence) else [axes])]


def reshape(a: Array, *shape: int | Sequence[int]) -> Array:
    """The same elements in another shape. One length may be -1."""
    held, dims = handle(a), spread(shape)
    given = checked_shape([1 if dim == -1 else dim for dim in dims])
    if -1 in dims:
        checked_shape(a.size // (math.prod(given) or 1))
    return wrap(lib.mlx_reshape(held, *ints(dims)))


def flatten(a: Array, start_axis: int = 0, end_axis: int = -1) -> Array:
    """Merge the axes from `start_axis` to `end_axis`, both included."""
    held = handle(a)
    start, end = normal_axes((start_axis, end_axis), a.ndim or 1)
    checked_shape(math.prod(a.shape[start : end + 1]))
    return wrap(lib.mlx_flatten(held, start, end))


def transpose(a: Array, *axes: int | Sequence[int]) -> Array:
    """Permute the axes, or with none given, reverse them."""
    return wrap(lib.mlx_transpose_axes(handle(a), *ints(spread(axes) or range(a.ndim)[::-1])))


def swapaxes(a: Array, axis1: int, axis2: int) -> Array:
    """Exchange two axes."""
    return wrap(lib.mlx_swapaxes(handle(a), *normal_axes((axis1, axis2), a.ndim)))


def moveaxis(a: Array, source: int, destination: int) -> Array:
    """Move one axis, keeping the others in order."""
    return wrap(lib.mlx_moveaxis(handle(a), *normal_axes((source, destination), a.ndim)))


def expand_dims(a: Array, axis: int) -> Array:
    """Insert an axis of length 1."""
    return wrap(lib.mlx_expand_dims(handle(a), normal_axis(axis, a.ndim + 1)))


def squeeze(a: Array, *axes: int | Sequence[int]) -> Array:
    """Remove the given axes of length 1, or with none given, all of them."""
    held = handle(a)
    chosen = spread(axes) or [axis for axis, length in enumerate(a.shape) if length == 1]
    return wrap(lib.mlx_squeeze_axes(held, *ints(normal_axes(chosen, a.ndim))))


def broadcast_to(a: Array, shape: Sequence[int]) -> Array:
    """A view that repeats `a` to fill `shape`."""
    return wrap(lib.mlx_broadcast_to(handle(a), *ints(checked_shape(shape))))


def contiguous(a: Array) -> Array:
    """The same values, laid out in row-major order."""
    return wrap(lib.mlx_contiguous(handle(a), False))


def as_strided(a: Array, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Array:
    """A view of the row-major elements of `a`, with strides and offset counted in elements."""
    held, dims = handle(a), checked_shape(shape)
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
    return wrap(lib.mlx_as_strided(held, *ints(dims), *ints(steps), offset))


def _listed(arrays: Iterable[Array]) -> list[Array]:
    listed = list(arrays)
    if not listed:
        raise ValueError("at least one array is needed")
    handle(listed[0])
    return listed


def concatenate(arrays: Iterable[Array], axis: int = 0) -> Array:
    """Join arrays along an axis that they have."""
    arrays = _listed(arrays)
    held, axis = vector(arrays), normal_axis(axis, arrays[0].ndim)
    checked_shape(sum(sum(array.shape[axis : axis + 1]) for array in arrays))
    return wrap(lib.mlx_concatenate_axis(held, axis))


def stack(arrays: Iterable[Array], axis: int = 0) -> Array:
    """Join arrays of one shape along a new axis."""
    arrays = _listed(arrays)
    return wrap(lib.mlx_stack_axis(vector(arrays), normal_axis(axis, arrays[0].ndim + 1)))


def split(a: Array, sections: int | Sequence[int], axis: int = 0) -> list[Array]:
    """Cut into that many equal parts, or at the given ascending positions."""
    held, axis = handle(a), normal_axis(axis, a.ndim)
    length = a.shape[axis]
    if isinstance(sections, Sequence):
        cuts = ints(sections)[0]
    elif not 1 <= operator.index(sections) <= max(length, 1) or length % sections:
        raise ValueError(f"an axis of {length} cannot be cut into {sections} equal parts")
    else:
        cuts = [part * length // sections for part in range(1, sections)]
    if [0, *cuts, length] != sorted([0, *cuts, length]):
        raise ValueError(f"positions {cuts} must ascend within an axis of {length}")
    return unpack(own(lib.mlx_split_sections(held, *ints(cuts), axis)))


def repeat(a: Array, repeats: int, axis: int | None = None) -> Array:
    """Repeat each element along `axis`, or along the flattened array."""
    if axis is None:
        a, axis = flatten(a), 0
    held, axis = handle(a), normal_axis(axis, a.ndim)
    checked_shape((operator.index(repeats) * (a.shape[axis] or 1), *a.shape[:axis]))
    return wrap(lib.mlx_repeat_axis(held, repeats, axis))


def tile(a: Array, reps: int | Sequence[int]) -> Array:
    """Repeat the whole array `reps` times along each of the last axes."""
    held, counts = handle(a), checked_shape(reps)
    lengths = ((1,) * len(counts) + a.shape)[-len(counts) :]
    checked_shape([count * length for count, length in zip(counts, lengths, strict=False)])
    return wrap(lib.mlx_tile(held, *ints(counts)))


def flip(a: Array, axis: Axes = None) -> Array:
    """Reverse the order along axes."""
    handle(a)
    axes = normal_axes(axis, a.ndim)
    return a[tuple(slice(None, None, -1 if i in axes else 1) for i in range(a.ndim))]


def roll(a: Array, shift: int, axis: int | None = None) -> Array:
    """Shift elements along `axis`, or along the flattened array, wrapping round."""
    if axis is None:
        return reshape(roll(flatten(a), shift, 0), a.shape)
    held, length = handle(a), a.dim(axis)
    if not length:
        return a.clone()
    return wrap(lib.mlx_roll_axis(held, *ints([shift % length]), normal_axis(axis, a.ndim)))


def pad(a: Array, widths: int | Sequence[Sequence[int]], value: Scalar = 0) -> Array:
    """Surround with `value`. `widths` is one number, or a (before, after) pair for each axis."""
    held = handle(a)
    pairs = widths if isinstance(widths, Sequence) else [(widths, widths)] * a.ndim
    if len(pairs) != a.ndim or not all(isinstance(p, Sequence) and len(p) == 2 for p in pairs):
        raise ValueError(f"widths must hold a (before, after) pair for each of {a.ndim} axes")
    low, high = (checked_shape([pair[side] for pair in pairs]) for side in (0, 1))
    checked_shape(map(sum, zip(low, a.shape, high, strict=True)))
    filler, axes = Array(value, a.dtype), ints(range(a.ndim))
    if filler.ndim:
        raise TypeError("the padding value must be a number")
    return wrap(lib.mlx_pad(held, *axes, *ints(low), *ints(high), handle(filler), b"constant"))


def diagonal(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """The elements `a[i, i + offset]` of two axes, as a new last axis."""
    held, axes = handle(a), normal_axes((axis1, axis2), a.ndim)
    offset = max(-a.dim(axis1), min(offset, a.dim(axis2)))
    return wrap(lib.mlx_diagonal(held, offset, *axes))


def tril(a: Array, k: int = 0) -> Array:
    """Zero the elements above diagonal `k` of the last two axes."""
    return wrap(lib.mlx_tril(handle(a), k))


def triu(a: Array, k: int = 0) -> Array:
    """Zero the elements below diagonal `k` of the last two axes."""
    return wrap(lib.mlx_triu(handle(a), k))
