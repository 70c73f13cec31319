"""Distillation that trains the student's LoRA adapter."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from pymlxc.api.config import resolved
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
    record_evaluation,
)
from pymlxc.api.training import train_adapter
from pymlxc.train.data.dataset import Data
from pymlxc.train.data.feed import make_feed
from pymlxc.train.loop.events import TrainingEvent
from pymlxc.train.loop.report import RunReport
from pymlxc.train.loop.trainer import Hooks
from pymlxc.train.methods.distill.objective import CACHE_HITS, DistillObjective
from pymlxc.train.methods.distill.teacher import Teacher

_STEP_CALLBACKS = (
    "build_batches",
    "teacher_logits",
    "student_logits",
    "apply_loss",
    "teacher_cache",
)


def train_student(
    runner: DistillRunner, dataset: Data, valid: Data | None, hooks: Hooks, result: DistillResult
) -> None:
    """Run `result.config` with a runner that has `models`, and fill in the result."""
    if given := [name for name in _STEP_CALLBACKS if getattr(runner, name) is not None]:
        raise ValueError(f"a model runner takes its own steps and cannot use {given[0]}")
    assert runner.models is not None
    (model, student), config = runner.models, resolved(result.config)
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
    result.data = feed.report
    valid_tokens = feed.valid_report.target_tokens if feed.valid_report else 0

    def as_loss(means: Mapping[str, float], tokens: float) -> DistillLoss:
        value, kl, cross, entropy = (means.get(n, 0.0) for n in ("loss", *DistillObjective.metrics))
        return DistillLoss(
            value, kl, cross, entropy, round(tokens), config.temperature, config.loss
        )

    def summarise(report: RunReport) -> None:
        if report.updates:
            hits = round(report.totals.sums[CACHE_HITS])
            result.metrics = replace(
                result.metrics,
                **{name: report.means[name] for name in ("loss", *DistillObjective.metrics)},  # type: ignore[arg-type]
                tokens=report.loss_tokens,
                last_loss=report.last_loss,
                checkpoint_count=len(report.checkpoints),
                teacher_cache_hits=hits,
                teacher_cache_misses=report.samples - hits,
            )
        metrics = result.metrics
        metrics.steps = metrics.batches = report.steps
        metrics.epochs, metrics.samples = report.epochs, report.samples

    def describe(folder: Path, path: Path) -> DistillCheckpointMetadata:
        report = result.run
        weight = report.history[-1].weight if report.history else 0
        loss = as_loss({"loss": report.last_loss, **report.last_metrics}, weight)
        batch = DistillBatch(report.steps, report.epochs, temperature=config.temperature)
        return describe_checkpoint(runner, result, batch, loss, folder, path)

    def validate_first(event: TrainingEvent) -> None:
        if valid_tokens and event.process.step == 0:
            result.valid_before = as_loss(event.process.validate(), valid_tokens)

    def evaluate(event: TrainingEvent) -> None:
        if config.eval_every and result.run.steps % config.eval_every == 0:
            record_evaluation(runner, result)

    hooks = replace(
        hooks, events=[{"start": validate_first}, *hooks.events, {"batchEnd": evaluate}]
    )
    objective = DistillObjective(teacher, student, config)
    train_adapter(
        student,
        lambda _: objective,
        feed.data,
        config,
        hooks,
        result,
        summarise,
        METADATA_FILE,
        describe,
    )
    steps = result.run.history
    result.losses = [as_loss({"loss": step.loss, **step.metrics}, step.weight) for step in steps]
    if (kept := result.run.kept_validation(config.keep_best)) and not result.stopped:
        result.valid_after = as_loss(kept.metrics, valid_tokens)
