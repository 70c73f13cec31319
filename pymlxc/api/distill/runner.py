"""The runner that go-mlx's distillation takes, and what its callbacks are given."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from pymlxc.api.batches import BatchBuilder, SFTBatch
from pymlxc.api.distill.batch_loss import DistillLogits
from pymlxc.api.distill.cache import DistillTeacherLogitCache
from pymlxc.api.distill.config import DistillConfig
from pymlxc.api.distill.results import (
    DistillCheckpointMetadata,
    DistillEvalResult,
    DistillLoss,
    DistillMetrics,
    DistillResult,
    new_distill_checkpoint_metadata,
)
from pymlxc.api.models.adapter import AdaptableDecoder
from pymlxc.api.models.model_info import ModelInfo
from pymlxc.packs.tokenizer import Tokenizer


@dataclass
class DistillBatch:
    """One step's batch. `step` and `epoch` count from 1."""

    step: int = 0
    epoch: int = 0
    sft: SFTBatch = field(default_factory=SFTBatch)
    temperature: float = 1.0
    cache_key: str = ""


@dataclass
class DistillCheckpointContext:
    """What `save_checkpoint` is given.

    It writes into the folder `path`. With a model runner, that is a staging folder, which becomes
    `metadata.path` once it is whole.
    """

    path: str = ""
    batch: DistillBatch = field(default_factory=DistillBatch)
    loss: DistillLoss = field(default_factory=DistillLoss)
    metadata: DistillCheckpointMetadata = field(default_factory=DistillCheckpointMetadata)


@dataclass
class DistillEvalContext:
    """What `evaluate` is given, every `eval_every` steps."""

    step: int = 0
    epoch: int = 0
    config: DistillConfig = field(default_factory=DistillConfig)
    metrics: DistillMetrics = field(default_factory=DistillMetrics)
    teacher: ModelInfo = field(default_factory=ModelInfo)
    student: ModelInfo = field(default_factory=ModelInfo)


@dataclass
class DistillRunner:
    """Callbacks that supply logits and apply the loss, or the `models` to train directly.

    `models` is (teacher, student), as `new_model_distill_runner` sets it. Such a runner may also
    have `evaluate` and `save_checkpoint`, but none of the callbacks that make up a step.
    """

    teacher_info: Callable[[], ModelInfo] | None = None
    student_info: Callable[[], ModelInfo] | None = None
    tokenizer: Callable[[], Tokenizer] | None = None
    build_batches: BatchBuilder | None = None
    teacher_logits: Callable[[DistillBatch], DistillLogits] | None = None
    student_logits: Callable[[DistillBatch, DistillLogits], DistillLogits] | None = None
    apply_loss: Callable[[DistillBatch, DistillLoss], object] | None = None
    evaluate: Callable[[DistillEvalContext], DistillEvalResult] | None = None
    save_checkpoint: Callable[[DistillCheckpointContext], object] | None = None
    teacher_cache: DistillTeacherLogitCache | None = None
    models: tuple[AdaptableDecoder, AdaptableDecoder] | None = None


def record_evaluation(runner: DistillRunner, result: DistillResult) -> None:
    """Call the runner's `evaluate`, if it has one, and add the outcome to the result."""
    if runner.evaluate is None:
        return
    step, epoch = result.metrics.steps, result.metrics.epochs
    outcome = runner.evaluate(
        DistillEvalContext(
            step, epoch, result.config, replace(result.metrics), result.teacher, result.student
        )
    )
    if not isinstance(outcome, DistillEvalResult):
        raise TypeError(f"evaluate must return a DistillEvalResult, got {outcome!r:.60}")
    outcome = replace(outcome, step=outcome.step or step, epoch=outcome.epoch or epoch)
    result.evaluations.append(outcome)
    result.metrics.evaluation_count += 1


def describe_checkpoint(
    runner: DistillRunner,
    result: DistillResult,
    batch: DistillBatch,
    loss: DistillLoss,
    folder: Path,
    path: Path,
) -> DistillCheckpointMetadata:
    """The metadata of the checkpoint at `path`, once the runner has added its files to `folder`."""
    metadata = new_distill_checkpoint_metadata(path, result.config, result, loss, batch.epoch)
    if runner.save_checkpoint is not None:
        runner.save_checkpoint(DistillCheckpointContext(str(folder), batch, loss, metadata))
    return metadata


def probe_labels(config: DistillConfig, tokens: int, was_cached: bool) -> dict[str, object]:
    """go-mlx's keys in the `meta` of a step's probe event."""
    return {
        "distillation": "true",
        "loss_kind": str(config.loss),
        "temperature": f"{config.temperature:f}",
        "tokens": tokens,
        "teacher_cache": "hit" if was_cached else "miss",
    }
