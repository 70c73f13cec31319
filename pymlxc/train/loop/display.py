"""What a run shows on stderr: its steps, its validations, and why it is silent."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean

from pymlxc import core as mx
from pymlxc.common.progress import ProgressBar, clock_time, pairs, progress_bar, say
from pymlxc.train.loop.report import StepRecord, Validation

_SLOW_SECONDS = 10.0
_POLL_SECONDS = 0.25
_RECENT_STEPS = 100
_COMPILING = "MLX compiles GPU kernels, which can take minutes the first time on a machine"
_STOPPING = "stopping once the run is saved; Ctrl-C again quits without saving"


class RunDisplay:
    """The progress of one rank. If it is not `enabled`, it shows nothing."""

    def __init__(self, enabled: bool, curves: Sequence[str], on_gpu: bool) -> None:
        self._enabled, self._curves, self._on_gpu = enabled, curves, on_gpu
        self._bar = ProgressBar()
        self._recent: deque[StepRecord] = deque(maxlen=_RECENT_STEPS)
        self._unshown: list[StepRecord] = []
        self._steps_seen = 0
        self._validation_seconds = 0.0
        self._awaited: tuple[str, float] | None = None

    @contextmanager
    def opened(
        self, step: int, total: int, is_interrupted: Callable[[], bool]
    ) -> Iterator[ProgressBar]:
        """Show a run of `total` steps that goes on after `step`."""
        if step:
            self.say(f"resuming after step {step} of {total}")
        with progress_bar(total, "train", "step", self._enabled, step) as self._bar:
            closed = threading.Event()
            # The training thread is in native code for as long as a step takes.
            watcher = threading.Thread(target=self._watch, args=(closed, is_interrupted))
            if self._enabled:
                watcher.start()
            try:
                yield self._bar
            finally:
                closed.set()
                if self._enabled:
                    watcher.join()

    def say(self, text: str) -> None:
        """Print a line that stays."""
        if self._enabled:
            say(text)

    def begin_step(self) -> None:
        """Start the wait for a step, which is explained if it is the first and is slow."""
        if not self._steps_seen:
            self._awaited = ("the first step", time.monotonic())

    def end_step(self, record: StepRecord, steps_left: int, validations_left: int) -> None:
        """Show the means of the steps that were not shown yet, and the pace of the latest."""
        if not self._enabled:
            return
        self._awaited = None
        self._steps_seen += 1
        if self._steps_seen == 2:
            self._recent.clear()  # The first step compiles and warms up, so it sets no pace.
        self._recent.append(record)
        if not record.skipped:
            self._unshown.append(record)
        steps = [each.metrics | {"loss": each.loss} for each in self._unshown or [record]]
        seconds = sum(each.seconds for each in self._recent)
        means = {name: f"{fmean(each[name] for each in steps):.4g}" for name in self._curves}
        # A narrow terminal cuts off the end, so the figure that the run follows comes first.
        figures = {self._curves[0]: means.pop(self._curves[0])} | {
            "lr": f"{record.learning_rate:.3g}",
            "tok/s": f"{sum(each.tokens for each in self._recent) / seconds:.0f}",
            "mem": f"{mx.get_peak_memory() / 1e9:.2f}GB",
        }
        validating = validations_left * self._validation_seconds
        self._bar.seconds_left = steps_left * seconds / len(self._recent) + validating
        self._bar.update(1, **figures, **means)
        if self._bar.was_shown:
            self._unshown.clear()

    @contextmanager
    def validating(self, batches: int) -> Iterator[Callable[[], None]]:
        """Show a validation's own progress. Call what this yields after each batch."""
        began = time.monotonic()
        if not (self._validation_seconds or self._steps_seen):
            self._awaited = ("the first batch of validation", began)
        with progress_bar(batches, "validate", "batch", self._enabled, transient=True) as bar:

            def advance() -> None:
                self._awaited = None
                bar.update()

            yield advance
        self._validation_seconds = time.monotonic() - began

    def show_validation(
        self, validation: Validation, best: Validation | None, more: Sequence[str]
    ) -> None:
        """Print a validation's result, and how it stands to the `best` after training began."""
        names = [*self._curves, *more]
        figures: dict[str, object] = {
            name: f"{validation.metrics[name]:.4g}" for name in names if name in validation.metrics
        }
        line = f"validation at step {validation.step}: {pairs(figures)}"
        if best is not None and best is not validation:
            line += f"  (best: {best.metrics[self._curves[0]]:.4g} at step {best.step})"
        self.say(line)

    def _watch(self, closed: threading.Event, is_interrupted: Callable[[], bool]) -> None:
        explained = None
        while not closed.wait(_POLL_SECONDS):
            if is_interrupted():
                say(_STOPPING)
                return
            if (awaited := self._awaited) and awaited is not explained:
                what, waited = awaited[0], time.monotonic() - awaited[1]
                if waited >= _SLOW_SECONDS:
                    cause = _COMPILING if self._on_gpu else "it runs on the CPU"
                    say(f"{what} is still running after {clock_time(waited)}; {cause}")
                    explained = awaited
