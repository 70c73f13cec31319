"""Which rows share a batch, and in what order an epoch meets them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

T = TypeVar("T")

#: A batch is a list of sequences, and a sequence lists the rows that are packed into it.
Plan = list[list[list[int]]]

DEFAULT_PACK_LENGTH = 2048
# Sorting within pools of this many batches removes most padding but keeps epochs different.
_POOL_BATCHES = 50


@dataclass(frozen=True)
class Ordering:
    """How to batch rows. `pack_length` above 0 joins rows into sequences up to that long."""

    batch_size: int
    pack_length: int = 0
    group_by_length: bool = False
    shuffle: bool = False
    seed: int = 0

    def plan(self, lengths: Sequence[int], epoch: int = 0) -> Plan:
        """Batches that hold every row once. They depend only on the settings and `epoch`."""
        rng = np.random.default_rng([self.seed, epoch])
        order = list(range(len(lengths)))
        if self.shuffle:
            order = rng.permutation(len(lengths)).tolist()
        if self.pack_length:
            return _chunks(_pack(order, lengths, self.pack_length), self.batch_size)
        if self.group_by_length:
            pools = _chunks(order, self.batch_size * _POOL_BATCHES)
            order = [row for pool in pools for row in sorted(pool, key=lengths.__getitem__)]
        batches = _chunks([[row] for row in order], self.batch_size)
        if self.group_by_length and self.shuffle:
            batches = [batches[index] for index in rng.permutation(len(batches))]
        return batches


def select(plan: Plan, rows: Sequence[T]) -> list[list[T]]:
    """The rows of each batch."""
    return [[rows[index] for sequence in batch for index in sequence] for batch in plan]


def padding_share(plan: Plan, lengths: Sequence[int]) -> float:
    """The share of positions left empty when each batch is padded to its longest sequence."""
    padded = 0
    for batch in plan:
        padded += len(batch) * max(sum(lengths[row] for row in sequence) for sequence in batch)
    return 1 - sum(lengths) / padded


def _chunks(items: list[T], size: int) -> list[list[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _pack(order: list[int], lengths: Sequence[int], limit: int) -> list[list[int]]:
    sequences: list[list[int]] = []
    room = 0
    for row in order:
        if lengths[row] > room:
            sequences.append([])
            room = limit
        sequences[-1].append(row)
        room -= lengths[row]
    return sequences
