"""The names of go-inference: models behind interfaces that any backend can offer."""

from pymlxc.api.models import backends as _backends, lora_config as _lora_config
from pymlxc.api.models.backends import (
    Backend as Backend,
    LoadConfig as LoadConfig,
    LoadOption as LoadOption,
    apply_load_opts as apply_load_opts,
    default as default,
    get as get,
    load_model as load_model,
    load_trainable as load_trainable,
    register as register,
    with_adapter_path as with_adapter_path,
    with_backend as with_backend,
    with_context_len as with_context_len,
    with_gpu_layers as with_gpu_layers,
    with_parallel_slots as with_parallel_slots,
)
from pymlxc.api.models.discovery import DiscoveredModel as DiscoveredModel, discover as discover
from pymlxc.api.models.interfaces import (
    Adapter as Adapter,
    AttentionInspector as AttentionInspector,
    TextModel as TextModel,
    TrainableModel as TrainableModel,
)
from pymlxc.api.models.model_info import ModelInfo as ModelInfo
from pymlxc.api.models.options import (
    with_logits as with_logits,
    with_max_tokens as with_max_tokens,
    with_repeat_penalty as with_repeat_penalty,
    with_stop_tokens as with_stop_tokens,
    with_temperature as with_temperature,
    with_top_k as with_top_k,
    with_top_p as with_top_p,
)
from pymlxc.common.exports import publish as _publish
from pymlxc.generation import results as _results
from pymlxc.generation.generate_config import (
    GenerateConfig as GenerateConfig,
    GenerateOption as GenerateOption,
    apply_generate_opts as apply_generate_opts,
    default_generate_config as default_generate_config,
)
from pymlxc.generation.results import (
    AttentionSnapshot as AttentionSnapshot,
    BatchResult as BatchResult,
    ClassifyResult as ClassifyResult,
    Message as Message,
    Token as Token,
)

# go-inference's names for these differ from the root package's.
all = _backends.all_backends
list = _backends.backend_names
LoRAConfig = _lora_config.InferenceLoRAConfig
default_lora_config = _lora_config.default_inference_lora_config
GenerateMetrics = _results.Metrics

_publish(globals())
