"""`array[key]`, by NumPy's rules."""

import math
import operator
from typing import Any

import numpy as np

from pymlxc.core import creation, host, indexing, shaping
from pymlxc.core.arrays import Array, Operand
from pymlxc.core.dtype import DType
from pymlxc.core.elementwise import where

_ALL = slice(None)


def get(a: Array, key: object) -> Array:
    entries, adjacent = _entries(a, key)
    gathers = any(isinstance(entry, Array) for entry in entries)
    parts = [_as_slice(entry) for entry in entries if entry is not None]
    result = a if all(part == _ALL for part in parts) else indexing.sliced(a, parts)
    # Integers drop their axis and None adds one.
    lengths = iter(result.shape)
    dims = [(entry, 1 if entry is None else next(lengths)) for entry in entries]
    kept = [(entry, dim) for entry, dim in dims if not isinstance(entry, int)]
    if len(kept) != len(entries) or len(parts) != len(entries):
        result = shaping.reshape(result, [dim for _, dim in kept])
    if not gathers:
        return result.clone()
    indices = {axis: entry for axis, (entry, _) in enumerate(kept) if isinstance(entry, Array)}
    return _gather(result, indices, adjacent)


def updated(a: Array, key: object, value: Operand) -> Array:
    """A copy of `a` in which `key` selects `value`."""
    entries, _ = _entries(a, key)
    values = host.operand(value, a.dtype).astype(a.dtype)
    if not a.ndim or any(isinstance(entry, Array) for entry in entries):
        positions = get(creation.arange(a.size).reshape(a.shape), key)
        flat = shaping.flatten(shaping.broadcast_to(values, positions.shape))
        result = indexing.put_along_axis(shaping.flatten(a), shaping.flatten(positions), flat, 0)
        return result.reshape(a.shape)
    parts = [_as_slice(entry) for entry in entries if entry is not None]
    region = [len(range(length)[part]) for part, length in zip(parts, a.shape, strict=True)]
    values = shaping.broadcast_to(values, get(a, key).shape).reshape(region)
    return indexing.slice_replaced(a, parts, values)


def _as_slice(entry: object) -> slice:
    if isinstance(entry, int):
        return slice(entry, entry + 1)
    return entry if isinstance(entry, slice) else _ALL


def _entries(a: Array, key: object) -> tuple[list[Any], bool]:
    """A slice, int or index array for each axis, with None for new ones.

    Also whether the ints and arrays stand side by side, which decides where their axes go.
    """
    given = [_entry(entry) for entry in (key if isinstance(key, tuple) else (key,))]
    picks = [i for i, entry in enumerate(given) if isinstance(entry, int | Array | np.ndarray)]
    used = sum(_axes_used(entry) for entry in given)
    ellipses = sum(entry is Ellipsis for entry in given)
    shape = a.shape
    if used > len(shape) or ellipses > 1:
        raise IndexError(f"too many indices for an array of shape {shape}")
    entries: list[Any] = []
    axis = 0
    for entry in given if ellipses else [*given, Ellipsis]:
        count = len(shape) - used if entry is Ellipsis else _axes_used(entry)
        entries += _expanded(entry, shape[axis : axis + count])
        axis += count
    return entries, not picks or picks[-1] - picks[0] == len(picks) - 1


def _entry(entry: Any) -> Any:
    """An entry of a key, with integer arrays as Arrays and masks as NumPy arrays."""
    if entry is None or entry is Ellipsis or isinstance(entry, slice):
        return entry
    if isinstance(entry, list | tuple | range | np.ndarray):
        values = np.asarray(entry)
        entry = host.array(values if values.size or values is entry else values.astype(np.int32))
    if isinstance(entry, Array):
        if entry.dtype is not DType.BOOL:
            return entry
        if entry.ndim:
            return entry.numpy()  # The result's shape depends on a mask's values.
    if isinstance(entry, bool | Array) or not hasattr(entry, "__index__"):
        raise TypeError(f"cannot index with {entry!r}; use ints, slices, None, ... or arrays")
    return operator.index(entry)


def _axes_used(entry: object) -> int:
    if isinstance(entry, np.ndarray):
        return entry.ndim
    return 0 if entry is None or entry is Ellipsis else 1


def _expanded(entry: Any, lengths: tuple[int, ...]) -> list[Any]:
    if entry is Ellipsis:
        return [_ALL] * len(lengths)
    if isinstance(entry, np.ndarray):
        if entry.shape != lengths:
            raise IndexError(f"a mask of shape {entry.shape} does not fit axes of {lengths}")
        return [host.array(positions, DType.INT32) for positions in entry.nonzero()]
    if isinstance(entry, int):
        if not -lengths[0] <= entry < lengths[0]:
            raise IndexError(f"index {entry} is out of range for an axis of {lengths[0]}")
        return [entry % lengths[0]]
    return [entry]


def _gather(a: Array, indices: dict[int, Array], adjacent: bool) -> Array:
    first = min(indices)
    if len(indices) == 1 and adjacent:
        return indexing.take(a, indices[first], first)
    # Merge the indexed axes into one, and their indices into one position on it.
    position = host.array(0, DType.INT64)
    for axis, index in indices.items():
        length = a.shape[axis]
        index = indexing.in_range(index, length).astype(DType.INT64)
        position = position * length + where(index < 0, index + length, index)
    others = [axis for axis in range(a.ndim) if axis not in indices]
    place = first if adjacent else 0
    dims = [a.shape[axis] for axis in others]
    dims.insert(place, math.prod(a.shape[axis] for axis in indices))
    merged = shaping.transpose(a, [*others[:place], *indices, *others[place:]]).reshape(dims)
    return indexing.take(merged, position, place)
