"""Knowledge distillation."""

from pymlxc.api.distill.batch_loss import DistillLogits, distillation_batch_loss
from pymlxc.api.distill.cache import (
    DistillTeacherLogitCache,
    MemoryDistillLogitCache,
    distill_batch_cache_key,
    new_memory_distill_logit_cache,
)
from pymlxc.api.distill.config import (
    DISTILL_LOSS_KL,
    DISTILL_LOSS_SOFT_CROSS_ENTROPY,
    DistillConfig,
)
from pymlxc.api.distill.results import (
    DISTILL_CHECKPOINT_METADATA_VERSION,
    DistillCheckpointMetadata,
    DistillEvalResult,
    DistillLoss,
    DistillMetrics,
    DistillResult,
    load_distill_checkpoint_metadata,
    new_distill_checkpoint_metadata,
    save_distill_checkpoint_metadata,
)
from pymlxc.api.distill.run import (
    new_model_distill_runner,
    run_distillation,
    run_knowledge_distillation,
)
from pymlxc.api.distill.runner import (
    DistillBatch,
    DistillCheckpointContext,
    DistillEvalContext,
    DistillRunner,
)
from pymlxc.train.methods.distill.settings import DistillLossKind

__all__ = [
    "DISTILL_CHECKPOINT_METADATA_VERSION",
    "DISTILL_LOSS_KL",
    "DISTILL_LOSS_SOFT_CROSS_ENTROPY",
    "DistillBatch",
    "DistillCheckpointContext",
    "DistillCheckpointMetadata",
    "DistillConfig",
    "DistillEvalContext",
    "DistillEvalResult",
    "DistillLogits",
    "DistillLoss",
    "DistillLossKind",
    "DistillMetrics",
    "DistillResult",
    "DistillRunner",
    "DistillTeacherLogitCache",
    "MemoryDistillLogitCache",
    "distill_batch_cache_key",
    "distillation_batch_loss",
    "load_distill_checkpoint_metadata",
    "new_distill_checkpoint_metadata",
    "new_memory_distill_logit_cache",
    "new_model_distill_runner",
    "run_distillation",
    "run_knowledge_distillation",
    "save_distill_checkpoint_metadata",
]
