"""Finds how large a micro-batch fits, by measuring ever larger ones, none of them too large."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from pymlxc.core import DEVICE_CPU
from pymlxc.core.kernels import cpu
from pymlxc.train.loop.sizing.gauge import Gauge, ceiling, cut
from pymlxc.train.loop.sizing.survey import longest_row, target_count
from pymlxc.train.loop.splitting import Group

_FEWEST_TOKENS, _FIRST_STEP = 8, 128
# A step up is taken only if this many times the expected growth would fit.
_CAUTION = 1.2
# A smaller step up is not worth its time.
_LEAST_GAIN = 1.04
# How much of the growth in small batches is sure to go on in large ones.
_TRUST = 0.85
# Two readings of one batch differ by about this share, since work is queued.
_NOISE = 0.03


class Rung(NamedTuple):
    """The worst micro-batches under a bound, with the largest one's tokens."""

    tokens: int
    cases: list[Sequence[Group]]


class Reading(NamedTuple):
    tokens: int
    peak: int


class Ladder:
    """The rungs are the worst parts of `batches`. Below the longest group, they are its start.

    `extra` is memory that is held beside each of them.
    """

    def __init__(
        self, gauge: Gauge, batches: Sequence[Sequence[Group]], training: bool, extra: int = 0
    ) -> None:
        self._gauge, self._batches, self._training, self._extra = gauge, batches, training, extra
        self._splitter = gauge.objective.splitter
        groups = [group for batch in batches for group in batch]
        self._longest = max(groups, key=lambda group: self._splitter.size([group]))
        self.longest_row = longest_row(groups)
        self.least = self._splitter.size([self._longest])  # that any split has to reach
        self.top = max(map(self._splitter.size, batches))
        self._rungs: dict[int, Rung] = {}
        self._readings: list[Reading] = []

    def tokens_under(self, bound: int) -> int:
        """The largest micro-batch when batches are split at `bound`, or with 0 are whole."""
        return self._rung(max(bound or self.top, self.least)).tokens

    def ceiling(self, tokens: int) -> int:
        return ceiling(self._gauge.model, tokens, min(tokens, self.longest_row)) + self._extra

    def measure(self, bound: int) -> int:
        """The peak when batches are split at `bound` tokens, however large that is."""
        tokens, cases = self._rung(bound)
        peak = max(self._gauge.peak(case, self._training, tokens < self.top) for case in cases)
        self._readings.append(Reading(tokens, peak + self._extra))
        return peak + self._extra

    def climb(self, room: int, goal: int, until_sure: bool = False) -> int:
        """The most tokens, up to `goal`, that were found to fit in `room`.

        With `until_sure`, it ends with `goal` as soon as that is far inside the room.
        """
        if not self._readings:
            self.measure(1)
        while not (until_sure and self.is_far_inside(room, goal)):
            most = 2 * self._readings[-1].tokens + _FIRST_STEP if until_sure else goal
            if not (bound := self._next(room, goal, most)):
                return max((each.tokens for each in self._readings if each.peak <= room), default=0)
            self.measure(bound)
        return goal

    def is_far_inside(self, room: int, goal: int) -> bool:
        """Whether `goal` would fit with much more than the growth that was seen."""
        # Padding and queued work can make one stretch nearly flat, so the mean counts too.
        slope = max(1.5 * self._last_slope(), _CAUTION * self._mean_slope())
        return len(self._readings) > 2 and slope > 0 and self._at_most(goal, slope) <= room

    def is_measured(self, tokens: int) -> bool:
        return self._readings[-1].tokens >= tokens

    def expected(self, tokens: int) -> int:
        """The peak at some tokens: as measured, or in line with the growth of smaller batches."""
        for reading in self._readings:
            if reading.tokens >= tokens:
                return reading.peak
        return self._readings[-1].peak + self._growth_to(tokens)

    def at_least(self, tokens: int) -> int:
        """Less than the peak at some tokens."""
        last, peak = self._readings[-1], self.expected(tokens)
        return peak if last.tokens >= tokens else last.peak + round(_TRUST * (peak - last.peak))

    def _growth_to(self, tokens: int) -> int:
        """Logits grow only until they fill a chunk, so this is taken with one target a row."""
        gauge, case = self._gauge, self._rung(self._readings[-1].tokens).cases[0]
        pair = [[cut(group, share, 0) for group in case] for share in (0.5, 1)]
        few, many = map(gauge.computed, pair)
        if few >= many:
            return 0
        low, high = (gauge.peak(each, self._training, False, bare=True) for each in pair)
        whole = max(map(gauge.computed, self._rung(tokens).cases))
        # Attention makes a row's second half cost more than its first, and more than further rows.
        first = self._readings[0]
        mean = (high - first.peak + self._extra) / max(many - first.tokens, 1)
        return max(round(min((high - low) / (many - few), mean) * (whole - many)), 0)

    def _next(self, room: int, goal: int, most: int) -> int:
        """The bound of the next rung that is safe to measure and worth it, or 0."""
        first, last = self._readings[0], self._readings[-1]
        if last.tokens >= goal or last.peak > room:
            return 0
        room -= round(_NOISE * (room - first.peak))
        spare, bound = room - last.peak, min(goal, most)
        while bound > last.tokens and self.ceiling(bound) - self.ceiling(last.tokens) > spare:
            bound = bound * 9 // 10
        if last is not first:
            mean = self._mean_slope()
            slope = _CAUTION * max(mean, min(self._last_slope(), 2 * mean), 1)
            tried = min(last.tokens + int(spare / slope), 2 * last.tokens, goal, most)
            while tried > max(bound, last.tokens) and self._at_most(tried, slope) > room:
                tried = tried * 19 // 20
            bound = max(bound, tried)
        bound = min(max(bound, _FEWEST_TOKENS), goal)
        tokens = self._rung(bound).tokens
        is_needed = tokens == goal or last.tokens < self.least <= tokens
        is_worth = tokens > last.tokens and (is_needed or tokens >= _LEAST_GAIN * last.tokens)
        return bound if is_worth else 0

    def _at_most(self, bound: int, slope: float) -> float:
        """A rung's peak at so many more bytes a token, were all else to grow as a row's square."""
        first, last, rung = self._readings[0], self._readings[-1], self._rung(bound)
        linear = last.peak + slope * max(rung.tokens - last.tokens, 0)
        # Only the CPU's kernels are known never to hold all of a row's scores.
        if self._gauge.model.device == DEVICE_CPU and cpu.in_use():
            return linear
        longer = longest_row(rung.cases[0]) / longest_row(self._rung(last.tokens).cases[0])
        return first.peak + (linear - first.peak) * max(longer, 1)

    def _mean_slope(self) -> float:
        first, last = self._readings[0], self._readings[-1]
        return (last.peak - first.peak) / max(last.tokens - first.tokens, 1)

    def _last_slope(self) -> float:
        """Over a stretch that is long enough for the noise in two readings not to matter."""
        first, high = self._readings[0], self._readings[-1]
        low = max(
            (each for each in self._readings if each.tokens < 0.7 * high.tokens), default=first
        )
        return (high.peak - low.peak) / max(high.tokens - low.tokens, 1)

    def _rung(self, bound: int) -> Rung:
        if bound not in self._rungs:
            rung = self._worst(bound) if bound >= self.least else self._start(bound)
            self._rungs[bound] = self._rungs.setdefault(rung.tokens, rung)
        return self._rungs[bound]

    def _start(self, bound: int) -> Rung:
        """The beginning of the longest group, with as large a share of targets as any part has."""
        size, share = self._splitter.size, bound / self.least
        while size([cut(self._longest, share, 1)]) > bound and share * self.longest_row > 1:
            share *= 0.95  # Padding rounds it up.
        targets = max(map(target_count, self._parts(self.least))) / self.least
        case = [cut(self._longest, share, min(targets, 1))]
        return self._worst(self.least) if size(case) >= self.least else Rung(size(case), [case])

    def _parts(self, bound: int) -> list[Sequence[Group]]:
        splitter = replace(self._splitter, tokens=bound)
        return [part for batch in self._batches for part in splitter.parts(batch, lambda g: [g])]

    def _worst(self, bound: int) -> Rung:
        """The part with most tokens to compute, and that with the longest row if it is far longer.

        The first is given as many targets as any part has.
        """
        size, parts = self._splitter.size, self._parts(bound)
        parts.sort(key=size, reverse=True)
        fullest = max(parts[:32], key=self._gauge.computed)
        cases = [fullest]
        if (targets := max(map(target_count, parts))) > 1.1 * target_count(fullest):
            length = sum(len(row.ids) - 1 for group in fullest for row in group)
            cases = [[cut(group, 1, min(targets / length, 1)) for group in fullest]]
        if longest_row(longest := max(parts, key=longest_row)) > 1.5 * longest_row(fullest):
            cases.append(longest)
        return Rung(size(parts[0]), cases)
