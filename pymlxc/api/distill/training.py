"""Distillation that trains the student's LoRA adapter."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pymlxc.api.distill.results import (
    METADATA_FILE,
    DistillCheckpointMetadata,
    DistillLoss,
    DistillResult,
)
from pymlxc.api.distill.runner import (
    DistillBatch,
    DistillRunner,
    describe_checkpoint,
    probe_labels,
    record_evaluation,
)
from pymlxc.api.trainables import run_vocabulary
from pymlxc.api.training import adapter_trainer
from pymlxc.models.identity import model_identity
from pymlxc.train.data.dataset import Data
from pymlxc.train.data.feed import make_feed
from pymlxc.train.loop.events import TrainingEvent
from pymlxc.train.loop.process import Hooks
from pymlxc.train.loop.report import RunReport
from pymlxc.train.methods.distill.objective import CACHE_HITS, DistillObjective
from pymlxc.train.methods.distill.teacher import Teacher

_MEANS = ("loss", *DistillObjective.metrics)
_STEP_CALLBACKS = (
    "build_batches",
    "teacher_logits",
    "student_logits",
    "apply_loss",
    "teacher_cache",
)


def train_student(
    runner: DistillRunner,
    dataset: Data,
    valid: Data | float | None,
    hooks: Hooks,
    result: DistillResult,
) -> None:
    """Run `result.config` with a runner that has `models`, and fill in the result."""
    if given := [name for name in _STEP_CALLBACKS if getattr(runner, name) is not None]:
        raise ValueError(f"a model runner takes its own steps and cannot use {given[0]}")
    assert runner.models is not None
    (model, student), config = runner.models, result.config
    with run_vocabulary(student, config):
        teacher = Teacher(model, student, config)
        feed = make_feed(
            student,
            dataset,
            valid,
            config.batch,
            config,
            max_samples=config.max_samples,
            teacher=model,
            cancel=hooks.cancel,
            progress=hooks.progress,
        )
    feed.data.identity["the teacher"] = teacher.fingerprint(model.adapter)
    feed.data.identity |= model_identity(model, "the teacher")
    result.data = feed.report
    valid_tokens = feed.valid_report.target_tokens if feed.valid_report else 0

    def as_loss(means: Mapping[str, float], tokens: float) -> DistillLoss:
        value, kl, cross, entropy = (means.get(n, 0.0) for n in _MEANS)
        return DistillLoss(
            value, kl, cross, entropy, round(tokens), config.temperature, config.loss
        )

    def summarise(report: RunReport) -> None:
        if not report.updates:
            return
        means: dict[str, Any] = {name: report.means[name] for name in _MEANS}
        hits = round(report.totals.sums[CACHE_HITS])
        result.metrics = replace(
            result.metrics,
            **means,
            steps=report.steps,
            batches=report.steps,
            epochs=report.epochs,
            samples=report.samples,
            tokens=report.loss_tokens,
            last_loss=report.last_loss,
            checkpoint_count=len(report.checkpoints),
            teacher_cache_hits=hits,
            teacher_cache_misses=report.samples - hits,
        )

    def describe(folder: Path, path: Path) -> DistillCheckpointMetadata:
        report = result.run
        weight = report.history[-1].weight if report.history else 0
        loss = as_loss({"loss": report.last_loss, **report.last_metrics}, weight)
        batch = DistillBatch(report.steps, report.epochs, temperature=config.temperature)
        return describe_checkpoint(runner, result, batch, loss, folder, path)

    def evaluate(event: TrainingEvent) -> None:
        if config.eval_every and result.run.steps % config.eval_every == 0:
            record_evaluation(runner, result)

    trainer = adapter_trainer(
        student,
        lambda _: DistillObjective(teacher, student, config),
        feed.data,
        config,
        hooks,
        result,
        summarise,
        METADATA_FILE,
        describe,
        lambda step: probe_labels(config, round(step.weight), step.metrics.get(CACHE_HITS) == 1),
    )
    steps = trainer.on("batchEnd", evaluate).run().report.history
    result.losses = [as_loss({"loss": step.loss, **step.metrics}, step.weight) for step in steps]
    if baseline := result.run.baseline:
        result.valid_before = as_loss(baseline.metrics, valid_tokens)
    if (kept := result.run.kept_validation(config.keep_best)) and not result.stopped:
        result.valid_after = as_loss(kept.metrics, valid_tokens)
