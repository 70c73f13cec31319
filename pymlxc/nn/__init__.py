"""Formulas on arrays: layers, LoRA, losses, AdamW and KV caches."""

from pymlxc.common.exports import publish as _publish
from pymlxc.nn.cache import (
    Cache as Cache,
    KVCache as KVCache,
    RotatingKVCache as RotatingKVCache,
    new_kv_cache as new_kv_cache,
    new_rotating_kv_cache as new_rotating_kv_cache,
)
from pymlxc.nn.clipping import clip_grad_norm as clip_grad_norm
from pymlxc.nn.linear import (
    Embedding as Embedding,
    Linear as Linear,
    RMSNormModule as RMSNormModule,
    SwitchLinear as SwitchLinear,
    new_linear as new_linear,
    new_quantized_linear as new_quantized_linear,
    new_quantized_switch_linear as new_quantized_switch_linear,
    new_switch_linear as new_switch_linear,
    repeat_kv as repeat_kv,
)
from pymlxc.nn.lora import LoRALinear as LoRALinear, new_lora_linear as new_lora_linear
from pymlxc.nn.loss import (
    cross_entropy_loss as cross_entropy_loss,
    linear_cross_entropy as linear_cross_entropy,
    linear_token_cross_entropy as linear_token_cross_entropy,
    masked_cross_entropy_loss as masked_cross_entropy_loss,
    mse_loss as mse_loss,
    token_cross_entropy as token_cross_entropy,
)
from pymlxc.nn.optim import (
    AdamW as AdamW,
    AdamWConfig as AdamWConfig,
    AdamWState as AdamWState,
    default_adamw_config as default_adamw_config,
    new_adamw as new_adamw,
)
from pymlxc.nn.pure_adamw import adamw_init as adamw_init, adamw_update as adamw_update

_publish(globals())
