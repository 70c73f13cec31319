"""Which rows share a batch, and in what order an epoch meets them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")

#: A batch is a list of sequences, and a sequence lists the rows that are packed into it.
Plan = Sequence[list[list[int]]]
Lengths = Sequence[int] | NDArray[np.integer[Any]]

DEFAULT_PACK_LENGTH = 2048
# Sorting within pools of this many batches removes most padding but keeps epochs different.
_POOL_BATCHES = 50


class Lazy(Sequence[T]):
    """`make(i)` for each of `indices`, made when it is asked for, as there may be millions."""

    def __init__(self, make: Callable[[int], T], indices: Lengths) -> None:
        self._make, self._indices = make, indices

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return Lazy(self._make, self._indices[at])
        return self._make(int(self._indices[at]))


@dataclass(frozen=True)
class Ordering:
    """How to batch rows. `pack_length` above 0 joins rows into sequences up to that long."""

    batch_size: int
    pack_length: int = 0
    group_by_length: bool = False
    shuffle: bool = False
    seed: int = 0

    def plan(self, lengths: Lengths, epoch: int = 0) -> Plan:
        """Batches that hold every row once. They depend only on the settings and `epoch`."""
        rng = np.random.default_rng([self.seed, epoch])
        sizes, size = np.asarray(lengths), self.batch_size
        order = rng.permutation(len(sizes)) if self.shuffle else np.arange(len(sizes))
        grouped = self.group_by_length and not self.pack_length
        if grouped:
            pools = np.arange(len(order)) // (size * _POOL_BATCHES)
            order = order[np.lexsort((sizes[order], pools))]
        starts = (
            _pack(sizes[order], self.pack_length) if self.pack_length else range(len(order) + 1)
        )
        firsts: Lengths = range(0, len(starts) - 1, size)
        if grouped and self.shuffle:
            firsts = rng.permutation(len(firsts)) * size

        def batch(first: int) -> list[list[int]]:
            sequences = range(first, min(first + size, len(starts) - 1))
            return [order[starts[at] : starts[at + 1]].tolist() for at in sequences]

        return Lazy(batch, firsts)


def select(plan: Plan, rows: Sequence[T]) -> Sequence[list[T]]:
    """The rows of each batch."""

    def batch(at: int) -> list[T]:
        return [rows[index] for sequence in plan[at] for index in sequence]

    return Lazy(batch, range(len(plan)))


def padding_share(plan: Plan, lengths: Lengths) -> float:
    """The share of positions left empty when each batch is padded to its longest sequence."""
    sizes: list[int] = np.asarray(lengths).tolist()
    padded = 0
    for batch in plan:
        padded += len(batch) * max(sum(sizes[row] for row in sequence) for sequence in batch)
    return 1 - sum(sizes) / padded


def _pack(lengths: NDArray[np.integer[Any]], limit: int) -> list[int]:
    """Where each sequence starts among the rows, and where the last one ends."""
    starts, room = [], 0
    for at, length in enumerate(lengths.tolist()):
        if length > room:
            starts.append(at)
            room = limit
        room -= length
    return [*starts, len(lengths)]
