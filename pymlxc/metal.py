"""The names of go-mlx's `metal` package: arrays, layers, and a model that yields tokens."""

from pymlxc import core as _core
from pymlxc import nn as _nn
from pymlxc.api.models import (
    AttentionResult,
    Batch,
    BatchResult,
    ChatMessage,
    ClassifyResult,
    GenerateConfig,
    InternalModel,
    KVHeadSnapshot,
    KVLayerSnapshot,
    KVSnapshot,
    LoRAAdapter,
    LoRAConfig,
    Metrics,
    MinPSampler,
    ModelInfo,
    QuantizationConfig,
    Sampler,
    Temperature,
    Token,
    TopKSampler,
    TopP,
    TrainConfig,
    default_lora_config,
    load_and_init,
)
from pymlxc.api.models.loading import LoadConfig
from pymlxc.api.models.text_model import Model
from pymlxc.common import ProbeSink
from pymlxc.core import *  # noqa: F403
from pymlxc.nn import *  # noqa: F403
from pymlxc.packs.chat_template import format_gemma_prompt
from pymlxc.packs.tokenizer import Tokenizer, load_tokenizer

__all__ = [
    "AttentionResult",
    "Batch",
    "BatchResult",
    "ChatMessage",
    "ClassifyResult",
    "GenerateConfig",
    "InternalModel",
    "KVHeadSnapshot",
    "KVLayerSnapshot",
    "KVSnapshot",
    "LoRAAdapter",
    "LoRAConfig",
    "LoadConfig",
    "Metrics",
    "MinPSampler",
    "Model",
    "ModelInfo",
    "ProbeSink",
    "QuantizationConfig",
    "Sampler",
    "Temperature",
    "Token",
    "Tokenizer",
    "TopKSampler",
    "TopP",
    "TrainConfig",
    "default_lora_config",
    "format_gemma_prompt",
    "load_and_init",
    "load_tokenizer",
]
__all__ += _core.__all__
__all__ += _nn.__all__
