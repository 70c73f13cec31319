"""Counts of what happened to samples, so that each kind is told once."""

import warnings
from dataclasses import dataclass, field

from pymlxc.train.data.record import DataWarning

_PLACES_SHOWN = 3
_KEYS_SHOWN = 40


@dataclass
class Tally:
    """For each name, how many samples it applies to and the places of the first few."""

    counts: dict[str, int] = field(default_factory=dict)
    places: dict[str, list[str]] = field(default_factory=dict)

    def add(self, name: str, *places: str, count: int = 1) -> None:
        self.counts[name] = self.counts.get(name, 0) + count
        self.places[name] = [*self.places.get(name, ()), *places][:_PLACES_SHOWN]

    def merge(self, later: "Tally") -> None:
        for name, count in later.counts.items():
            self.add(name, *later.places[name], count=count)

    def as_events(self, total: int) -> list[str]:
        """A notice for each name, which is a phrase such as "cut at the length limit"."""
        return [
            f"{count:,} of {total:,} samples {name} "
            f"({'; '.join(self.places[name] + ['...'] * (count > _PLACES_SHOWN))})"
            for name, count in self.counts.items()
        ]

    def as_unused(self, total: int) -> list[str]:
        """One notice for all the names, which are keys, or none if there are none."""
        keys = [
            f"{name} in {count:,} of {total:,} rows (first at {self.places[name][0]})"
            for name, count in self.counts.items()
        ]
        if len(keys) > _KEYS_SHOWN:
            keys[_KEYS_SHOWN:] = [f"{len(keys) - _KEYS_SHOWN:,} more keys"]
        advice = "--columns KEY=COLUMN reads a column as one of ours, and COLUMN= ignores it"
        return [f"not used in training: {'; '.join(keys)}. {advice}"] if keys else []


def warn_of(notices: list[str]) -> None:
    for notice in notices:
        warnings.warn(notice, DataWarning, stacklevel=3)
