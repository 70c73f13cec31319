"""What a GRPO run returns, and `grpo_checkpoint.json`."""

import os
from dataclasses import dataclass, field, replace

from pymlxc.api.grpo.config import GRPOConfig
from pymlxc.api.metadata import METADATA_VERSION, MetadataFile
from pymlxc.api.models.adapter import LoRAAdapter
from pymlxc.api.models.model_info import ModelInfo
from pymlxc.common.records import DURATION, OMITEMPTY, SKIP, StrPath
from pymlxc.train.loop.report import RunReport
from pymlxc.train.methods.grpo.types import GRPOUpdate

GRPO_CHECKPOINT_METADATA_VERSION = METADATA_VERSION


@dataclass
class GRPOMetrics:
    """A run's counts and means. `tied_share` is the share of groups with equal rewards."""

    steps: int = 0
    epochs: int = 0
    samples: int = 0
    rollouts: int = 0
    reward_mean: float = 0.0
    reward_std: float = 0.0
    kl_mean: float = field(default=0.0, metadata=OMITEMPTY)
    loss: float = 0.0
    last_loss: float = 0.0
    kl_coefficient: float = field(default=0.0, metadata=OMITEMPTY)
    checkpoint_count: int = 0
    evaluation_count: int = 0
    completion_length: float = 0.0
    tied_share: float = 0.0


@dataclass
class GRPOCheckpointMetadata:
    """The content of `grpo_checkpoint.json`. The means are those of the checkpoint's step."""

    version: int = GRPO_CHECKPOINT_METADATA_VERSION
    experimental: bool = True
    path: str = ""
    resume_path: str = field(default="", metadata=OMITEMPTY)
    step: int = 0
    epoch: int = 0
    samples: int = 0
    rollouts: int = 0
    group_size: int = 0
    reward_mean: float = 0.0
    reward_std: float = 0.0
    kl_mean: float = field(default=0.0, metadata=OMITEMPTY)
    loss: float = 0.0
    kl_coefficient: float = field(default=0.0, metadata=OMITEMPTY)
    learning_rate: float = field(default=0.0, metadata=OMITEMPTY)
    policy: ModelInfo = field(default_factory=ModelInfo)


METADATA_FILE = MetadataFile("grpo_checkpoint.json", GRPOCheckpointMetadata)


@dataclass
class GRPOEvalResult:
    """One evaluation. A `step` or `epoch` left at 0 is filled in."""

    step: int = 0
    epoch: int = field(default=0, metadata=OMITEMPTY)
    name: str = field(default="", metadata=OMITEMPTY)
    reward_mean: float = field(default=0.0, metadata=OMITEMPTY)
    loss: float = field(default=0.0, metadata=OMITEMPTY)


@dataclass
class GRPOResult:
    """A run's outcome. `updates` holds this call's groups, and `duration` is in seconds.

    `adapter` and `run` are set when pymlxc did the training.
    """

    experimental: bool = True
    policy: ModelInfo = field(default_factory=ModelInfo)
    config: GRPOConfig = field(default_factory=GRPOConfig)
    metrics: GRPOMetrics = field(default_factory=GRPOMetrics)
    updates: list[GRPOUpdate] = field(default_factory=list, metadata=OMITEMPTY)
    checkpoints: list[str] = field(default_factory=list, metadata=OMITEMPTY)
    checkpoint_metadata: list[GRPOCheckpointMetadata] = field(
        default_factory=list, metadata=OMITEMPTY
    )
    evaluations: list[GRPOEvalResult] = field(default_factory=list, metadata=OMITEMPTY)
    resume_path: str = field(default="", metadata=OMITEMPTY)
    resumed_from: GRPOCheckpointMetadata | None = field(default=None, metadata=OMITEMPTY)
    duration: float = field(default=0.0, metadata=DURATION | OMITEMPTY)
    stopped: bool = field(default=False, metadata=OMITEMPTY)
    adapter: LoRAAdapter | None = field(default=None, metadata=SKIP)
    run: RunReport = field(default_factory=RunReport, metadata=SKIP)


def new_grpo_checkpoint_metadata(
    path: StrPath, cfg: GRPOConfig, result: GRPOResult | None, update: GRPOUpdate
) -> GRPOCheckpointMetadata:
    """Describe the checkpoint at `path`, taken after `update`."""
    cfg, result = replace(cfg), result or GRPOResult()
    return GRPOCheckpointMetadata(
        path=os.fspath(path),
        resume_path=os.fspath(cfg.resume_path) or result.resume_path,
        step=update.step,
        epoch=update.epoch,
        samples=result.metrics.samples,
        rollouts=result.metrics.rollouts,
        group_size=cfg.group_size,
        reward_mean=update.reward_mean,
        reward_std=update.reward_std,
        kl_mean=update.kl_mean,
        loss=update.loss,
        kl_coefficient=cfg.kl_coefficient,
        learning_rate=cfg.peak_learning_rate(),
        policy=result.policy,
    )


def save_grpo_checkpoint_metadata(path: StrPath, meta: GRPOCheckpointMetadata) -> None:
    """Write `grpo_checkpoint.json` in the folder `path`."""
    METADATA_FILE.save(path, meta)


def load_grpo_checkpoint_metadata(path: StrPath) -> GRPOCheckpointMetadata:
    """Read `grpo_checkpoint.json`, given its folder or the file itself."""
    return METADATA_FILE.load(path)
