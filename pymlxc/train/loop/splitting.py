"""Parts a batch into micro-batches of a bounded size, which together give the whole's result."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np

from pymlxc import core as mx
from pymlxc.core import Array
from pymlxc.models.batch import Layout, TokenRow, arranged


class _Part(Protocol):
    continues: bool
    places: Array | None


T = TypeVar("T")
Part = TypeVar("Part", bound=_Part)
#: Rows that always share a micro-batch, such as a pair's two.
Group = Sequence[TokenRow]


@dataclass(frozen=True)
class Splitter:
    """`tokens` above 0 bounds a micro-batch, padding included. A larger group goes alone."""

    tokens: int = 0
    layout: Layout = Layout.JOINED
    pack_length: int = 0
    drops: bool = False  # whether the model has dropout

    def size(self, groups: Iterable[Group]) -> int:
        """The tokens of these groups as one micro-batch."""
        return self._size(lengths_of(groups))

    def parts(
        self, items: Sequence[T], groups_of: Callable[[T], Sequence[Group]]
    ) -> list[Sequence[T]]:
        """Runs of consecutive items, each as long as the bound allows."""
        if not self.tokens:
            return [items]
        lengths = [lengths_of(groups_of(item)) for item in items]

        def size_to(end: int) -> int:
            return self._size([length for own in lengths[start:end] for length in own])

        parts, start = [], 0
        while start < len(items):
            count = bisect_right(range(start + 1, len(items) + 1), self.tokens, key=size_to) or 1
            parts.append(items[start : start + count])
            start += count
        return parts

    def split(
        self,
        items: Sequence[T],
        groups_of: Callable[[T], Sequence[Group]],
        prepare: Callable[[Sequence[T]], Part],
    ) -> Iterable[Part]:
        """A whole batch is prepared now, and each of several parts when it is asked for."""
        parts = self.parts(items, groups_of)
        if len(parts) == 1:
            return [prepare(items)]
        lengths = [lengths_of(g for item in part for g in groups_of(item)) for part in parts]

        def made() -> Iterator[Part]:
            for index, (part, places) in enumerate(zip(parts, self.places(lengths), strict=True)):
                micro = prepare(part)
                micro.continues, micro.places = index > 0, places
                yield micro

        return made()

    def places(self, parts: Sequence[Sequence[int]]) -> Iterator[Array | None]:
        """What dropout needs of each part, given its rows' lengths. See `drawn_at`."""
        whole = arranged([n for part in parts for n in part], self.pack_length, self.layout)
        sources = iter(whole.starts)
        for lengths in parts:
            own = arranged(lengths, self.pack_length, self.layout)
            places = np.zeros(1 + own.size, np.uint32)
            places[0] = whole.size
            for start, length, source in zip(own.starts, lengths, sources, strict=False):
                places[1 + start :][:length] = source + np.arange(length)
            yield mx.from_numpy(places) if self.drops else None

    def _size(self, lengths: Sequence[int]) -> int:
        return arranged(lengths, self.pack_length, self.layout).size if lengths else 0


def lengths_of(groups: Iterable[Group]) -> list[int]:
    """The tokens that the model reads of each row, which end before its last target."""
    targets = (np.flatnonzero(row.weights) for group in groups for row in group)
    return [int(each[-1]) for each in targets if each.size]
