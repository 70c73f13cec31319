"""Slices, gathers and scatters.

MLX does not check indices. Ours are checked when their values are already known, and otherwise
clamped into range when they are computed, so none can reach foreign memory.
"""

import builtins
from collections.abc import Callable, Sequence

from pymlxc.core import evaluation, host, trace
from pymlxc.core.arrays import Array, Operand, live, ops
from pymlxc.core.dtype import DType
from pymlxc.core.elementwise import clip, depends, mapped_together
from pymlxc.core.native import lib
from pymlxc.core.shaping import along, normal_axis

_SIGNED = (DType.INT32, DType.INT64)


def clamped(indices: Array, length: int, lowest: int = 0) -> Array:
    """`indices` forced into [lowest, length), without waiting for their values."""
    _check_usable(indices, length, "index")
    if trace.is_traced(indices):
        indices = ops.mlx_stop_gradient(indices)
    if indices.dtype.itemsize < 4:
        indices = indices.astype(DType.INT32)
    highest = max(length - 1, 0)
    if trace.has_stand_ins() and trace.is_first_order() and indices.dtype is DType.INT32:
        # compile would write a plain number into a kernel, and so build one for each length.
        return clip(indices, *depends([host.array(n, DType.INT32) for n in (lowest, highest)], []))
    return clip(indices, lowest if indices.dtype in _SIGNED else None, highest)


def in_range(indices: Array, length: int, *, negative: bool = True) -> Array:
    """`indices`, safe for an axis of `length`. Negative ones count from its end, if allowed."""
    lowest = -length if negative else 0
    if not evaluation.is_available(indices) or trace.is_traced(indices):
        return clamped(indices, length, lowest)
    return _checked(indices, length, lowest, "index")


def ids_in_range(ids: Array, count: int, what: str) -> Array:
    """Token ids or classes, evaluated and checked. Only traced ones are clamped instead."""
    return clamped(ids, count) if trace.is_traced(ids) else _checked(ids, count, 0, what)


def _check_usable(indices: Array, length: int, what: str) -> None:
    live(indices)
    if not indices.dtype.is_integer:
        raise TypeError(f"each {what} must be an integer, got dtype {indices.dtype}")
    if not length and indices.size:
        raise IndexError("an empty axis cannot be indexed")


def _checked(indices: Array, length: int, lowest: int, what: str) -> Array:
    _check_usable(indices, length, what)
    indices = indices.clone()  # What is checked must be what is used, whatever other threads do.
    values = host.stored(indices)
    for value in (int(values.min()), int(values.max())) if values.size else ():
        if not lowest <= value < length:
            raise IndexError(f"{what} {value} is out of range {lowest} to {length - 1}")
    return indices if indices.dtype.itemsize >= 4 else indices.astype(DType.INT32)


def take(a: Array, indices: Operand | Sequence[int], axis: int | None = None) -> Array:
    """The entries of `axis`, or of the flattened array, at `indices`.

    That axis is replaced by the shape of `indices`, so a table [V, D] and ids [B, L] give
    [B, L, D] with `axis=0`.

    Example:
        >>> mlx.take(mlx.array([[1, 2], [3, 4], [5, 6]]), [2, 0], axis=0).tolist()
        [[5, 6], [1, 2]]
    """
    length = live(a).size if axis is None else live(a).dim(axis)
    return along("take", a, axis, in_range(host.operand(indices, DType.BOOL), length))


def take_rows(a: Array, safe_indices: Array) -> Array:
    """`take` on axis 0, for indices that have been through one of the guards above."""
    return ops.mlx_take_axis(a, safe_indices, 0)


def take_along_axis(a: Array, indices: Array, axis: int) -> Array:
    """For each position of `indices`, the entry of `axis` that it names."""
    safe = in_range(indices, live(a).dim(axis))
    return ops.mlx_take_along_axis(a, safe, normal_axis(axis, a.ndim))


def _scatter(
    function: Callable[..., Array], a: Array, indices: Array, values: Operand, axis: int
) -> Array:
    safe = in_range(indices, live(a).dim(axis))
    values = host.operand(values, a.dtype)
    return function(a, safe, values, normal_axis(axis, a.ndim))


def put_along_axis(a: Array, indices: Array, values: Operand, axis: int) -> Array:
    """A copy of `a` with `values` where `take_along_axis` would read."""
    return _scatter(lib.mlx_put_along_axis, a, indices, values, axis)


def scatter_add_axis(a: Array, indices: Array, values: Operand, axis: int) -> Array:
    """Like `put_along_axis`, but adds, so repeated indices accumulate."""
    return _scatter(lib.mlx_scatter_add_axis, a, indices, values, axis)


def slice_bounds(a: Array, parts: Sequence[builtins.slice]) -> list[object]:
    """Start, stop and stride lists for Python slices, one for each axis."""
    starts, stops, steps = [], [], []
    for part, length in zip(parts, a.shape, strict=True):
        chosen = range(length)[part]
        step = chosen.step if len(chosen) > 1 else 1
        start, stop = (chosen[0], chosen[-1] + (1 if step > 0 else -1)) if chosen else (0, 0)
        starts.append(start)
        stops.append(stop if stop >= 0 else -length - 1)  # MLX counts -1 from the end.
        steps.append(step)
    return [starts, len(starts), stops, len(stops), steps, len(steps)]


def sliced(a: Array, parts: Sequence[builtins.slice]) -> Array:
    return ops.mlx_slice(a, *slice_bounds(a, parts))


def slice_replaced(a: Array, parts: Sequence[builtins.slice], update: Array) -> Array:
    return ops.mlx_slice_update(*mapped_together(a, update), *slice_bounds(a, parts))


def ranges(a: Array, starts: Sequence[int], ends: Sequence[int]) -> list[builtins.slice]:
    live(a)
    if not len(starts) == len(ends) == a.ndim:
        raise ValueError(
            f"an array of shape {a.shape} needs {a.ndim} starts and ends, "
            f"got {len(starts)} and {len(ends)}"
        )
    return list(map(builtins.slice, starts, ends))


def slice(a: Array, starts: Sequence[int], ends: Sequence[int]) -> Array:
    """`a[starts[0]:ends[0], starts[1]:ends[1], ...]`."""
    return sliced(a, ranges(a, starts, ends))


def slice_axis(a: Array, axis: int, start: int, end: int) -> Array:
    """`start:end` of one axis, and all of the others."""
    parts = [builtins.slice(None)] * live(a).ndim
    parts[normal_axis(axis, a.ndim)] = builtins.slice(start, end)
    return sliced(a, parts)


def slice_update_inplace(
    a: Array, update: Array, starts: Sequence[int], ends: Sequence[int]
) -> Array:
    """A new array with that slice replaced. MLX reuses the memory if nothing else holds `a`."""
    return slice_replaced(a, ranges(a, starts, ends), update)
