"""The loop for runners ported from go-mlx, whose own callbacks do the training."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from pymlxc.api.config import RunConfig
from pymlxc.api.metadata import MetadataFile, Record, Result
from pymlxc.common.probe import ProbeTraining, emit_training
from pymlxc.common.records import StrPath
from pymlxc.train.loop.folder import (
    checkpoint_path,
    continues_in,
    list_checkpoints,
    newest_checkpoint,
    refuse_used_folder,
)
from pymlxc.train.loop.process import Batch, Position, Process, StepResult
from pymlxc.train.loop.trainer import Hooks


class CallbackProcess(Process[Batch]):
    """Calls `step(batch, step, epoch)` for each batch, then checkpoints and evaluates on cadence.

    As in go-mlx, the callbacks count steps and epochs from 1. The first `resumed_step` batches
    are passed over. `describe(path)` saves a checkpoint and gives its metadata. A stop does too.
    """

    def __init__(
        self,
        settings: RunConfig,
        hooks: Hooks,
        result: Result,
        file: MetadataFile[Record],
        *,
        batches: Sequence[Batch],
        step: Callable[[Batch, int, int], StepResult],
        describe: Callable[[Path], Record],
        evaluate: Callable[[], object],
        resumed_step: int,
        meta: dict[str, str],
    ) -> None:
        epochs = None if settings.max_steps else settings.epochs
        super().__init__(
            epochs=epochs,
            max_steps=settings.max_steps or None,
            cancel=hooks.cancel,
            progress=hooks.progress,
        )
        for handlers in hooks.events:
            self.on_all(handlers)
        _check_folder(settings, resumed_step)
        self._settings, self._result, self._file, self._meta = settings, result, file, meta
        self._all_batches, self._step, self._evaluate = batches, step, evaluate
        self._describe, self._saved_step = describe, resumed_step
        if epochs and resumed_step > (last := epochs * len(batches)):
            raise ValueError(
                f"cannot resume after step {resumed_step}: this run has only {last} steps"
            )
        if resumed_step:
            epoch, before = divmod(resumed_step - 1, len(batches))
            self._seek(Position(epoch, before + 1, resumed_step))

    def _batches(self, epoch: int, start: int) -> Iterable[Batch]:
        return self._all_batches[start:]

    def _train(self, batch: Batch) -> StepResult:
        return self._step(batch, self.step + 1, self.epoch + 1)

    def _after_step(self, result: StepResult) -> None:
        settings, loss = self._settings, result.loss or 0.0
        if settings.checkpoint_every and self.step % settings.checkpoint_every == 0:
            self._save()
        if settings.eval_every and self.step % settings.eval_every == 0:
            self._evaluate()
        emit_training(
            settings.probe_sink,
            ProbeTraining(self.step, self.epoch + 1, loss, settings.learning_rate),
            self._meta | {name: str(value) for name, value in result.metrics.items()},
        )

    def _on_pause(self) -> None:
        self._save()

    def _save(self) -> None:
        folder = self._settings.checkpoint_dir
        if folder and self._saved_step != self.step:
            path = checkpoint_path(folder, self.step)
            path.mkdir(parents=True, exist_ok=True)
            metadata = self._describe(path)
            # Written last, because a resume passes over any checkpoint that lacks it.
            self._file.save(path, metadata)
            self._result.checkpoints.append(str(path))
            self._result.checkpoint_metadata.append(metadata)
            self._saved_step = self.step


def resume_source(settings: RunConfig) -> StrPath:
    """Where the run is to continue from; empty for a new one."""
    return settings.resume_path or (settings.checkpoint_dir if settings.resume else "")


def _check_folder(settings: RunConfig, resumed_step: int) -> None:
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
