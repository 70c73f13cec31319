"""What a tracker is told, and what it has to do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

Plain = bool | int | float | str
#: A step, and its figures under names such as `train/loss`.
Point = tuple[int, dict[str, float]]


@dataclass(frozen=True)
class TrackedRun:
    """A run that goes on after `step`. `say` prints a line of news, and `warn` one of trouble."""

    folder: Path | None
    step: int
    settings: dict[str, Plain]
    project: str
    name: str
    say: Callable[[str], None]
    warn: Callable[[str], None]


class Tracker(ABC):
    """Its methods may block or raise, as they are called on a thread of their own."""

    @abstractmethod
    def start(self, run: TrackedRun) -> bool:
        """Begin, or go on. Return whether the tracker already has the run's earlier steps."""

    @abstractmethod
    def write(self, points: Sequence[Point]) -> None:
        """Record some steps."""

    @abstractmethod
    def finish(self, failed: bool) -> None:
        """Deliver what is left. A later `start` may go on with the same run."""

    def abandon(self) -> None:  # noqa: B027
        """Let go of what `finish` did not. The training thread calls this, so it must not block."""
