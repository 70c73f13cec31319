"""Formulas on arrays: layers, LoRA, losses, AdamW and KV caches."""

from pymlxc.nn.cache import Cache, KVCache, RotatingKVCache, new_kv_cache, new_rotating_kv_cache
from pymlxc.nn.linear import (
    Embedding,
    Linear,
    RMSNormModule,
    SwitchLinear,
    new_linear,
    new_quantized_linear,
    new_quantized_switch_linear,
    new_switch_linear,
    repeat_kv,
)
from pymlxc.nn.lora import LoRALinear, new_lora_linear
from pymlxc.nn.loss import (
    cross_entropy_loss,
    linear_cross_entropy,
    linear_token_cross_entropy,
    masked_cross_entropy_loss,
    mse_loss,
    token_cross_entropy,
)
from pymlxc.nn.optim import AdamW, AdamWConfig, AdamWState, default_adamw_config, new_adamw

__all__ = [
    "AdamW",
    "AdamWConfig",
    "AdamWState",
    "Cache",
    "Embedding",
    "KVCache",
    "Linear",
    "LoRALinear",
    "RMSNormModule",
    "RotatingKVCache",
    "SwitchLinear",
    "cross_entropy_loss",
    "default_adamw_config",
    "linear_cross_entropy",
    "linear_token_cross_entropy",
    "masked_cross_entropy_loss",
    "mse_loss",
    "new_adamw",
    "new_kv_cache",
    "new_linear",
    "new_lora_linear",
    "new_quantized_linear",
    "new_quantized_switch_linear",
    "new_rotating_kv_cache",
    "new_switch_linear",
    "repeat_kv",
    "token_cross_entropy",
]
