"""The loop for runners ported from go-mlx, whose own callbacks do the training."""

import warnings
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from pymlxc.api.config import RunConfig
from pymlxc.api.metadata import MetadataFile
from pymlxc.api.models.lora_config import LoRAConfig, lora_settings
from pymlxc.common.probe import ProbeTraining, emit_training
from pymlxc.common.progress import say
from pymlxc.common.records import StrPath
from pymlxc.common.settings import declared
from pymlxc.common.writable import check_writable
from pymlxc.train.data.settings import DatasetBatchConfig
from pymlxc.train.loop import folder as run_folder
from pymlxc.train.loop.process import Batch, Hooks, Position, Process, StepResult
from pymlxc.train.loop.reporting import Reporting

# Any other setting draws a warning, so that a new one cannot be ignored unnoticed.
_APPLIED = {
    *("epochs", "max_steps", "max_samples", "eval_every", "resume", "resume_path"),
    *("checkpoint_dir", "checkpoint_every", "keep_checkpoints", "learning_rate"),
    *("report_to", "project_name", "run_name", "loss", "temperature"),
    *("reward_funcs", "reward_weights", "group_size", "kl_coefficient", "advantage_epsilon"),
    *("shuffle", "baseline", "memory_check"),  # changed means off, which they are here
}


class CallbackProcess(Process[Batch]):
    """Trains each batch with `_train`, then checkpoints and evaluates on cadence. A stop saves too.

    `result` is the method's, and its `config` and `metrics.steps` say what is left to do.
    """

    def __init__(
        self, batches: Sequence[Batch], hooks: Hooks, result: Any, file: MetadataFile[Any]
    ) -> None:
        settings: RunConfig = result.config
        if settings.dry_run or settings.memory_limit or settings.micro_batch_tokens:
            raise ValueError(
                "dry_run, memory_limit and micro_batch_tokens need a runner that was made from a "
                "model; this one's own callbacks do the training"
            )
        settings.warn_of_lacks()
        _warn_of_unapplied(settings)
        super().__init__(settings.epochs, settings.max_steps, hooks)
        self._settings, self._result, self._file = settings, result, file
        self._all_batches = batches
        self._reporting = Reporting(settings, True, say if hooks.progress else lambda _: None, dict)
        source = settings.resume_path or (settings.checkpoint_dir if settings.resume else "")
        file.note_resume(result, source)
        if result.resumed_from is not None:
            self._restore(result.resumed_from, source)
        self._saved_step = done = result.metrics.steps
        _check_folder(settings, done)
        if self.epochs and done > (last := self.epochs * len(batches)):
            raise ValueError(f"cannot resume after step {done}: this run has only {last} steps")
        if done:
            epoch, before = divmod(done - 1, len(batches))
            self._seek(Position(epoch, before + 1, done))

    @abstractmethod
    def _restore(self, saved: Any, source: StrPath) -> None:
        """Take the result's metrics from a checkpoint's metadata, if it is of this run."""

    @abstractmethod
    def _describe(self, path: Path) -> object:
        """Have the runner save a checkpoint at `path`, and return its metadata."""

    @abstractmethod
    def _evaluate(self) -> None:
        """Add the runner's evaluation to the result."""

    @abstractmethod
    def _labels(self) -> dict[str, object]:
        """The method's own part of a probe event's `meta`, for the last step."""

    def _session(self) -> AbstractContextManager[object]:
        return self._reporting.opened(self.step)

    def _batches(self, epoch: int, start: int) -> Iterable[Batch]:
        return self._all_batches[start:]

    def _after_step(self, result: StepResult) -> None:
        settings, loss = self._settings, result.loss or 0.0
        place = {"step": self.step, "epoch": self.epoch + 1}
        self._reporting.log("train", {**place, "loss": loss, **result.metrics})
        if settings.checkpoint_every and self.step % settings.checkpoint_every == 0:
            self._save()
        if settings.eval_every and self.step % settings.eval_every == 0:
            self._evaluate()
            if not self._result.evaluations:
                warnings.warn("eval_every has no effect without a runner's evaluate", stacklevel=1)
        labels = result.metrics | self._labels()
        labels["checkpoint_count"] = len(self._result.checkpoints)
        labels["evaluation_count"] = len(self._result.evaluations)
        emit_training(
            settings.probe_sink or settings.lora.probe_sink,
            ProbeTraining(self.step, self.epoch + 1, loss, settings.peak_learning_rate()),
            {name: str(value) for name, value in labels.items()},
        )

    def _on_pause(self) -> None:
        self._save()

    def _save(self) -> None:
        folder = self._settings.checkpoint_dir
        if folder and self._saved_step != self.step:
            path = run_folder.checkpoint_path(folder, self.step)
            path.mkdir(parents=True, exist_ok=True)
            self._result.metrics.checkpoint_count += 1
            metadata = self._describe(path)
            # Written last, because a resume passes over any checkpoint that lacks it.
            self._file.save(path, metadata)
            self._result.checkpoints.append(str(path))
            self._result.checkpoint_metadata.append(metadata)
            self._saved_step = self.step
            run_folder.prune_checkpoints(folder, self._settings.keep_checkpoints, path)


def _warn_of_unapplied(settings: RunConfig) -> None:
    """Name each setting that was changed, and that this loop does not act on."""
    changed = [
        name
        for holder, name, it in declared(settings)
        if getattr(holder, name) != it.default and not isinstance(holder, DatasetBatchConfig)
    ]
    if lora_settings(settings.lora) != lora_settings(LoRAConfig()):
        changed.append("lora")
    applied = {*_APPLIED}
    if settings.command == "grpo":  # whose `rollout` gets the config, to sample by
        applied |= {"seed", "chat", "max_tokens"}
    if settings.distributed == "off":
        applied.add("distributed")
    if names := [name for name in changed if name not in applied]:
        warnings.warn(
            f"pymlxc does not apply {', '.join(names)}, as this runner's own callbacks do the "
            "training; leave them out, or use a runner that was made from a model",
            stacklevel=5,
        )


def _check_folder(settings: RunConfig, resumed_step: int) -> None:
    """Refuse a mistyped path, which would start a new run, and a folder with another run in it."""
    folder = settings.checkpoint_dir
    if settings.resume_path:
        source = run_folder.newest_checkpoint(settings.resume_path)
        source = source.parent if source.is_file() else source
        is_own = bool(resumed_step) and run_folder.continues_in(folder, source)
    else:
        # With `resume`, a run whose only checkpoint is unfinished starts again.
        is_own = settings.resume
        if settings.resume:
            run_folder.newest_checkpoint(folder)
            # A whole checkpoint that could not be resumed is another method's.
            is_own = bool(resumed_step) or not any(Path(folder).glob("step-*/*_checkpoint.json"))
    if folder and run_folder.list_checkpoints(folder) and not is_own:
        run_folder.refuse_used_folder(folder)
    try:
        if folder:
            check_writable(folder)
    except OSError as error:
        if settings.checkpoint_every:
            raise
        warnings.warn(f"{error}, so a stop cannot be saved", stacklevel=5)
