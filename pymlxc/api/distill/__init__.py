"""Knowledge distillation."""

from pymlxc.api.distill.batch_loss import (
    DistillLogits as DistillLogits,
    distillation_batch_loss as distillation_batch_loss,
)
from pymlxc.api.distill.cache import (
    DistillTeacherLogitCache as DistillTeacherLogitCache,
    MemoryDistillLogitCache as MemoryDistillLogitCache,
    distill_batch_cache_key as distill_batch_cache_key,
    new_memory_distill_logit_cache as new_memory_distill_logit_cache,
)
from pymlxc.api.distill.config import (
    DISTILL_LOSS_KL as DISTILL_LOSS_KL,
    DISTILL_LOSS_SOFT_CROSS_ENTROPY as DISTILL_LOSS_SOFT_CROSS_ENTROPY,
    DistillConfig as DistillConfig,
)
from pymlxc.api.distill.results import (
    DISTILL_CHECKPOINT_METADATA_VERSION as DISTILL_CHECKPOINT_METADATA_VERSION,
    DistillCheckpointMetadata as DistillCheckpointMetadata,
    DistillEvalResult as DistillEvalResult,
    DistillLoss as DistillLoss,
    DistillMetrics as DistillMetrics,
    DistillResult as DistillResult,
    load_distill_checkpoint_metadata as load_distill_checkpoint_metadata,
    new_distill_checkpoint_metadata as new_distill_checkpoint_metadata,
    save_distill_checkpoint_metadata as save_distill_checkpoint_metadata,
)
from pymlxc.api.distill.run import (
    new_model_distill_runner as new_model_distill_runner,
    run_distillation as run_distillation,
    run_knowledge_distillation as run_knowledge_distillation,
)
from pymlxc.api.distill.runner import (
    DistillBatch as DistillBatch,
    DistillCheckpointContext as DistillCheckpointContext,
    DistillEvalContext as DistillEvalContext,
    DistillRunner as DistillRunner,
)
from pymlxc.common.exports import publish as _publish
from pymlxc.train.methods.distill.settings import DistillLossKind as DistillLossKind

_publish(globals())
