"""The names of go-mlx's root package that differ from their metal twins."""

from pymlxc.api.models.backends import with_adapter_path as with_adapter_path
from pymlxc.api.root_model import (
    LoadConfig as LoadConfig,
    LoadOption as LoadOption,
    Model as Model,
    default_load_config as default_load_config,
    load_model as load_model,
    new_lora as new_lora,
    slice as slice,
    with_context_length as with_context_length,
    with_device as with_device,
    with_quantization as with_quantization,
)
from pymlxc.api.root_tokenizer import (
    Tokenizer as Tokenizer,
    load_tokenizer as load_tokenizer,
    new_tokenizer as new_tokenizer,
)
from pymlxc.common.exports import publish as _publish

_publish(globals())
