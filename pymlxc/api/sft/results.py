"""What supervised fine-tuning returns, and go-mlx's `sft_checkpoint.json`."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from pymlxc.api.metadata import METADATA_VERSION, MetadataFile
from pymlxc.api.models.adapter import LoRAAdapter
from pymlxc.api.sft.config import SFTConfig, sft_effective_batch_size
from pymlxc.common.records import OMITEMPTY, StrPath
from pymlxc.train.data.rows import DataReport
from pymlxc.train.loop.report import RunReport

SFT_CHECKPOINT_METADATA_VERSION = METADATA_VERSION


@dataclass
class SFTEvalResult:
    """The model's continuation of one of `eval_prompts` after `step` steps."""

    step: int = 0
    prompt: str = ""
    text: str = ""


@dataclass
class SFTValLoss:
    """The validation loss after `step` steps."""

    step: int = 0
    loss: float = 0.0


@dataclass
class SFTLoRAMetadata:
    """The adapter's settings, as a checkpoint records them."""

    rank: int = 0
    alpha: float = 0.0
    scale: float = field(default=0.0, metadata=OMITEMPTY)
    target_keys: list[str] = field(default_factory=list, metadata=OMITEMPTY)
    target_layers: list[str] = field(default_factory=list, metadata=OMITEMPTY)
    lambda_: float = field(default=0.0, metadata=OMITEMPTY)
    dtype: str = field(default="", metadata=OMITEMPTY)


@dataclass
class SFTAdamWMetadata:
    """The optimiser's settings, as a checkpoint records them."""

    learning_rate: float = 0.0
    beta1: float = 0.0
    beta2: float = 0.0
    eps: float = 0.0
    weight_decay: float = 0.0


@dataclass
class SFTCheckpointMetadata:
    """The contents of `sft_checkpoint.json`."""

    version: int = SFT_CHECKPOINT_METADATA_VERSION
    path: str = ""
    adapter_path: str = field(default="", metadata=OMITEMPTY)
    resume_path: str = field(default="", metadata=OMITEMPTY)
    model: str = field(default="", metadata=OMITEMPTY)
    step: int = 0
    optimizer_step: int = 0
    epoch: int = 0
    samples: int = 0
    loss: float = 0.0
    learning_rate: float = 0.0
    batch_size: int = 0
    gradient_accumulation_steps: int = 0
    effective_batch_size: int = 0
    max_seq_len: int = field(default=0, metadata=OMITEMPTY)
    sequence_packing: bool = field(default=False, metadata=OMITEMPTY)
    eval_prompts: list[str] = field(default_factory=list, metadata=OMITEMPTY)
    lora: SFTLoRAMetadata = field(default_factory=SFTLoRAMetadata)
    adamw: SFTAdamWMetadata = field(default_factory=SFTAdamWMetadata)
    val_loss: float = field(default=0.0, metadata=OMITEMPTY)


METADATA_FILE = MetadataFile("sft_checkpoint.json", SFTCheckpointMetadata)


@dataclass
class SFTMetrics:
    """A run's counts beside its settings."""

    steps: int = 0
    optimizer_steps: int = 0
    epochs: int = 0
    samples: int = 0
    last_loss: float = 0.0
    learning_rate: float = 0.0
    batch_size: int = 0
    gradient_accumulation_steps: int = 0
    effective_batch_size: int = 0
    checkpoint_count: int = 0
    evaluation_count: int = 0


@dataclass
class SFTResult:
    """A finished or `stopped` run.

    The counts include what was done before a resume; the lists cover this call. `optimizer_steps`
    leaves out skipped steps. `run` has speed, memory, validations and each step's record, and
    `data` says how many samples were cut or left out.
    """

    adapter: LoRAAdapter | None = None
    steps: int = 0
    optimizer_steps: int = 0
    epochs: int = 0
    samples: int = 0
    last_loss: float = 0.0
    losses: list[float] = field(default_factory=list)
    checkpoints: list[str] = field(default_factory=list)
    checkpoint_metadata: list[SFTCheckpointMetadata] = field(default_factory=list)
    evaluations: list[SFTEvalResult] = field(default_factory=list)
    adapter_path: str = ""
    adapter_metadata: SFTCheckpointMetadata | None = None
    resume_path: str = ""
    resumed_from: SFTCheckpointMetadata | None = None
    stopped: bool = False
    run: RunReport = field(default_factory=RunReport, repr=False)
    data: DataReport = field(default_factory=DataReport)
    valid_data: DataReport | None = None
    val_losses: list[SFTValLoss] = field(default_factory=list)
    last_val_loss: float = 0.0

    def metrics(self, cfg: SFTConfig) -> SFTMetrics:
        """A summary of the run that `cfg` described."""
        return SFTMetrics(
            steps=self.steps,
            optimizer_steps=self.optimizer_steps or self.steps,
            epochs=self.epochs,
            samples=self.samples,
            last_loss=self.last_loss,
            learning_rate=cfg.peak_learning_rate(),
            batch_size=max(cfg.batch_size, 1),
            gradient_accumulation_steps=max(cfg.gradient_accumulation_steps, 1),
            effective_batch_size=sft_effective_batch_size(cfg),
            checkpoint_count=len(self.checkpoints),
            evaluation_count=len(self.evaluations),
        )


def new_sft_checkpoint_metadata(
    path: StrPath, model: str, cfg: SFTConfig, result: SFTResult | None, epoch: int
) -> SFTCheckpointMetadata:
    """The metadata of a checkpoint at `path`, for a run that has got as far as `result`."""
    cfg, result = replace(cfg), result or SFTResult()
    metrics, adamw = result.metrics(cfg), cfg.adamw
    lora = result.adapter.config if result.adapter else cfg.lora
    return SFTCheckpointMetadata(
        path=os.fspath(path),
        adapter_path=os.fspath(path),
        resume_path=result.resume_path or os.fspath(cfg.resume_path),
        model=model,
        step=metrics.steps,
        optimizer_step=metrics.optimizer_steps,
        epoch=epoch,
        samples=metrics.samples,
        loss=metrics.last_loss,
        val_loss=result.last_val_loss,
        learning_rate=metrics.learning_rate,
        batch_size=metrics.batch_size,
        gradient_accumulation_steps=metrics.gradient_accumulation_steps,
        effective_batch_size=metrics.effective_batch_size,
        max_seq_len=cfg.max_seq_len,
        sequence_packing=cfg.sequence_packing,
        eval_prompts=list(cfg.eval_prompts),
        lora=SFTLoRAMetadata(
            lora.rank,
            lora.alpha,
            lora.scale,
            list(lora.target_keys),
            list(lora.target_layers),
            lora.lambda_,
            str(lora.dtype),
        ),
        adamw=SFTAdamWMetadata(
            metrics.learning_rate, adamw.beta1, adamw.beta2, adamw.eps, adamw.weight_decay
        ),
    )


def new_sft_artifact_metadata(
    path: StrPath, model: str, cfg: SFTConfig, result: SFTResult | None
) -> SFTCheckpointMetadata:
    """The metadata of a finished run's adapter at `path`."""
    return new_sft_checkpoint_metadata(path, model, cfg, result, result.epochs if result else 0)


def save_sft_checkpoint_metadata(path: StrPath, metadata: SFTCheckpointMetadata) -> None:
    """Write `sft_checkpoint.json` in the folder `path`, or beside the weight file `path`."""
    METADATA_FILE.save(path, metadata)


def load_sft_checkpoint_metadata(path: StrPath) -> SFTCheckpointMetadata:
    """Read what `save_sft_checkpoint_metadata` wrote."""
    return METADATA_FILE.load(path)


def apply_sft_resume_metadata(result: SFTResult, cfg: SFTConfig) -> None:
    """Note in `result` the checkpoint that `cfg.resume_path` names, if it names one."""
    METADATA_FILE.note_resume(result, cfg.resume_path and Path(cfg.resume_path).expanduser())
