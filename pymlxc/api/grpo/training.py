"""GRPO that trains a model's LoRA adapter."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from pymlxc.api.grpo.config import GRPORolloutRequest
from pymlxc.api.grpo.results import (
    METADATA_FILE,
    GRPOCheckpointMetadata,
    GRPOEvalResult,
    GRPOResult,
)
from pymlxc.api.grpo.runner import (
    GRPORunner,
    call_rollout,
    describe_checkpoint,
    record_evaluation,
    record_means,
)
from pymlxc.api.models import training_model
from pymlxc.api.trainables import run_vocabulary
from pymlxc.api.training import adapter_trainer
from pymlxc.train.loop.events import Handlers, TrainingEvent
from pymlxc.train.loop.process import Hooks
from pymlxc.train.loop.report import RunReport
from pymlxc.train.methods.grpo.objective import GRPOObjective
from pymlxc.train.methods.grpo.plan import plan_prompts
from pymlxc.train.methods.grpo.types import GRPORollout, GRPOSample, GRPOUpdate


def train_policy(
    runner: GRPORunner,
    samples: Sequence[GRPOSample],
    valid: Sequence[GRPOSample],
    hooks: Hooks,
    result: GRPOResult,
) -> None:
    """Run `result.config` with a runner that has a `policy`, and fill in the result."""
    decoder, config = training_model(runner.policy), result.config
    groups: list[GRPOUpdate] = []  # of the step that is being trained
    validations_seen: int  # a resumed run's report begins with those of the earlier calls

    def rollouts(sample: GRPOSample) -> list[GRPORollout]:
        step, epoch = trainer.step + 1, trainer.epoch + 1
        return call_rollout(
            runner, GRPORolloutRequest(step, epoch, config.group_size, sample, config)
        )

    def summarise(report: RunReport) -> None:
        nonlocal validations_seen
        if groups and not groups[0].step:
            for group in groups:
                group.step, group.epoch = report.steps, report.epochs
            result.updates += groups
        for each in report.validations[validations_seen:]:
            reward = each.metrics["reward"]
            result.evaluations.append(GRPOEvalResult(each.step, each.epoch, "validation", reward))
        validations_seen = len(report.validations)
        result.metrics = replace(
            result.metrics,
            steps=report.steps,
            epochs=report.epochs,
            samples=report.samples,
            rollouts=report.samples * config.group_size,
            last_loss=report.last_loss,
            checkpoint_count=len(result.checkpoints),
            evaluation_count=len(result.evaluations),
        )
        record_means(result.metrics, report.means)

    def after_step(event: TrainingEvent) -> None:
        if runner.apply_update is not None:
            for group in groups:
                runner.apply_update(group)
        if config.eval_every and result.run.steps % config.eval_every == 0:
            record_evaluation(runner, result)

    def describe(folder: Path, path: Path) -> GRPOCheckpointMetadata:
        report = result.run
        whole_step = GRPOUpdate(
            step=report.steps,
            epoch=report.epochs,
            reward_mean=report.last_metrics.get("reward", 0.0),
            reward_std=report.last_metrics.get("reward_std", 0.0),
            kl_mean=report.last_metrics.get("kl", 0.0),
            loss=report.last_loss,
        )
        return describe_checkpoint(runner, result, whole_step, folder, path)

    own: Handlers = {"batchStart": lambda event: groups.clear(), "batchEnd": after_step}
    sampler = None if runner.rollout is None else rollouts
    with run_vocabulary(decoder, config):
        data = plan_prompts(decoder, samples, valid, config)
    trainer = adapter_trainer(
        decoder,
        partial(GRPOObjective, config=config, rollouts=sampler, on_groups=groups.extend),
        data,
        config,
        replace(hooks, events=[own, *hooks.events]),
        result,
        summarise,
        METADATA_FILE,
        describe,
    )
    validations_seen = len(result.run.validations)
    result.policy = (runner.policy_info or decoder.info)()
    trainer.run()
    if result.metrics.tied_share == 1:
        warnings.warn(
            "the rewards were equal within every group, so they taught nothing; try a larger "
            "group, easier prompts or a reward that gives partial credit",
            RuntimeWarning,
            stacklevel=2,
        )
