"""Group-relative policy optimisation: learning from rewards for sampled completions."""

from pymlxc.api.grpo.config import GRPOConfig, GRPORolloutRequest
from pymlxc.api.grpo.results import (
    GRPO_CHECKPOINT_METADATA_VERSION,
    GRPOCheckpointMetadata,
    GRPOEvalResult,
    GRPOMetrics,
    GRPOResult,
    load_grpo_checkpoint_metadata,
    new_grpo_checkpoint_metadata,
    save_grpo_checkpoint_metadata,
)
from pymlxc.api.grpo.run import (
    mean_grpo_reward,
    new_grpo_runner,
    run_grpo_reasoning_training,
    train_grpo,
)
from pymlxc.api.grpo.runner import GRPOCheckpointContext, GRPOEvalContext, GRPORunner
from pymlxc.train.methods.grpo.rewards import (
    GRPORewardError,
    grpo_reward_contains_answer,
    grpo_reward_exact_answer,
)
from pymlxc.train.methods.grpo.samples import extract_grpo_expected_answer, grpo_sample_from_sft
from pymlxc.train.methods.grpo.types import (
    GRPOReward,
    GRPORewardContext,
    GRPORewardFunc,
    GRPORollout,
    GRPOSample,
    GRPOUpdate,
)

__all__ = [
    "GRPO_CHECKPOINT_METADATA_VERSION",
    "GRPOCheckpointContext",
    "GRPOCheckpointMetadata",
    "GRPOConfig",
    "GRPOEvalContext",
    "GRPOEvalResult",
    "GRPOMetrics",
    "GRPOResult",
    "GRPOReward",
    "GRPORewardContext",
    "GRPORewardError",
    "GRPORewardFunc",
    "GRPORollout",
    "GRPORolloutRequest",
    "GRPORunner",
    "GRPOSample",
    "GRPOUpdate",
    "extract_grpo_expected_answer",
    "grpo_reward_contains_answer",
    "grpo_reward_exact_answer",
    "grpo_sample_from_sft",
    "load_grpo_checkpoint_metadata",
    "mean_grpo_reward",
    "new_grpo_checkpoint_metadata",
    "new_grpo_runner",
    "run_grpo_reasoning_training",
    "save_grpo_checkpoint_metadata",
    "train_grpo",
]
