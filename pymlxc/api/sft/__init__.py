"""Supervised fine-tuning."""

from pymlxc.api.sft.config import (
    SFTConfig,
    build_sft_batches,
    build_sft_training_batches,
    sft_effective_batch_size,
)
from pymlxc.api.sft.results import (
    SFT_CHECKPOINT_METADATA_VERSION,
    SFTAdamWMetadata,
    SFTCheckpointMetadata,
    SFTEvalResult,
    SFTLoRAMetadata,
    SFTMetrics,
    SFTResult,
    apply_sft_resume_metadata,
    load_sft_checkpoint_metadata,
    new_sft_artifact_metadata,
    new_sft_checkpoint_metadata,
    save_sft_checkpoint_metadata,
)
from pymlxc.api.sft.train import train_sft
from pymlxc.train.loop.trainer import NonFiniteError

__all__ = [
    "SFT_CHECKPOINT_METADATA_VERSION",
    "NonFiniteError",
    "SFTAdamWMetadata",
    "SFTCheckpointMetadata",
    "SFTConfig",
    "SFTEvalResult",
    "SFTLoRAMetadata",
    "SFTMetrics",
    "SFTResult",
    "apply_sft_resume_metadata",
    "build_sft_batches",
    "build_sft_training_batches",
    "load_sft_checkpoint_metadata",
    "new_sft_artifact_metadata",
    "new_sft_checkpoint_metadata",
    "save_sft_checkpoint_metadata",
    "sft_effective_batch_size",
    "train_sft",
]
