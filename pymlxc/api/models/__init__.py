"""The decoder, its adapters, generation and KV sessions."""

from pymlxc.api.models.adapter import (
    LoRAAdapter as LoRAAdapter,
    concrete_adapter as concrete_adapter,
)
from pymlxc.api.models.base_model import training_model as training_model
from pymlxc.api.models.batch import Batch as Batch
from pymlxc.api.models.conversation import ChatReply as ChatReply, Conversation as Conversation
from pymlxc.api.models.discovery import (
    DiscoveredModel as DiscoveredModel,
    discover_models as discover_models,
)
from pymlxc.api.models.inference_adapter import (
    GenOpts as GenOpts,
    InferenceAdapter as InferenceAdapter,
    Result as Result,
    TokenCallback as TokenCallback,
    new_inference_adapter as new_inference_adapter,
    new_mlx_backend as new_mlx_backend,
)
from pymlxc.api.models.interfaces import InternalModel as InternalModel
from pymlxc.api.models.lora_config import (
    LoRAConfig as LoRAConfig,
    TrainConfig as TrainConfig,
    default_lora_config as default_lora_config,
)
from pymlxc.api.models.model_info import ModelInfo as ModelInfo
from pymlxc.api.models.options import (
    with_logits as with_logits,
    with_max_tokens as with_max_tokens,
    with_min_p as with_min_p,
    with_repeat_penalty as with_repeat_penalty,
    with_return_logits as with_return_logits,
    with_stop_tokens as with_stop_tokens,
    with_temperature as with_temperature,
    with_top_k as with_top_k,
    with_top_p as with_top_p,
)
from pymlxc.api.models.text_model import load_and_init as load_and_init
from pymlxc.common.exports import publish as _publish
from pymlxc.generation.generate_config import (
    GenerateConfig as GenerateConfig,
    GenerateOption as GenerateOption,
    default_generate_config as default_generate_config,
)
from pymlxc.generation.results import (
    AttentionResult as AttentionResult,
    AttentionSnapshot as AttentionSnapshot,
    BatchResult as BatchResult,
    ChatMessage as ChatMessage,
    ClassifyResult as ClassifyResult,
    Message as Message,
    Metrics as Metrics,
    Token as Token,
)
from pymlxc.generation.sampling import (
    MinPSampler as MinPSampler,
    Sampler as Sampler,
    Temperature as Temperature,
    TopKSampler as TopKSampler,
    TopP as TopP,
)
from pymlxc.generation.session import ModelSession as ModelSession
from pymlxc.generation.snapshot import (
    KV_SNAPSHOT_ENCODING_FLOAT32 as KV_SNAPSHOT_ENCODING_FLOAT32,
    KV_SNAPSHOT_ENCODING_Q8 as KV_SNAPSHOT_ENCODING_Q8,
    KV_SNAPSHOT_VERSION as KV_SNAPSHOT_VERSION,
    KVHeadSnapshot as KVHeadSnapshot,
    KVLayerSnapshot as KVLayerSnapshot,
    KVSnapshot as KVSnapshot,
    KVSnapshotEncoding as KVSnapshotEncoding,
    KVSnapshotSaveOptions as KVSnapshotSaveOptions,
    load_kv_snapshot as load_kv_snapshot,
)
from pymlxc.models.batch import (
    TokenBatch as TokenBatch,
    TokenRow as TokenRow,
    make_batch as make_batch,
)
from pymlxc.packs.config import QuantizationConfig as QuantizationConfig

_publish(globals())
