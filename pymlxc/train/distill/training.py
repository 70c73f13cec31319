"""Distillation that trains the student's LoRA adapter, on the shared trainer."""

import threading
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from pymlxc.models.decoder import Decoder
from pymlxc.train.data.dataset import Data
from pymlxc.train.data.feed import make_feed
from pymlxc.train.distill.config import DistillConfig
from pymlxc.train.distill.objective import CACHE_HITS, DistillObjective
from pymlxc.train.distill.results import (
    METADATA_FILE,
    DistillCheckpointMetadata,
    DistillLoss,
    DistillResult,
    new_distill_checkpoint_metadata,
    save_distill_checkpoint_metadata,
)
from pymlxc.train.distill.runner import (
    DistillBatch,
    DistillCheckpointContext,
    DistillRunner,
    new_result,
    record_evaluation,
)
from pymlxc.train.distill.teacher import Teacher
from pymlxc.train.loop.events import Handlers, TrainingEvent
from pymlxc.train.loop.metadata import resumed_metadata
from pymlxc.train.loop.report import StepRecord
from pymlxc.train.loop.trainer import LoRATrainer

_STEP_CALLBACKS = (
    "build_batches",
    "teacher_logits",
    "student_logits",
    "apply_loss",
    "teacher_cache",
)
_SHAPING_SETTINGS = ("temperature", "loss", "hard_label_weight", "teacher_top_k")


class ModelRun:
    """One call with a model runner: the trainer, and the result that follows its progress."""

    def __init__(
        self,
        runner: DistillRunner,
        models: tuple[Decoder, Decoder],
        config: DistillConfig,
        dataset: Data,
        valid: Data | None,
        events: Handlers | None,
        cancel: threading.Event | None,
        progress: bool,
    ) -> None:
        if given := [name for name in _STEP_CALLBACKS if getattr(runner, name) is not None]:
            raise ValueError(f"a model runner takes its own steps and cannot use {given[0]}")
        student = models[1]
        teacher = Teacher(models[0], student, config)
        feed = make_feed(
            student,
            dataset,
            valid,
            config.batch,
            config,
            max_samples=config.max_samples,
            teacher=teacher.decoder,
            cancel=cancel,
            progress=progress,
        )
        shaping = {name: getattr(config, name) for name in _SHAPING_SETTINGS}
        feed.data.identity = {**feed.data.identity, **shaping, "the teacher": teacher.fingerprint()}
        self._runner, self._config = runner, config
        self._valid_tokens = feed.valid_report.target_tokens if feed.valid_report else 0
        self._saved: dict[Path, DistillCheckpointMetadata] = {}
        self._result = new_result(runner, config)
        self._trainer = LoRATrainer(
            student,
            DistillObjective(teacher, student, config),
            feed.data,
            config,
            events=events,
            cancel=cancel,
            progress=progress,
            on_checkpoint=self._checkpoint,
        )
        self._trainer.on("batchEnd", self._evaluate)
        self._result.adapter, self._result.data = self._trainer.adapter, feed.report

    def run(self) -> DistillResult:
        trainer, result = self._trainer, self._result
        if source := trainer.resumed_from:
            result.resume_path = str(source)
            result.resumed_from = resumed_metadata(source, METADATA_FILE, DistillCheckpointMetadata)
        if self._valid_tokens and trainer.step == 0:
            result.valid_before = self._loss(trainer.validate(), self._valid_tokens)
        result.stopped = trainer.run().stopped
        report = trainer.report
        self._catch_up()
        result.losses = [self._step_loss(record) for record in report.history]
        result.checkpoints = [str(path) for path in report.checkpoints]
        result.checkpoint_metadata = [self._saved[path] for path in report.checkpoints]
        kept = report.kept_validation(self._config.keep_best)
        if kept is not None and not result.stopped:
            result.valid_after = self._loss(kept.metrics, self._valid_tokens)
        return result

    def _loss(self, means: Mapping[str, float], tokens: float) -> DistillLoss:
        value, kl, cross, entropy = (means[name] for name in ("loss", *DistillObjective.metrics))
        config = self._config
        return DistillLoss(
            value, kl, cross, entropy, round(tokens), config.temperature, config.loss
        )

    def _step_loss(self, record: StepRecord) -> DistillLoss:
        return self._loss({"loss": record.loss, **record.metrics}, record.weight)

    def _catch_up(self) -> None:
        report = self._result.run = self._trainer.report
        if not report.updates:
            return
        means = self._loss(report.means, report.loss_tokens)
        hits = round(report.totals.sums[CACHE_HITS])
        self._result.metrics = replace(
            self._result.metrics,
            steps=report.steps,
            epochs=report.epochs,
            samples=report.samples,
            batches=report.steps,
            tokens=means.tokens,
            loss=means.value,
            last_loss=report.last_loss,
            kl=means.kl,
            soft_cross_entropy=means.soft_cross_entropy,
            teacher_entropy=means.teacher_entropy,
            checkpoint_count=len(report.checkpoints),
            teacher_cache_hits=hits,
            teacher_cache_misses=report.samples - hits,
        )

    def _checkpoint(self, staging: Path, final: Path) -> None:
        self._catch_up()
        report, config = self._trainer.report, self._config
        weight = report.history[-1].weight if report.history else 0
        last = {"loss": report.last_loss, **dict.fromkeys(DistillObjective.metrics, 0.0)}
        loss = self._loss(last | report.last_metrics, weight)
        metadata = new_distill_checkpoint_metadata(final, config, self._result, loss, report.epochs)
        if self._runner.save_checkpoint is not None:
            batch = DistillBatch(report.steps, report.epochs, temperature=config.temperature)
            self._runner.save_checkpoint(
                DistillCheckpointContext(str(staging), batch, loss, metadata)
            )
        save_distill_checkpoint_metadata(staging, metadata)
        self._saved[final] = metadata

    def _evaluate(self, event: TrainingEvent) -> None:
        report, every = self._trainer.report, self._config.eval_every
        if every and report.steps % every == 0:
            self._catch_up()
            record_evaluation(self._runner, self._result, report.steps, report.epochs)
