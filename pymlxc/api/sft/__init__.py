"""Supervised fine-tuning."""

from pymlxc.api.sft.config import (
    SFTConfig as SFTConfig,
    build_sft_batches as build_sft_batches,
    build_sft_training_batches as build_sft_training_batches,
    sft_effective_batch_size as sft_effective_batch_size,
)
from pymlxc.api.sft.results import (
    SFT_CHECKPOINT_METADATA_VERSION as SFT_CHECKPOINT_METADATA_VERSION,
    SFTAdamWMetadata as SFTAdamWMetadata,
    SFTCheckpointMetadata as SFTCheckpointMetadata,
    SFTEvalResult as SFTEvalResult,
    SFTLoRAMetadata as SFTLoRAMetadata,
    SFTMetrics as SFTMetrics,
    SFTResult as SFTResult,
    SFTValLoss as SFTValLoss,
    apply_sft_resume_metadata as apply_sft_resume_metadata,
    load_sft_checkpoint_metadata as load_sft_checkpoint_metadata,
    new_sft_artifact_metadata as new_sft_artifact_metadata,
    new_sft_checkpoint_metadata as new_sft_checkpoint_metadata,
    save_sft_checkpoint_metadata as save_sft_checkpoint_metadata,
)
from pymlxc.api.sft.ssd import (
    SSDConfig as SSDConfig,
    SSDResult as SSDResult,
    SSDRunner as SSDRunner,
    SSDSample as SSDSample,
    default_ssd_config as default_ssd_config,
    run_ssd as run_ssd,
)
from pymlxc.api.sft.train import train_sft as train_sft
from pymlxc.api.sizing import check_model_fits as check_model_fits
from pymlxc.common.exports import publish as _publish
from pymlxc.train.loop.report import (
    RunReport as RunReport,
    StepRecord as StepRecord,
    Validation as Validation,
)
from pymlxc.train.loop.sized import MemoryChoice as MemoryChoice, RunEstimate as RunEstimate
from pymlxc.train.loop.updater import NonFiniteError as NonFiniteError

_publish(globals())
