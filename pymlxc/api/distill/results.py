"""What a distillation run reports, and go-mlx's `distill_checkpoint.json`."""

import os
from dataclasses import dataclass, field, replace

from pymlxc.api.distill.config import DISTILL_LOSS_KL, DistillConfig
from pymlxc.api.eval.report import EvalMetrics, EvalReport
from pymlxc.api.metadata import METADATA_VERSION, MetadataFile
from pymlxc.api.models.adapter import LoRAAdapter
from pymlxc.api.models.model_info import ModelInfo
from pymlxc.common.records import DURATION, OMITEMPTY, SKIP, StrPath
from pymlxc.train.data.rows import DataReport
from pymlxc.train.data.settings import DatasetBatchConfig
from pymlxc.train.loop.report import RunReport
from pymlxc.train.methods.distill.settings import DistillLossKind

DISTILL_CHECKPOINT_METADATA_VERSION = METADATA_VERSION


@dataclass
class DistillLoss:
    """Means over `tokens` positions, in nats. `value` is the loss, and only it can include T^2."""

    value: float = 0.0
    kl: float = 0.0
    soft_cross_entropy: float = 0.0
    teacher_entropy: float = 0.0
    tokens: int = 0
    temperature: float = 1.0
    kind: DistillLossKind = DISTILL_LOSS_KL


@dataclass
class DistillMetrics:
    """A run's counts, and its token-weighted means. They include what came before a resume."""

    steps: int = 0
    epochs: int = 0
    samples: int = 0
    batches: int = 0
    tokens: int = 0
    loss: float = 0.0
    last_loss: float = 0.0
    kl: float = 0.0
    soft_cross_entropy: float = 0.0
    teacher_entropy: float = 0.0
    temperature: float = 1.0
    checkpoint_count: int = 0
    evaluation_count: int = 0
    teacher_cache_hits: int = field(default=0, metadata=OMITEMPTY)
    teacher_cache_misses: int = field(default=0, metadata=OMITEMPTY)


@dataclass
class DistillCheckpointMetadata:
    """The contents of `distill_checkpoint.json`.

    The losses are the last step's, and `metrics` holds the run's means for a resume to continue.
    """

    version: int = DISTILL_CHECKPOINT_METADATA_VERSION
    path: str = ""
    resume_path: str = field(default="", metadata=OMITEMPTY)
    step: int = 0
    epoch: int = 0
    samples: int = 0
    tokens: int = 0
    loss: float = 0.0
    kl: float = 0.0
    soft_cross_entropy: float = 0.0
    teacher_entropy: float = 0.0
    temperature: float = 1.0
    loss_kind: DistillLossKind = DISTILL_LOSS_KL
    batch: DatasetBatchConfig = field(default_factory=DatasetBatchConfig)
    teacher: ModelInfo = field(default_factory=ModelInfo)
    student: ModelInfo = field(default_factory=ModelInfo)
    teacher_cache_hits: int = field(default=0, metadata=OMITEMPTY)
    teacher_cache_misses: int = field(default=0, metadata=OMITEMPTY)
    metrics: DistillMetrics | None = field(default=None, metadata=OMITEMPTY)


METADATA_FILE = MetadataFile("distill_checkpoint.json", DistillCheckpointMetadata)


@dataclass
class DistillEvalResult:
    """What a runner's `evaluate` returns. A step and epoch of 0 are filled in."""

    step: int = 0
    epoch: int = field(default=0, metadata=OMITEMPTY)
    name: str = field(default="", metadata=OMITEMPTY)
    metrics: EvalMetrics = field(default_factory=EvalMetrics, metadata=OMITEMPTY)
    report: EvalReport | None = field(default=None, metadata=OMITEMPTY)


@dataclass
class DistillResult:
    """A finished or `stopped` run. The fields after that one come from the model runner alone.

    `valid_before` is the held-out loss before the run's first step, and `valid_after` that of the
    adapter that was kept.
    """

    teacher: ModelInfo = field(default_factory=ModelInfo)
    student: ModelInfo = field(default_factory=ModelInfo)
    config: DistillConfig = field(default_factory=DistillConfig)
    metrics: DistillMetrics = field(default_factory=DistillMetrics)
    losses: list[DistillLoss] = field(default_factory=list, metadata=OMITEMPTY)
    checkpoints: list[str] = field(default_factory=list, metadata=OMITEMPTY)
    checkpoint_metadata: list[DistillCheckpointMetadata] = field(
        default_factory=list, metadata=OMITEMPTY
    )
    evaluations: list[DistillEvalResult] = field(default_factory=list, metadata=OMITEMPTY)
    resume_path: str = field(default="", metadata=OMITEMPTY)
    resumed_from: DistillCheckpointMetadata | None = field(default=None, metadata=OMITEMPTY)
    duration: float = field(default=0.0, metadata=DURATION | OMITEMPTY)
    stopped: bool = field(default=False, metadata=OMITEMPTY)
    adapter: LoRAAdapter | None = field(default=None, metadata=SKIP)
    run: RunReport = field(default_factory=RunReport, metadata=SKIP, repr=False)
    data: DataReport | None = field(default=None, metadata=OMITEMPTY)
    valid_before: DistillLoss | None = field(default=None, metadata=OMITEMPTY)
    valid_after: DistillLoss | None = field(default=None, metadata=OMITEMPTY)


def new_distill_checkpoint_metadata(
    path: StrPath,
    cfg: DistillConfig,
    result: DistillResult | None,
    loss: DistillLoss,
    epoch: int,
) -> DistillCheckpointMetadata:
    """The metadata of a checkpoint at `path`, for a run that has got as far as `result`."""
    cfg, result = replace(cfg), result or DistillResult()
    metrics = result.metrics
    return DistillCheckpointMetadata(
        path=os.fspath(path),
        resume_path=result.resume_path or os.fspath(cfg.resume_path),
        step=metrics.steps,
        epoch=epoch,
        samples=metrics.samples,
        tokens=metrics.tokens,
        loss=loss.value,
        kl=loss.kl,
        soft_cross_entropy=loss.soft_cross_entropy,
        teacher_entropy=loss.teacher_entropy,
        temperature=cfg.temperature,
        loss_kind=cfg.loss,
        batch=cfg.batch,
        teacher=result.teacher,
        student=result.student,
        teacher_cache_hits=metrics.teacher_cache_hits,
        teacher_cache_misses=metrics.teacher_cache_misses,
        metrics=replace(metrics),
    )


def save_distill_checkpoint_metadata(path: StrPath, metadata: DistillCheckpointMetadata) -> None:
    """Write `distill_checkpoint.json` in the folder `path`."""
    METADATA_FILE.save(path, metadata)


def load_distill_checkpoint_metadata(path: StrPath) -> DistillCheckpointMetadata:
    """Read what `save_distill_checkpoint_metadata` wrote."""
    return METADATA_FILE.load(path)
