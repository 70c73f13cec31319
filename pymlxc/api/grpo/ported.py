"""GRPO for runners ported from go-mlx: their callbacks sample and update, with go-mlx's numbers."""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from pymlxc.api.callbacks import CallbackProcess, resume_source
from pymlxc.api.config import resolved
from pymlxc.api.grpo.config import GRPORolloutRequest
from pymlxc.api.grpo.results import METADATA_FILE, GRPOCheckpointMetadata, GRPOResult
from pymlxc.api.grpo.runner import (
    GRPORunner,
    call_rollout,
    describe_checkpoint,
    record_evaluation,
    record_means,
)
from pymlxc.train.loop.process import StepResult
from pymlxc.train.loop.report import Totals
from pymlxc.train.loop.trainer import Hooks
from pymlxc.train.methods.grpo.objective import tally
from pymlxc.train.methods.grpo.rewards import describe, score_group
from pymlxc.train.methods.grpo.types import GRPOSample, GRPOUpdate


class CallbackRun:
    """One run of a runner without a `policy`. A step is one sample, in the dataset's order."""

    def __init__(self, runner: GRPORunner, result: GRPOResult) -> None:
        self._runner, self._result, self._config = runner, result, result.config
        self._totals = Totals()

    def run(self, samples: Sequence[GRPOSample], hooks: Hooks) -> None:
        """Run until the end or a stop."""
        runner, result, config = self._runner, self._result, self._config
        if runner.policy_info is not None:
            result.policy = runner.policy_info()
        METADATA_FILE.note_resume(result, source := resume_source(config))
        if (saved := result.resumed_from) is not None:
            if saved.group_size not in (0, config.group_size):
                raise ValueError(
                    f"cannot resume from {source}: group_size was {saved.group_size} "
                    f"and is now {config.group_size}"
                )
            metrics = result.metrics
            metrics.steps, metrics.epochs, metrics.last_loss = saved.step, saved.epoch, saved.loss
            metrics.samples, metrics.rollouts = saved.samples, saved.rollouts
        process = CallbackProcess(
            resolved(config),
            hooks,
            result,
            METADATA_FILE,
            batches=samples,
            step=self._step,
            describe=self._describe,
            evaluate=lambda: record_evaluation(runner, result),
            resumed_step=result.metrics.steps,
            meta={"grpo_experimental": "true", "group_size": str(config.group_size)},
        )
        result.stopped = process.run().stopped

    def _step(self, sample: GRPOSample, step: int, epoch: int) -> StepResult:
        request = GRPORolloutRequest(step, epoch, self._config.group_size, sample, self._config)
        update = score_group(sample, call_rollout(self._runner, request), self._config)
        update.step, update.epoch = step, epoch
        self._add_loss(request, update)
        if self._runner.apply_update is not None:
            self._runner.apply_update(update)
        figures = {name: total / count for name, (total, count) in tally([update]).items()}
        figures["kl"] = update.kl_mean
        self._count(update, figures)
        return StepResult(update.loss, figures)

    def _add_loss(self, request: GRPORolloutRequest, update: GRPOUpdate) -> None:
        """go-mlx's `mean(-advantage * log_prob + coefficient * (log_prob - reference))`."""
        coefficient, reference = self._config.kl_coefficient, self._runner.reference_log_prob
        for rollout in update.rollouts:
            if coefficient and reference is not None:
                rollout.reference_log_prob = float(reference(request, rollout))
                rollout.kl = rollout.log_prob - rollout.reference_log_prob
            penalty = coefficient * rollout.kl
            rollout.loss_contribution = penalty - rollout.advantage * rollout.log_prob
        if not all(math.isfinite(rollout.loss_contribution) for rollout in update.rollouts):
            raise ValueError(f"a log-probability for {describe(request.sample)} is not finite")
        update.kl_mean = fmean(rollout.kl for rollout in update.rollouts)
        update.loss = fmean(rollout.loss_contribution for rollout in update.rollouts)

    def _count(self, update: GRPOUpdate, figures: dict[str, float]) -> None:
        self._result.updates.append(update)
        for name, value in {**figures, "loss": update.loss}.items():
            self._totals.add(name, value, 1)
        metrics = self._result.metrics
        metrics.steps, metrics.epochs, metrics.last_loss = update.step, update.epoch, update.loss
        metrics.samples += 1
        metrics.rollouts += len(update.rollouts)
        record_means(metrics, self._totals.means())

    def _describe(self, path: Path) -> GRPOCheckpointMetadata:
        result = self._result
        result.metrics.checkpoint_count += 1
        return describe_checkpoint(self._runner, result, result.updates[-1], path, path)
