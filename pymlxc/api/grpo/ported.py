"""GRPO for runners ported from go-mlx: their callbacks sample and update, with go-mlx's numbers."""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from pymlxc.api.callbacks import CallbackProcess
from pymlxc.api.grpo.config import GRPORolloutRequest
from pymlxc.api.grpo.results import METADATA_FILE, GRPOCheckpointMetadata, GRPOResult
from pymlxc.api.grpo.runner import (
    GRPORunner,
    call_rollout,
    describe_checkpoint,
    record_evaluation,
    record_means,
)
from pymlxc.common.changes import check_same_run
from pymlxc.common.records import StrPath
from pymlxc.train.loop.process import Hooks, StepResult
from pymlxc.train.loop.report import Totals
from pymlxc.train.methods.grpo.objective import tally
from pymlxc.train.methods.grpo.rewards import describe, score_group
from pymlxc.train.methods.grpo.types import GRPOSample, GRPOUpdate


class CallbackRun(CallbackProcess[GRPOSample]):
    """One run of a runner without a `policy`. A step is one sample, in the dataset's order."""

    _result: GRPOResult

    def __init__(
        self, runner: GRPORunner, samples: Sequence[GRPOSample], hooks: Hooks, result: GRPOResult
    ) -> None:
        self._runner, self._config, self._totals = runner, result.config, Totals()
        if runner.policy_info is not None:
            result.policy = runner.policy_info()
        super().__init__(samples, hooks, result, METADATA_FILE)

    def _restore(self, saved: GRPOCheckpointMetadata, source: StrPath) -> None:
        size, metrics = self._config.group_size, self._result.metrics
        check_same_run({"group_size": saved.group_size or size}, {"group_size": size}, source)
        metrics.steps, metrics.epochs, metrics.last_loss = saved.step, saved.epoch, saved.loss
        metrics.samples, metrics.rollouts = saved.samples, saved.rollouts

    def _train(self, sample: GRPOSample) -> StepResult:
        step, epoch = self.step + 1, self.epoch + 1
        request = GRPORolloutRequest(step, epoch, self._config.group_size, sample, self._config)
        update = score_group(sample, call_rollout(self._runner, request), self._config)
        update.step, update.epoch = step, epoch
        self._add_loss(request, update)
        if self._runner.apply_update is not None:
            self._runner.apply_update(update)
        figures = {name: total / count for name, (total, count) in tally([update]).items()}
        figures["kl"] = update.kl_mean
        for name, value in {**figures, "loss": update.loss}.items():
            self._totals.add(name, value, 1)
        self._result.updates.append(update)
        metrics = self._result.metrics
        metrics.steps, metrics.epochs, metrics.last_loss = step, epoch, update.loss
        metrics.samples += 1
        metrics.rollouts += len(update.rollouts)
        record_means(metrics, self._totals.means())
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

    def _labels(self) -> dict[str, object]:
        update = self._result.updates[-1]
        return {
            "grpo_experimental": "true",
            "group_size": self._config.group_size,
            "rollouts": len(update.rollouts),
            "reward_mean": f"{update.reward_mean:f}",
            "kl_mean": f"{update.kl_mean:f}",
        }

    def _describe(self, path: Path) -> GRPOCheckpointMetadata:
        return describe_checkpoint(self._runner, self._result, self._result.updates[-1], path, path)

    def _evaluate(self) -> None:
        record_evaluation(self._runner, self._result)
