"""The engine's trainer as go-mlx's trainers see it: an adapter on a model, and a growing result."""

import threading
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from pymlxc.api.config import RunConfig
from pymlxc.api.metadata import MetadataFile, Record, Result
from pymlxc.api.models.adapter import AdaptableDecoder
from pymlxc.api.trainables import trainable_for
from pymlxc.common.probe import ProbeTraining, emit_training
from pymlxc.train.loop.events import Handlers, TrainingEvent
from pymlxc.train.loop.objective import Item, Objective, TrainingData
from pymlxc.train.loop.process import CheckpointHook, Hooks
from pymlxc.train.loop.report import RunReport, StepRecord
from pymlxc.train.loop.trainer import Trainer
from pymlxc.tuning.chat_format import adopt_chat_format
from pymlxc.tuning.trainable import Trainable

__all__ = ["LoRATrainer"]
_Labels = Callable[[StepRecord], dict[str, object]]


def new_trainer(
    model: AdaptableDecoder,
    objective: Callable[[Trainable], Objective[Item]],
    data: TrainingData[Item],
    config: RunConfig,
    hooks: Hooks,
    labels: _Labels | None = None,
) -> Trainer[Item]:
    """The trainer of what `config.lora` says. `data` has to be read within `run_vocabulary`."""
    hooks = replace(hooks, events=[_probe(config, labels), *hooks.events])
    with trainable_for(model, config) as adapter:
        adopt_chat_format(adapter, data.chat_formats)
        trainer = Trainer(adapter, objective(adapter), data, config, hooks)
    if config.resume_path and trainer.step >= trainer.total_steps:
        warnings.warn(
            f"{trainer.resumed_from} is at step {trainer.step}, this run's last, so nothing is "
            "left to train; raise epochs or max_steps, or load it with adapter_path for a new run",
            stacklevel=4,
        )
    return trainer


def adapter_trainer(
    model: AdaptableDecoder,
    objective: Callable[[Trainable], Objective[Item]],
    data: TrainingData[Item],
    config: RunConfig,
    hooks: Hooks,
    result: Result,
    summarise: Callable[[RunReport], None],
    file: MetadataFile[Record],
    describe: Callable[[Path, Path], Record],
    labels: _Labels | None = None,
) -> Trainer[Item]:
    """`new_trainer` for a result of go-mlx's, which is current whenever a hook runs.

    `summarise` fills in the method's own figures. `describe(folder, path)` gives the metadata of
    the checkpoint that is being written in `folder` and will appear at `path`. `labels` adds to
    a step's probe event.
    """
    described: dict[Path, Record] = {}

    def catch_up(event: object = None) -> None:
        result.stopped = result.run.stopped
        result.checkpoints = [str(path) for path in result.run.checkpoints]
        result.checkpoint_metadata = [described[path] for path in result.run.checkpoints]
        summarise(result.run)

    def checkpoint(staging: Path, final: Path) -> None:
        catch_up()
        described[final] = describe(staging, final)
        file.save(staging, described[final])

    own = {"batchEnd": catch_up, "stop": catch_up, "end": catch_up}
    hooks = replace(hooks, events=[own, *hooks.events], on_checkpoint=checkpoint)
    trainer = new_trainer(model, objective, data, config, hooks, labels)
    file.note_resume(result, trainer.resumed_from)
    result.adapter, result.run = model.adapter, trainer.report
    return trainer


class LoRATrainer(Trainer[Item]):
    """Trains a decoder's adapter, or a new one, on an objective of one's own. Call `run()`."""

    def __init__(
        self,
        decoder: AdaptableDecoder,
        objective: Objective[Item],
        data: TrainingData[Item],
        settings: RunConfig,
        *,
        events: Handlers | None = None,
        cancel: threading.Event | None = None,
        progress: bool = False,
        on_checkpoint: CheckpointHook | None = None,
    ) -> None:
        settings.check()
        hooks = Hooks([_probe(settings), events], cancel, progress, on_checkpoint)
        with trainable_for(decoder, settings) as adapter:
            adopt_chat_format(adapter, data.chat_formats)
            super().__init__(adapter, objective, data, settings, hooks)


def _probe(config: RunConfig, labels: _Labels | None = None) -> Handlers:
    def emit(event: TrainingEvent) -> None:
        step = event.process.report.history[-1]
        meta = step.metrics | (labels(step) if labels else {})
        emit_training(
            config.probe_sink or config.lora.probe_sink,
            ProbeTraining(step.step, step.epoch, step.loss, step.learning_rate, step.grad_norm),
            {name: str(value) for name, value in meta.items()},
        )

    return {"batchEnd": emit}
