"""Goes through the batches that a run has left, for their counts and for the heaviest."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic

import numpy as np

from pymlxc.train.loop.objective import Item, Objective, TrainingData
from pymlxc.train.loop.process import Position
from pymlxc.train.loop.ranks import Ranks
from pymlxc.train.loop.splitting import Group, lengths_of

# Batches kept for each way of being heavy. Rows that begin alike may cost less than their tokens.
_KEPT = 16
# Every row is in each epoch, so once one is read whole, reading ends after this many items.
_ENOUGH_ITEMS = 50_000


@dataclass
class Survey(Generic[Item]):
    """The counts of some batches. `heavy` has this rank's share of those that may need most."""

    batches: list[tuple[Sequence[Sequence[Item]], int]] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)  # of each of `batches`
    sizes: list[int] = field(default_factory=list)  # the same with padding, of this rank's share
    samples: int = 0
    targets: int = 0
    heavy: list[Sequence[Item]] = field(default_factory=list)

    def items(self, at: int) -> Sequence[Item]:
        """Those of one batch."""
        epoch, index = self.batches[at]
        return epoch[index]


@dataclass
class Remaining(Generic[Item]):
    """The `steps` of `accumulated` batches each that follow `position`."""

    data: TrainingData[Item]
    position: Position
    steps: int
    accumulated: int

    def __post_init__(self) -> None:
        self.steps_read = 0

    def __iter__(self) -> Iterator[tuple[Sequence[Sequence[Item]], int]]:
        """Each batch as its epoch and its index there. A long run's later epochs are left out."""
        index, first, items = self.position.epoch, self.position.batch * self.accumulated, 0
        self.steps_read = 0
        while self.steps_read < self.steps and items < _ENOUGH_ITEMS:
            if not len(epoch := self.data.epoch(index)):
                return
            starts = range(first, len(epoch), self.accumulated)[: self.steps - self.steps_read]
            if starts:
                end = min(starts[-1] + self.accumulated, len(epoch))
                yield from ((epoch, at) for at in range(first, end))
            self.steps_read += len(starts)
            index, first, items = index + 1, 0, items + (0 if first else len(epoch) * len(epoch[0]))


def survey(
    batches: Iterable[tuple[Sequence[Sequence[Item]], int]],
    objective: Objective[Item],
    ranks: Ranks,
    training: bool,
) -> Survey[Item]:
    """A batch is heavy by its tokens with padding, its targets, its longest row or its items."""
    found: Survey[Item] = Survey()
    loads = []
    for epoch, at in batches:
        items = epoch[at]
        groups = groups_of(objective, items, training)
        found.batches.append((epoch, at))
        found.tokens.append(objective.tokens_in(items))
        found.samples += len(items)
        found.targets += (targets := target_count(groups))
        if ranks.size > 1:
            groups = groups_of(objective, ranks.share_of(items), training)
            targets = target_count(groups)
        size = objective.splitter.size(groups)
        loads.append((size, targets, longest_row(groups), len(items)))
        found.sizes.append(size)
    places = {
        at
        for measure in zip(*loads, strict=True)
        for at in heapq.nlargest(_KEPT, range(len(loads)), key=measure.__getitem__)
    }
    shares = (ranks.share_of(found.items(at)) for at in sorted(places))
    found.heavy = [share for share in shares if len(share)]
    return found


def groups_of(objective: Objective[Item], items: Sequence[Item], training: bool) -> list[Group]:
    """The rows of some items, as far as the objective tells them."""
    return [group for item in items for group in objective.groups(item, training)]


def target_count(groups: Iterable[Group]) -> int:
    return sum(int(np.count_nonzero(row.weights)) for group in groups for row in group)


def longest_row(groups: Iterable[Group]) -> int:
    return max(lengths_of(groups), default=0)
