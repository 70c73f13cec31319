"""The names of go-inference: models behind interfaces that any backend can offer."""

from pymlxc.api.models.backends import (
    Backend,
    LoadConfig,
    LoadOption,
    apply_load_opts,
    default,
    get,
    load_model,
    load_trainable,
    register,
    with_adapter_path,
    with_backend,
    with_context_len,
    with_gpu_layers,
    with_parallel_slots,
)
from pymlxc.api.models.backends import all_backends as all
from pymlxc.api.models.backends import backend_names as list
from pymlxc.api.models.discovery import DiscoveredModel, discover
from pymlxc.api.models.interfaces import Adapter, AttentionInspector, TextModel, TrainableModel
from pymlxc.api.models.lora_config import InferenceLoRAConfig as LoRAConfig
from pymlxc.api.models.lora_config import default_inference_lora_config as default_lora_config
from pymlxc.api.models.model_info import ModelInfo
from pymlxc.api.models.options import (
    with_logits,
    with_max_tokens,
    with_repeat_penalty,
    with_stop_tokens,
    with_temperature,
    with_top_k,
    with_top_p,
)
from pymlxc.generation.generate_config import (
    GenerateConfig,
    GenerateOption,
    apply_generate_opts,
    default_generate_config,
)
from pymlxc.generation.results import AttentionSnapshot, BatchResult, ClassifyResult, Message, Token
from pymlxc.generation.results import Metrics as GenerateMetrics

__all__ = [
    "Adapter",
    "AttentionInspector",
    "AttentionSnapshot",
    "Backend",
    "BatchResult",
    "ClassifyResult",
    "DiscoveredModel",
    "GenerateConfig",
    "GenerateMetrics",
    "GenerateOption",
    "LoRAConfig",
    "LoadConfig",
    "LoadOption",
    "Message",
    "ModelInfo",
    "TextModel",
    "Token",
    "TrainableModel",
    "all",
    "apply_generate_opts",
    "apply_load_opts",
    "default",
    "default_generate_config",
    "default_lora_config",
    "discover",
    "get",
    "list",
    "load_model",
    "load_trainable",
    "register",
    "with_adapter_path",
    "with_backend",
    "with_context_len",
    "with_gpu_layers",
    "with_logits",
    "with_max_tokens",
    "with_parallel_slots",
    "with_repeat_penalty",
    "with_stop_tokens",
    "with_temperature",
    "with_top_k",
    "with_top_p",
]
