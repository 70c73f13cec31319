"""The names of go-mlx's root package that differ from their metal twins."""

from pymlxc.api.models.backends import with_adapter_path
from pymlxc.api.root_model import (
    LoadConfig,
    LoadOption,
    Model,
    default_load_config,
    load_model,
    new_lora,
    slice,
    with_context_length,
    with_device,
    with_quantization,
)
from pymlxc.api.root_tokenizer import Tokenizer, load_tokenizer

__all__ = [
    "LoadConfig",
    "LoadOption",
    "Model",
    "Tokenizer",
    "default_load_config",
    "load_model",
    "load_tokenizer",
    "new_lora",
    "slice",
    "with_adapter_path",
    "with_context_length",
    "with_device",
    "with_quantization",
]
