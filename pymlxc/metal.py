"""The names of go-mlx's `metal` package: arrays, layers, and a model that yields tokens."""

from pymlxc import core as _core, nn as _nn
from pymlxc.api.models import (
    AttentionResult as AttentionResult,
    Batch as Batch,
    BatchResult as BatchResult,
    ChatMessage as ChatMessage,
    ClassifyResult as ClassifyResult,
    GenerateConfig as GenerateConfig,
    InternalModel as InternalModel,
    KVHeadSnapshot as KVHeadSnapshot,
    KVLayerSnapshot as KVLayerSnapshot,
    KVSnapshot as KVSnapshot,
    LoRAAdapter as LoRAAdapter,
    LoRAConfig as LoRAConfig,
    Metrics as Metrics,
    MinPSampler as MinPSampler,
    ModelInfo as ModelInfo,
    QuantizationConfig as QuantizationConfig,
    Sampler as Sampler,
    Temperature as Temperature,
    Token as Token,
    TopKSampler as TopKSampler,
    TopP as TopP,
    TrainConfig as TrainConfig,
    default_lora_config as default_lora_config,
    load_and_init as load_and_init,
)
from pymlxc.api.models.loading import LoadConfig as LoadConfig
from pymlxc.api.models.text_model import Model as Model
from pymlxc.common import ProbeSink as ProbeSink
from pymlxc.common.exports import publish as _publish
from pymlxc.core import *  # noqa: F403
from pymlxc.core import extra as _extra
from pymlxc.core.extra import *  # noqa: F403
from pymlxc.nn import *  # noqa: F403
from pymlxc.packs.chat_template import format_gemma_prompt as format_gemma_prompt
from pymlxc.packs.tokenizer import Tokenizer as Tokenizer, load_tokenizer as load_tokenizer

_publish(globals(), _core, _extra, _nn)
