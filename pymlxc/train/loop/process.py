"""The training loop. Every kind of training is a `Process` that supplies batches and a step."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from pymlxc.common.cancel import check_cancel
from pymlxc.common.progress import ProgressBar, progress_bar
from pymlxc.train.loop.events import PROCESS_EVENTS, Emitter, Handler, Handlers, TrainingEvent
from pymlxc.train.loop.signals import deferred_signals

Batch = TypeVar("Batch")
Self = TypeVar("Self", bound="Process[Any]")
CheckpointHook = Callable[[Path, Path], object]


@dataclass
class Hooks:
    """How a caller follows and steers a run.

    `on_checkpoint(staging, final)` may add files to a checkpoint before it appears at `final`.
    """

    events: Sequence[Handlers | None] = ()  # called in this order
    cancel: threading.Event | None = None
    progress: bool = False
    on_checkpoint: CheckpointHook | None = None


@dataclass(frozen=True)
class Position:
    """The next batch to train: its epoch, its index there and its index in the run, all from 0."""

    epoch: int = 0
    batch: int = 0
    step: int = 0

    def advanced(self) -> "Position":
        """The position one batch later."""
        return Position(self.epoch, self.batch + 1, self.step + 1)


@dataclass
class StepResult:
    """What one step reports to the `batchEnd` handlers."""

    loss: float | None = None
    metrics: dict[str, Any] = field(default_factory=dict)


class Process(ABC, Generic[Batch]):
    """Epochs of steps, with events, that can stop after any batch and go on from there.

    `epoch` and `batch` (from 0) name the batch being trained, or the last one that was.
    `position` names the next. `max_steps` above 0 takes the place of `epochs`.
    """

    _event_names: Sequence[str] = PROCESS_EVENTS

    def __init__(self, epochs: int, max_steps: int, hooks: Hooks) -> None:
        self.epochs = None if max_steps else epochs
        self.max_steps = max_steps or None
        self.total_steps = max_steps  # 0 when it is not known
        self.position = Position()
        self.epoch = 0
        self.batch = 0
        self.stopped = False
        self.finished = False
        self._cancel = hooks.cancel
        self._progress = hooks.progress
        self._bar = ProgressBar()
        self._emitter = Emitter(self._event_names)
        for handlers in hooks.events:
            self.on_all(handlers)
        self._stop_wanted = self._resume_wanted = self._signalled = False
        self._running = threading.Lock()
        self._owner: int | None = None  # the thread that is running the loop
        self._epoch_open = False
        self._remaining: Iterator[Batch] | None = None
        # A batch stays here until it is trained, so that a resume after an error retries it.
        self._drawn: list[Batch] = []

    @abstractmethod
    def _batches(self, epoch: int, start: int) -> Iterable[Batch]:
        """The batches of `epoch` from index `start` on."""

    @abstractmethod
    def _train(self, batch: Batch) -> StepResult:
        """Train the batch at `position`. If this raises it must have changed nothing."""

    def _session(self) -> AbstractContextManager[object]:
        """What to hold open while the loop runs."""
        return nullcontext()

    def _after_step(self, result: StepResult) -> None:
        """Record a step, once `position` has moved past it and before the handlers run."""

    def _open_bar(self) -> AbstractContextManager[ProgressBar]:
        return progress_bar(self.total_steps or None, "train", "step", self._progress, self.step)

    def _show_step(self, result: StepResult) -> None:
        """Move the progress bar, before the validation or saving that may follow a step."""
        figures = {} if result.loss is None else {"loss": f"{result.loss:.4g}"}
        self._bar.update(1, **figures)

    def _on_pause(self) -> None:
        """Save what a stop must not lose, before the `stop` handlers run."""

    def _on_finish(self) -> None:
        """Write the results, before the `end` handlers run."""

    def _is_complete(self) -> bool:
        """Whether to end although epochs remain."""
        return self.max_steps is not None and self.step >= self.max_steps

    def _should_stop(self) -> bool:
        return self._stop_wanted or self.interrupted

    @property
    def step(self) -> int:
        """How many batches have been trained, which is the index of the next."""
        return self.position.step

    def on(self: Self, event: str, handler: Handler) -> Self:
        """Call `handler(TrainingEvent)` at each `event`, in either spelling of its name."""
        self._emitter.add(event, handler)
        return self

    def on_all(self: Self, handlers: Handlers | None) -> Self:
        """As `on`, for a dict from event names to a handler or a list of them."""
        self._emitter.add_all(handlers)
        return self

    def stop(self) -> None:
        """End after the current batch. Handlers and other threads may call this."""
        self._stop_wanted = True

    def resume(self: Self) -> Self:
        """Go on from the next batch, until the end or the next stop.

        From a handler, it takes back the stop and returns at once.
        """
        if self._owner == threading.get_ident():
            self._stop_wanted = False
            self._resume_wanted = self.stopped
            return self
        with self._running:
            self._stop_wanted = False
        return self.run()

    def run(self: Self) -> Self:
        """Train until the end or a stop. Signals and `cancel` stop first, then act."""
        if self._owner == threading.get_ident():
            raise RuntimeError("this training process is already running")
        with self._running, deferred_signals(self._on_signal):
            self._owner = threading.get_ident()
            self._resume_wanted = True
            try:
                while self._resume_wanted and not self.finished:
                    self._resume_wanted = False
                    self._run_with_events()
                    self._resume_wanted &= not self.interrupted
            finally:
                self._owner, self._signalled = None, False
        if self.stopped:
            check_cancel(self._cancel)
        return self

    def _on_signal(self) -> None:
        self._signalled = True

    @property
    def interrupted(self) -> bool:
        """Whether a signal or `cancel` has asked for a stop."""
        return self._signalled or (self._cancel is not None and self._cancel.is_set())

    def _seek(self, position: Position) -> None:
        """Start from a saved position."""
        self.position = position
        self.epoch = position.epoch
        self.batch = max(position.batch - 1, 0)
        self._epoch_open = position.batch > 0

    def _run_with_events(self) -> None:
        self.stopped = False
        try:
            with self._session(), self._open_bar() as self._bar:
                self._emit("start")
                if self._run_or_save():
                    self._on_finish()
                    self.finished = True
                    self._emit("end")
                else:
                    self._on_pause()
                    self.stopped = True
                    self._emit("stop", epoch=self.epoch, batch=self.batch, step=self.step)
        except Exception as error:
            event = TrainingEvent("error", self, self.epoch, self.batch, self.step, error=error)
            self._emitter.emit_error(error, event)
            raise

    def _run_or_save(self) -> bool:
        try:
            return self._run_epochs()
        except Exception as error:
            # A Ctrl-C also ends the programs that a handler or a reward prints to, or calls.
            if self.interrupted or isinstance(error, BrokenPipeError):
                self._on_pause()
            raise

    def _run_epochs(self) -> bool:
        """Return True at the end of the run and False at a stop."""
        while self.epochs is None or self.position.epoch < self.epochs:
            if not self._epoch_open:
                if self._is_complete():
                    break
                if self._should_stop():
                    return False
                self.epoch, self.batch = self.position.epoch, 0
                self._epoch_open = True
                self._emit("epochStart", epoch=self.epoch)
            if not self._run_batches():
                return False
            self._epoch_open = False
            # A run cut short keeps its place, so that a longer one can continue from it.
            if not self._is_complete():
                if self.position.batch == 0:
                    raise ValueError(f"the data gave no batches in epoch {self.epoch + 1}")
                self.position = Position(self.epoch + 1, 0, self.step)
                self._remaining = None
            self._emit("epochEnd", epoch=self.epoch)
        return True

    def _run_batches(self) -> bool:
        """Return True at the end of the epoch and False at a stop."""
        while not self._should_stop():
            if self._is_complete() or not self._draw():
                return True
            at = self.position
            self.batch = at.batch
            self._emit("batchStart", epoch=at.epoch, batch=at.batch, step=at.step)
            result = self._train(self._drawn[0])
            self.position = at.advanced()
            self._drawn.clear()
            self._show_step(result)
            self._after_step(result)
            self._emit(
                "batchEnd",
                epoch=at.epoch,
                batch=at.batch,
                step=at.step,
                loss=result.loss,
                metrics=result.metrics,
            )
        return False

    def _draw(self) -> bool:
        """Have the next batch ready in `_drawn`, or return False if the epoch has no more."""
        if self._drawn:
            return True
        remaining = self._remaining or iter(self._batches(self.position.epoch, self.position.batch))
        # An iterator that raised is spent, so the next try has to open a new one.
        self._remaining = None
        for batch in remaining:
            self._drawn.append(batch)
            break
        self._remaining = remaining
        return bool(self._drawn)

    def _emit(self, name: str, **details: Any) -> None:
        self._emitter.emit(name, TrainingEvent(name, self, **details))
