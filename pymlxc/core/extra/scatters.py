"""Gathers and scatters of whole slices. Their indices are guarded as `indexing` describes."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from pymlxc.core import evaluation, host, indexing, trace
from pymlxc.core.arrays import Array, Operand, live, ops
from pymlxc.core.creation import arange, zeros
from pymlxc.core.dtype import DType
from pymlxc.core.elementwise import mapped_together
from pymlxc.core.native import ints
from pymlxc.core.shaping import (
    broadcast_to,
    checked_shape,
    concatenate,
    flatten,
    normal_axes,
    stack,
    unless_empty,
)

Indices: TypeAlias = Array | Sequence[Array]
Places: TypeAlias = int | Sequence[int]


def _corners(
    a: Array, indices: Indices, axes: Places, sizes: Sequence[int]
) -> tuple[list[Array], list[int]]:
    """Indices at which a slice of `sizes` lies within `a`, and their axes."""
    given = [indices] if isinstance(indices, Array) else list(indices)
    places = normal_axes(axes, live(a).ndim)
    if not len(given) == len(places) == len(set(places)) > 0:
        raise ValueError(f"{len(given)} indices need as many different axes, got {axes}")
    if len(sizes) != a.ndim or any(size > n for size, n in zip(sizes, a.shape, strict=True)):
        raise ValueError(f"a slice of {tuple(sizes)} does not fit an array of shape {a.shape}")
    safe = [
        indexing.in_range(index, a.shape[axis] - sizes[axis] + 1, negative=sizes[axis] == 1)
        for index, axis in zip(given, places, strict=True)
    ]
    return [index.astype(DType.INT32) for index in safe], places


def gather(a: Array, indices: Indices, axes: Places, slice_sizes: Sequence[int]) -> Array:
    """The slices of `slice_sizes` that start at `indices`, which holds an array for each of `axes`.

    The result's shape is that of the indices, broadcast together, followed by `slice_sizes`.
    """
    sizes = checked_shape(slice_sizes)
    safe, places = _corners(a, indices, axes, sizes)
    if not trace.is_first_order():  # Its gradient is a scatter of slices; see `_scatter`.
        return unless_empty(indexing.take_rows(flatten(a), _positions(a, safe, places, sizes)))
    return _native_gather(a, safe, places, sizes)


def _native_gather(a: Array, safe: list[Array], axes: list[int], sizes: Sequence[int]) -> Array:
    if len(axes) == 1:
        return unless_empty(ops.mlx_gather_single(a, *safe, *axes, *ints(sizes)))
    return unless_empty(ops.mlx_gather(a, safe, *ints(axes), *ints(sizes)))


def _positions(a: Array, safe: list[Array], axes: list[int], sizes: Sequence[int]) -> Array:
    """Where each element of the slices lies in the flattened array."""
    return _native_gather(arange(a.size).reshape(a.shape), safe, axes, sizes)


def _check_kind(a: Array, updates: Array) -> None:
    """MLX casts updates first, so that multiplying integers by 1.5 would change nothing."""
    kinds = [(x.dtype.is_inexact, x.dtype is DType.COMPLEX64) for x in (live(a), live(updates))]
    if kinds[0] < kinds[1]:
        raise TypeError(f"an array of {a.dtype} cannot hold updates of {updates.dtype}; use astype")


def _scatter(name: str, a: Array, indices: Indices, updates: Array, axes: Places) -> Array:
    _check_kind(a, updates)
    given = [indices] if isinstance(indices, Array) else list(indices)
    starts = np.broadcast_shapes(*(live(index).shape for index in given))
    sizes = updates.shape[len(starts) :]
    if updates.shape[: len(starts)] != starts or len(sizes) != a.ndim:
        raise ValueError(
            f"the updates' shape must be that of the indices, {starts}, followed by that of a "
            f"{a.ndim}-D slice, got {updates.shape}"
        )
    safe, places = _corners(a, given, axes, sizes)
    if not updates.size:
        return a.clone()
    if trace.is_differentiating() or trace.is_mapping():
        # MLX's rules hold only for slices that are one thick, so each element goes singly.
        positions = _positions(a, safe, places, sizes)
        singly, flat = mapped_together(broadcast_to(updates, positions.shape), flatten(a))
        positions, singly = mapped_together(flatten(positions), singly.reshape(-1, 1))
        return _native_scatter(name, flat, [positions], singly, [0]).reshape(a.shape)
    return _native_scatter(name, a, safe, updates, places)


def _native_scatter(
    name: str, a: Array, safe: list[Array], updates: Array, axes: list[int]
) -> Array:
    function: Callable[..., Array] = getattr(ops, f"mlx_{name}{'_single' * (len(axes) == 1)}")
    if len(axes) == 1:
        return function(a, *safe, updates, *axes)
    return function(a, safe, updates, *ints(axes))


def scatter(a: Array, indices: Indices, updates: Array, axes: Places) -> Array:
    """A copy of `a` with `updates` where `gather` would read them."""
    return _scatter("scatter", a, indices, updates, axes)


def scatter_add(a: Array, indices: Indices, updates: Array, axes: Places) -> Array:
    """`scatter` that adds, so repeated indices accumulate."""
    return _scatter("scatter_add", a, indices, updates, axes)


def scatter_prod(a: Array, indices: Indices, updates: Array, axes: Places) -> Array:
    """`scatter` that multiplies."""
    return _scatter("scatter_prod", a, indices, updates, axes)


def scatter_max(a: Array, indices: Indices, updates: Array, axes: Places) -> Array:
    """`scatter` that keeps the largest."""
    return _scatter("scatter_max", a, indices, updates, axes)


def scatter_min(a: Array, indices: Indices, updates: Array, axes: Places) -> Array:
    """`scatter` that keeps the smallest."""
    return _scatter("scatter_min", a, indices, updates, axes)


def masked_scatter(a: Array, mask: Array, source: Array) -> Array:
    """A copy of `a` with the rows of `source`, in order, where a mask of its first axes is true.

    Too few rows raise, unless the mask is traced: then zeros follow them.
    """
    _check_kind(a, source)
    row = a.shape[live(mask).ndim :]
    if mask.dtype is not DType.BOOL or not mask.ndim or mask.shape != a.shape[: mask.ndim]:
        raise ValueError(f"a {mask.dtype} mask {mask.shape} is no boolean mask for {a.shape}")
    if not live(source).ndim or source.shape[1:] != row:
        raise ValueError(f"expected rows of shape {row}, got an array of shape {source.shape}")
    if trace.is_traced(mask):  # MLX would run out of them on its worker thread.
        source = concatenate([source, zeros((mask.size, *row), source.dtype)])
    elif (needed := mask.sum().int()) > len(source):
        raise ValueError(f"the mask takes {needed} rows, but there are {len(source)}")
    return ops.mlx_masked_scatter(a, mask, source) if source.size and a.size else a.clone()


def _start(a: Array, start: Array, axes: Places, sizes: Sequence[int]) -> tuple[object, ...]:
    each = list(live(start).reshape(-1))
    if evaluation.is_available(start) and not trace.is_traced(start):
        evaluation.eval(*each)  # So that they are checked, not clamped.
    safe, places = _corners(a, each, axes, sizes)
    # MLX does not count these from the end.
    return stack([i % a.shape[axis] for i, axis in zip(safe, places, strict=True)]), *ints(places)


def slice_dynamic(a: Array, start_indices: Array, axes: Places, slice_size: Sequence[int]) -> Array:
    """The slice of `slice_size` whose starts on `axes` are in an array: mlx.core's `slice`."""
    sizes = checked_shape(slice_size)
    start = _start(a, start_indices, axes, sizes)
    return unless_empty(ops.mlx_slice_dynamic(a, *start, *ints(sizes)))


def slice_update(a: Array, update: Array, start_indices: Array, axes: Places) -> Array:
    """A copy of `a` with `update` where `slice_dynamic` would read it."""
    _check_kind(a, update)
    start = _start(a, start_indices, axes, update.shape)
    return (
        ops.mlx_slice_update_dynamic(*mapped_together(a, update), *start)
        if update.size
        else a.clone()
    )


def _combine(
    how: str, a: Array, update: Operand, starts: Sequence[int], ends: Sequence[int]
) -> Array:
    function = getattr(ops, f"mlx_slice_update_{how}")
    parts = indexing.ranges(a, starts, ends)
    values = broadcast_to(host.operand(update, a.dtype), indexing.sliced(a, parts).shape)
    _check_kind(a, values)
    result: Array = function(*mapped_together(a, values), *indexing.slice_bounds(a, parts))
    return result if values.size else a.clone()


def slice_update_add(
    a: Array, update: Operand, starts: Sequence[int], ends: Sequence[int]
) -> Array:
    """A copy of `a` with `update` added to `slice(a, starts, ends)`."""
    return _combine("add", a, update, starts, ends)


def slice_update_prod(
    a: Array, update: Operand, starts: Sequence[int], ends: Sequence[int]
) -> Array:
    """`slice_update_add` that multiplies."""
    return _combine("prod", a, update, starts, ends)


def slice_update_max(
    a: Array, update: Operand, starts: Sequence[int], ends: Sequence[int]
) -> Array:
    """`slice_update_add` that keeps the larger."""
    return _combine("max", a, update, starts, ends)


def slice_update_min(
    a: Array, update: Operand, starts: Sequence[int], ends: Sequence[int]
) -> Array:
    """`slice_update_add` that keeps the smaller."""
    return _combine("min", a, update, starts, ends)
