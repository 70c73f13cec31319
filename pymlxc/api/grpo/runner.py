"""The runner that go-mlx's GRPO takes, and what its callbacks are given."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pymlxc.api.grpo.config import GRPOConfig, GRPORolloutRequest
from pymlxc.api.grpo.results import (
    GRPOCheckpointMetadata,
    GRPOEvalResult,
    GRPOMetrics,
    GRPOResult,
    new_grpo_checkpoint_metadata,
)
from pymlxc.api.models.model_info import ModelInfo
from pymlxc.train.methods.grpo.rewards import describe
from pymlxc.train.methods.grpo.types import GRPORollout, GRPOUpdate


@dataclass
class GRPOCheckpointContext:
    """What `save_checkpoint` gets. `path` is the folder to write into."""

    path: str = ""
    update: GRPOUpdate = field(default_factory=GRPOUpdate)
    metadata: GRPOCheckpointMetadata = field(default_factory=GRPOCheckpointMetadata)


@dataclass
class GRPOEvalContext:
    """What `evaluate` gets."""

    step: int = 0
    epoch: int = 0
    config: GRPOConfig = field(default_factory=GRPOConfig)
    metrics: GRPOMetrics = field(default_factory=GRPOMetrics)
    policy: ModelInfo = field(default_factory=ModelInfo)


@dataclass
class GRPORunner:
    """The callbacks of a run. Without `policy`, they do the sampling and the training.

    With `policy`, a loaded model, pymlxc trains its LoRA adapter. `rollout` may then replace the
    sampler, and `apply_update` only observes.
    """

    policy_info: Callable[[], ModelInfo] | None = None
    tokenizer: Callable[[], Any] | None = None
    rollout: Callable[[GRPORolloutRequest], Sequence[GRPORollout]] | None = None
    reference_log_prob: Callable[[GRPORolloutRequest, GRPORollout], float] | None = None
    apply_update: Callable[[GRPOUpdate], object] | None = None
    evaluate: Callable[[GRPOEvalContext], GRPOEvalResult] | None = None
    save_checkpoint: Callable[[GRPOCheckpointContext], object] | None = None
    policy: Any = None


def record_evaluation(runner: GRPORunner, result: GRPOResult) -> None:
    """Call the runner's `evaluate`, if it has one, and keep what it returns."""
    if runner.evaluate is None:
        return
    metrics = replace(result.metrics)  # the callback may keep it
    context = GRPOEvalContext(metrics.steps, metrics.epochs, result.config, metrics, result.policy)
    evaluation = runner.evaluate(context)
    if not isinstance(evaluation, GRPOEvalResult):
        raise TypeError(f"evaluate must return a GRPOEvalResult, got {evaluation!r:.60}")
    evaluation.step = evaluation.step or metrics.steps
    evaluation.epoch = evaluation.epoch or metrics.epochs
    result.evaluations.append(evaluation)
    result.metrics.evaluation_count = len(result.evaluations)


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


def describe_checkpoint(
    runner: GRPORunner, result: GRPOResult, step: GRPOUpdate, folder: Path, path: Path
) -> GRPOCheckpointMetadata:
    """The metadata of the checkpoint at `path`, once the runner has added its files to `folder`."""
    metadata = new_grpo_checkpoint_metadata(path, result.config, result, step)
    if runner.save_checkpoint is not None:
        last = (result.updates or [step])[-1]
        runner.save_checkpoint(GRPOCheckpointContext(str(folder), last, metadata))
    return metadata


def record_means(metrics: GRPOMetrics, means: Mapping[str, float]) -> None:
    """Copy the means that the objective names to the fields that go-mlx does."""
    metrics.reward_mean, metrics.kl_mean = means.get("reward", 0.0), means.get("kl", 0.0)
    for name in ("reward_std", "loss", "completion_length", "tied_share"):
        setattr(metrics, name, means.get(name, 0.0))
