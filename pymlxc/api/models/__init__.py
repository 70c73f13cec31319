"""The decoder, its adapters, generation and KV sessions."""

from pymlxc.api.models.adapter import LoRAAdapter, concrete_adapter
from pymlxc.api.models.base_model import training_model
from pymlxc.api.models.batch import Batch
from pymlxc.api.models.discovery import DiscoveredModel, discover_models
from pymlxc.api.models.inference_adapter import (
    GenOpts,
    InferenceAdapter,
    Result,
    TokenCallback,
    new_inference_adapter,
    new_mlx_backend,
)
from pymlxc.api.models.interfaces import InternalModel
from pymlxc.api.models.lora_config import LoRAConfig, TrainConfig, default_lora_config
from pymlxc.api.models.model_info import ModelInfo
from pymlxc.api.models.options import (
    with_logits,
    with_max_tokens,
    with_min_p,
    with_repeat_penalty,
    with_return_logits,
    with_stop_tokens,
    with_temperature,
    with_top_k,
    with_top_p,
)
from pymlxc.api.models.text_model import load_and_init
from pymlxc.generation.generate_config import (
    GenerateConfig,
    GenerateOption,
    default_generate_config,
)
from pymlxc.generation.results import (
    AttentionResult,
    AttentionSnapshot,
    BatchResult,
    ChatMessage,
    ClassifyResult,
    Message,
    Metrics,
    Token,
)
from pymlxc.generation.sampling import MinPSampler, Sampler, Temperature, TopKSampler, TopP
from pymlxc.generation.session import ModelSession
from pymlxc.generation.snapshot import (
    KV_SNAPSHOT_ENCODING_FLOAT32,
    KV_SNAPSHOT_ENCODING_Q8,
    KV_SNAPSHOT_VERSION,
    KVHeadSnapshot,
    KVLayerSnapshot,
    KVSnapshot,
    KVSnapshotEncoding,
    KVSnapshotSaveOptions,
    load_kv_snapshot,
)
from pymlxc.models.batch import TokenBatch, TokenRow, make_batch
from pymlxc.packs.config import QuantizationConfig

__all__ = [
    "KV_SNAPSHOT_ENCODING_FLOAT32",
    "KV_SNAPSHOT_ENCODING_Q8",
    "KV_SNAPSHOT_VERSION",
    "AttentionResult",
    "AttentionSnapshot",
    "Batch",
    "BatchResult",
    "ChatMessage",
    "ClassifyResult",
    "DiscoveredModel",
    "GenOpts",
    "GenerateConfig",
    "GenerateOption",
    "InferenceAdapter",
    "InternalModel",
    "KVHeadSnapshot",
    "KVLayerSnapshot",
    "KVSnapshot",
    "KVSnapshotEncoding",
    "KVSnapshotSaveOptions",
    "LoRAAdapter",
    "LoRAConfig",
    "Message",
    "Metrics",
    "MinPSampler",
    "ModelInfo",
    "ModelSession",
    "QuantizationConfig",
    "Result",
    "Sampler",
    "Temperature",
    "Token",
    "TokenBatch",
    "TokenCallback",
    "TokenRow",
    "TopKSampler",
    "TopP",
    "TrainConfig",
    "concrete_adapter",
    "default_generate_config",
    "default_lora_config",
    "discover_models",
    "load_and_init",
    "load_kv_snapshot",
    "make_batch",
    "new_inference_adapter",
    "new_mlx_backend",
    "training_model",
    "with_logits",
    "with_max_tokens",
    "with_min_p",
    "with_repeat_penalty",
    "with_return_logits",
    "with_stop_tokens",
    "with_temperature",
    "with_top_k",
    "with_top_p",
]
