"""Carries figures to one tracker on a thread, so that the tracker cannot stall or end a run."""

import threading
import time
import warnings
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from pymlxc.train.loop.trackers.tracker import Point, TrackedRun, Tracker

_ROUND_SECONDS = 1.0
_SILENT_SECONDS = 120.0


class Courier:
    """Starts `tracker` at once. It gets the `earlier` steps too, unless it has them."""

    def __init__(
        self, name: str, tracker: Tracker, run: TrackedRun, earlier: Sequence[Point]
    ) -> None:
        self.name, self._tracker = name, tracker
        self._points: deque[Point] = deque()
        self._troubles: deque[str] = deque()
        self._closing = threading.Event()
        self._run_failed = self._has_complained = False
        self._heard_at = time.monotonic()
        arguments = (replace(run, warn=self._troubles.append), earlier)
        self._thread = threading.Thread(target=self._work, args=arguments, daemon=True)
        self._thread.start()

    def send(self, point: Point) -> None:
        """Queue one step's figures, and pass on any trouble since the last."""
        if self._thread.is_alive():
            self._points.append(point)
            if time.monotonic() - self._heard_at > _SILENT_SECONDS:
                self._complain(f"has not answered for {_SILENT_SECONDS:g} s; training goes on")
        self._warn()

    def close(self, run_failed: bool) -> None:
        """Have the tracker finish, without waiting for it."""
        self._run_failed = run_failed
        self._closing.set()

    def has_finished(self, by: float) -> bool:
        """Wait for the tracker, until the monotonic clock says `by`."""
        self._thread.join(max(by - time.monotonic(), 0))
        return not self._thread.is_alive()

    def leave(self) -> None:
        """Give up on whatever the tracker has not done."""
        if self._thread.is_alive():
            self._complain("did not finish in time, so it may lack the last steps")
        self._tracker.abandon()
        self._warn()

    def _work(self, run: TrackedRun, earlier: Sequence[Point]) -> None:
        try:
            if not self._tracker.start(run) and earlier:
                self._tracker.write(earlier)
            is_last = False
            while not is_last:
                self._heard_at = time.monotonic()
                is_last = self._closing.wait(_ROUND_SECONDS)
                if points := [self._points.popleft() for _ in range(len(self._points))]:
                    self._tracker.write(points)
            self._tracker.finish(self._run_failed)
        except Exception as error:
            cause = " ".join(str(error).split()) or type(error).__name__
            self._complain(f"failed ({cause}); training goes on without it")

    def _complain(self, trouble: str) -> None:
        if not self._has_complained:
            self._has_complained = True
            self._troubles.append(f"{self.name} {trouble}")

    def _warn(self) -> None:
        """Warnings come from the training thread, where the caller's filters expect them."""
        while self._troubles:
            warnings.warn(self._troubles.popleft(), RuntimeWarning, stacklevel=2)
