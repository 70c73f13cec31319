"""GRPO for runners ported from go-mlx: their callbacks sample and update, with go-mlx's numbers."""

import math
import os
import threading
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from pymlxc.train.grpo.objective import tally
from pymlxc.train.grpo.results import (
    METADATA_FILE,
    GRPOCheckpointContext,
    GRPOCheckpointMetadata,
    GRPOResult,
    GRPORunner,
    new_grpo_checkpoint_metadata,
    record_evaluation,
    save_grpo_checkpoint_metadata,
)
from pymlxc.train.grpo.rewards import describe, score_group
from pymlxc.train.grpo.types import (
    GRPOConfig,
    GRPORollout,
    GRPORolloutRequest,
    GRPOSample,
    GRPOUpdate,
)
from pymlxc.train.loop.callbacks import CallbackProcess
from pymlxc.train.loop.events import Handlers
from pymlxc.train.loop.metadata import resumed_metadata
from pymlxc.train.loop.process import StepResult
from pymlxc.train.loop.report import Totals


class CallbackRun:
    """One run of a runner without a `policy`. A step is one sample, in the dataset's order."""

    def __init__(
        self,
        runner: GRPORunner,
        samples: Sequence[GRPOSample],
        config: GRPOConfig,
        events: Handlers | None,
        cancel: threading.Event | None,
        progress: bool,
    ) -> None:
        self._runner, self._config = runner, config
        self._totals = Totals()
        self._result = result = GRPOResult(config=config)
        result.metrics.kl_coefficient = config.kl_coefficient
        if runner.policy_info is not None:
            result.policy = runner.policy_info()
        source = config.resume_path or (config.checkpoint_dir if config.resume else "")
        result.resume_path = os.fspath(source)
        result.resumed_from = saved = resumed_metadata(
            source, METADATA_FILE, GRPOCheckpointMetadata
        )
        if saved is not None:
            if saved.group_size not in (0, config.group_size):
                raise ValueError(
                    f"cannot resume from {source}: group_size was {saved.group_size} "
                    f"and is now {config.group_size}"
                )
            metrics = result.metrics
            metrics.steps, metrics.epochs, metrics.last_loss = saved.step, saved.epoch, saved.loss
            metrics.samples, metrics.rollouts = saved.samples, saved.rollouts
        self._process = CallbackProcess(
            config,
            batches=lambda epoch: samples,
            step=self._step,
            checkpoint=self._checkpoint,
            evaluate=lambda step, epoch: record_evaluation(runner, result),
            resumed_step=result.metrics.steps,
            meta={"grpo_experimental": "true", "group_size": str(config.group_size)},
            events=events,
            cancel=cancel,
            progress=progress,
        )

    def finish(self) -> GRPOResult:
        """Run until the end or a stop."""
        self._result.stopped = self._process.run().stopped
        return self._result

    def _step(self, sample: GRPOSample, step: int, epoch: int) -> StepResult:
        request = GRPORolloutRequest(step, epoch, self._config.group_size, sample, self._config)
        update = score_group(request, call_rollout(self._runner, request))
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
        means, metrics = self._totals.means(), self._result.metrics
        metrics.steps, metrics.epochs, metrics.last_loss = update.step, update.epoch, update.loss
        metrics.samples += 1
        metrics.rollouts += len(update.rollouts)
        metrics.reward_mean, metrics.reward_std = means["reward"], means["reward_std"]
        metrics.kl_mean, metrics.loss = means["kl"], means["loss"]
        metrics.completion_length = means["completion_length"]
        metrics.tied_share = means["tied_share"]

    def _checkpoint(self, path: Path, step: int, epoch: int) -> None:
        result, update = self._result, self._result.updates[-1]
        metadata = new_grpo_checkpoint_metadata(path, self._config, result, update)
        if self._runner.save_checkpoint is not None:
            path.mkdir(parents=True, exist_ok=True)
            self._runner.save_checkpoint(GRPOCheckpointContext(os.fspath(path), update, metadata))
        # Written last: a checkpoint without it is unfinished, and a resume passes it over.
        save_grpo_checkpoint_metadata(path, metadata)
        result.checkpoints.append(os.fspath(path))
        result.checkpoint_metadata.append(metadata)
        result.metrics.checkpoint_count = len(result.checkpoints)


def call_rollout(runner: GRPORunner, request: GRPORolloutRequest) -> list[GRPORollout]:
    """The runner's own rollouts for a request, which must be a whole group."""
    assert runner.rollout is not None
    rollouts = list(runner.rollout(request))
    if len(rollouts) != request.group_size:
        raise ValueError(
            f"rollout returned {len(rollouts)} rollouts for {describe(request.sample)}, "
            f"but the group size is {request.group_size}"
        )
    if not all(isinstance(rollout, GRPORollout) for rollout in rollouts):
        raise TypeError("rollout must return GRPORollout objects")
    return rollouts
