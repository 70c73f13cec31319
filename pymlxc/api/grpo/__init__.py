"""Group-relative policy optimisation: learning from rewards for sampled completions."""

from pymlxc.api.grpo.config import (
    GRPOConfig as GRPOConfig,
    GRPORolloutRequest as GRPORolloutRequest,
)
from pymlxc.api.grpo.results import (
    GRPO_CHECKPOINT_METADATA_VERSION as GRPO_CHECKPOINT_METADATA_VERSION,
    GRPOCheckpointMetadata as GRPOCheckpointMetadata,
    GRPOEvalResult as GRPOEvalResult,
    GRPOMetrics as GRPOMetrics,
    GRPOResult as GRPOResult,
    load_grpo_checkpoint_metadata as load_grpo_checkpoint_metadata,
    new_grpo_checkpoint_metadata as new_grpo_checkpoint_metadata,
    save_grpo_checkpoint_metadata as save_grpo_checkpoint_metadata,
)
from pymlxc.api.grpo.run import (
    mean_grpo_reward as mean_grpo_reward,
    new_grpo_runner as new_grpo_runner,
    run_grpo_reasoning_training as run_grpo_reasoning_training,
    train_grpo as train_grpo,
)
from pymlxc.api.grpo.runner import (
    GRPOCheckpointContext as GRPOCheckpointContext,
    GRPOEvalContext as GRPOEvalContext,
    GRPORunner as GRPORunner,
)
from pymlxc.common.exports import publish as _publish
from pymlxc.train.methods.grpo.rewards import (
    GRPORewardError as GRPORewardError,
    grpo_reward_contains_answer as grpo_reward_contains_answer,
    grpo_reward_exact_answer as grpo_reward_exact_answer,
)
from pymlxc.train.methods.grpo.samples import (
    extract_grpo_expected_answer as extract_grpo_expected_answer,
    grpo_sample_from_sft as grpo_sample_from_sft,
)
from pymlxc.train.methods.grpo.types import (
    GRPOReward as GRPOReward,
    GRPORewardContext as GRPORewardContext,
    GRPORewardFunc as GRPORewardFunc,
    GRPORollout as GRPORollout,
    GRPOSample as GRPOSample,
    GRPOUpdate as GRPOUpdate,
)

_publish(globals())
