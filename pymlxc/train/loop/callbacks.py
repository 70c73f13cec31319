"""The loop for runners ported from go-mlx, whose own callbacks do the training."""

import itertools
import threading
from collections.abc import Callable, Iterable
from pathlib import Path

from pymlxc.common.probe import ProbeTraining, emit_training
from pymlxc.train.loop.events import Handlers
from pymlxc.train.loop.folder import (
    checkpoint_path,
    continues_in,
    list_checkpoints,
    newest_checkpoint,
    refuse_used_folder,
)
from pymlxc.train.loop.process import Batch, Position, Process, StepResult
from pymlxc.train.loop.settings import RunSettings


class CallbackProcess(Process[Batch]):
    """Calls `step(batch, step, epoch)` for each batch, then checkpoints and evaluates on cadence.

    As in go-mlx, the callbacks count steps and epochs from 1. `batches(epoch)` counts from 0.
    The first `resumed_step` batches are drawn again and passed over. A stop checkpoints too.
    """

    def __init__(
        self,
        settings: RunSettings,
        *,
        batches: Callable[[int], Iterable[Batch]],
        step: Callable[[Batch, int, int], StepResult],
        checkpoint: Callable[[Path, int, int], object],
        evaluate: Callable[[int, int], object],
        resumed_step: int = 0,
        meta: dict[str, str] | None = None,
        events: Handlers | None = None,
        cancel: threading.Event | None = None,
        progress: bool = False,
    ) -> None:
        settings.check()
        epochs = None if settings.max_steps else settings.epochs or 1
        super().__init__(
            epochs=epochs,
            max_steps=settings.max_steps or None,
            events=events,
            cancel=cancel,
            progress=progress,
        )
        _check_folder(settings, resumed_step)
        self._settings = settings
        self._epoch_batches = batches
        self._step = step
        self._checkpoint = checkpoint
        self._evaluate = evaluate
        self._meta = meta or {}
        self._saved_step = resumed_step
        self._last_epoch = 0
        if resumed_step:
            self._pass_over(resumed_step)

    def _pass_over(self, steps: int) -> None:
        passed = 0
        for epoch in itertools.count() if self.epochs is None else range(self.epochs):
            remaining = iter(self._epoch_batches(epoch))
            drawn = sum(1 for _ in itertools.islice(remaining, steps - passed))
            passed += drawn
            if passed == steps:
                self._seek(Position(epoch, drawn, steps))
                self._remaining = remaining
                return
            if drawn == 0:
                break
        raise ValueError(f"cannot resume after step {steps}: this run has only {passed} steps")

    def _batches(self, epoch: int, start: int) -> Iterable[Batch]:
        return itertools.islice(self._epoch_batches(epoch), start, None)

    def _train(self, batch: Batch) -> StepResult:
        return self._step(batch, self.step + 1, self.epoch + 1)

    def _after_step(self, result: StepResult) -> None:
        settings, loss = self._settings, result.loss or 0.0
        self._last_epoch = self.epoch + 1
        if settings.checkpoint_every and self.step % settings.checkpoint_every == 0:
            self._save()
        if settings.eval_every and self.step % settings.eval_every == 0:
            self._evaluate(self.step, self._last_epoch)
        emit_training(
            settings.probe_sink,
            ProbeTraining(self.step, self._last_epoch, loss, settings.learning_rate),
            self._meta | {name: str(value) for name, value in result.metrics.items()},
        )

    def _on_pause(self) -> None:
        self._save()

    def _save(self) -> None:
        folder = self._settings.checkpoint_dir
        if folder and self._saved_step != self.step:
            self._checkpoint(checkpoint_path(folder, self.step), self.step, self._last_epoch)
            self._saved_step = self.step


def _check_folder(settings: RunSettings, resumed_step: int) -> None:
    """Refuse a mistyped path, which would start a new run, and a folder with another run in it."""
    folder = settings.checkpoint_dir
    if settings.resume_path:
        source = newest_checkpoint(settings.resume_path)
        source = source.parent if source.is_file() else source
        is_own = bool(resumed_step) and continues_in(folder, source)
    else:
        # With `resume`, a run whose only checkpoint is unfinished starts again.
        is_own = settings.resume
        if settings.resume:
            newest_checkpoint(folder)
    if folder and list_checkpoints(folder) and not is_own:
        refuse_used_folder(folder)
