"""A job's data, as arrays to cut into batches or as batches already made."""

import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pymlxc import core as mx
from pymlxc.core import Array

_HASHED_ROWS = 4096


@dataclass
class JobBatch:
    """`data` and `target` are arrays or lists of arrays, each with `size` rows."""

    data: Any
    target: Any
    size: int


def as_array(value: Any) -> Array:
    """An array of ours. NumPy's float64, which GPUs lack, becomes float32."""
    if isinstance(value, Array):
        return value
    array = np.asarray(value)
    if array.dtype.kind not in "biufc":
        raise TypeError(f"expected an array of numbers, got {value!r:.60}")
    return mx.from_numpy(array.astype(np.float32) if array.dtype == np.float64 else array)


def is_array(value: object) -> bool:
    """Whether `value` is an array, of ours or of any library that NumPy can read."""
    return isinstance(value, Array) or hasattr(value, "__array__")


class ArrayData:
    """Rows of `data` and `target`, in order or shuffled anew for each epoch from `seed`."""

    def __init__(self, data: Any, target: Any, batch_size: int | None, seed: int | None) -> None:
        given = [data] if target is None else [data, target]
        # NumPy's arrays stay on the host, where they may be mapped files, until a batch is cut.
        self._columns = [c if isinstance(c, Array) else np.asarray(c) for c in given]
        self._rows = _row_count(self._columns)
        self._batch_size = min(batch_size or self._rows, self._rows)
        self._seed = seed

    def __len__(self) -> int:
        return math.ceil(self._rows / self._batch_size)

    def batches(self, epoch: int, start: int) -> Iterator[JobBatch]:
        """The batches of `epoch` from index `start` on. The last may be short."""
        if self._seed is None:
            order = np.arange(self._rows)
        else:
            order = np.random.default_rng([self._seed, epoch]).permutation(self._rows)
        for first in range(start * self._batch_size, self._rows, self._batch_size):
            rows = order[first : first + self._batch_size]
            data, *target = [take_rows(column, rows) for column in self._columns]
            yield JobBatch(data, target[0] if target else None, len(rows))

    @cached_property
    def fingerprint(self) -> str | None:
        """A hash of the rows, to tell a checkpoint's data from other data."""
        digest = hashlib.sha256()
        for column in self._columns:
            digest.update(repr(tuple(column.shape)).encode())
            for first in range(0, self._rows, _HASHED_ROWS):
                digest.update(as_array(column[first : first + _HASHED_ROWS]).bytes())
        return digest.hexdigest()


class BatchData:
    """Batches from a re-iterable: each an array, a `(data, target)` pair, or a dict of those."""

    fingerprint: str | None = None

    def __init__(self, source: Iterable[Any]) -> None:
        self._source = source

    def batches(self, epoch: int, start: int) -> Iterator[JobBatch]:
        """A new pass over the source, from index `start` on."""
        return map(_read_batch, itertools.islice(self._source, start, None))


def open_data(
    data: Any, target: Any, batch_size: int | None, shuffle_seed: int | None
) -> ArrayData | BatchData:
    """Tell arrays from batches, and refuse what could not give every epoch in full."""
    if is_array(data):
        return ArrayData(data, target, batch_size, shuffle_seed)
    if isinstance(data, str | bytes | Mapping) or not isinstance(data, Iterable):
        raise TypeError(f"data must be an array or a re-iterable of batches, got {data!r:.60}")
    if isinstance(data, Iterator):
        raise OneShotError(
            "data is a one-shot iterator, which would be empty from the second epoch on; "
            "pass a list, or an object whose __iter__ starts again"
        )
    if target is not None:
        raise ValueError(
            "target goes with an array of data; with batches, make each a (data, target) pair"
        )
    if shuffle_seed is not None:
        raise ValueError("shuffle needs an array of data; batches are taken as they come")
    return BatchData(data)


class OneShotError(TypeError, ValueError):
    """The data can be read only once."""


def take_rows(column: Any, rows: NDArray[np.integer[Any]]) -> Any:
    """Some rows of an array, or of each array in a list."""
    if isinstance(column, list):
        return [take_rows(part, rows) for part in column]
    if isinstance(column, Array):
        return mx.take(column, mx.from_numpy(rows.astype(np.int32)), 0)
    return None if column is None else as_array(column[rows])


def _read_batch(batch: Any) -> JobBatch:
    if isinstance(batch, Mapping) and "data" in batch:
        data, target = batch["data"], batch.get("target")
    elif isinstance(batch, tuple | list) and len(batch) in (1, 2):
        data, target = (*batch, None)[:2]
    elif is_array(batch):
        data, target = batch, None
    else:
        raise TypeError(
            "a batch must be an array, a (data, target) pair or a dict with those keys, "
            f"got {batch!r:.60}"
        )
    parts = [_arrays(part) for part in (data, target) if part is not None]
    flat = [array for part in parts for array in (part if isinstance(part, list) else [part])]
    return JobBatch(parts[0], parts[1] if target is not None else None, _row_count(flat))


def _arrays(part: Any) -> Array | list[Array]:
    if isinstance(part, tuple | list) and part and all(_has_rows(item) for item in part):
        return [as_array(item) for item in part]
    return as_array(part)


def _has_rows(value: Any) -> bool:
    return is_array(value) and len(value.shape) > 0


def _row_count(columns: list[Any]) -> int:
    if not all(_has_rows(column) for column in columns):
        raise ValueError("data and target need a first axis of rows, and one is a single number")
    counts = [int(column.shape[0]) for column in columns]
    if len(set(counts)) > 1:
        raise ValueError(
            f"data and target must have the same length, got {' and '.join(map(str, counts))} rows"
        )
    if counts[0] == 0:
        raise ValueError("the data has no rows")
    return counts[0]
