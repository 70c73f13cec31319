"""What sets the supported model families apart. One decoder runs them all."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Family:
    """The facts that a family's config.json leaves unsaid.

    `defaults` are transformers' values for absent keys, on which multimodal configs rely.
    `features` are the optional keys that the family acts on; the others are refused.
    """

    defaults: Mapping[str, Any]
    features: frozenset[str]
    qkv_bias: bool = False
    qk_norm: bool = False
    value_norm: bool = False
    sandwich_norms: bool = False  # a norm after attention and the MLP as well as before
    norm_offset: float = 0.0  # added to stored norm weights
    scaled_embeddings: bool = False  # multiplied by the square root of their width
    layer_scalars: bool = False


_SLIDING = frozenset({"sliding_window", "layer_types"})
_QWEN_DEFAULTS = {
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_GEMMA_FEATURES = _SLIDING | {"attention_bias", "final_logit_softcapping"}
_GEMMA_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
}

FAMILIES: Mapping[str, Family] = {
    "llama": Family(
        {"vocab_size": 32000, "max_position_embeddings": 2048},
        frozenset({"attention_bias", "mlp_bias"}),
    ),
    "mistral": Family(
        {
            "vocab_size": 32000,
            "max_position_embeddings": 131072,
            "num_key_value_heads": 8,
            "sliding_window": 4096,
        },
        _SLIDING,
    ),
    "qwen2": Family(_QWEN_DEFAULTS, _SLIDING | {"use_sliding_window"}, qkv_bias=True),
    "qwen3": Family(
        {**_QWEN_DEFAULTS, "head_dim": 128},
        _SLIDING | {"use_sliding_window", "attention_bias"},
        qk_norm=True,
    ),
    "gemma2": Family(
        {
            **_GEMMA_DEFAULTS,
            "vocab_size": 256000,
            "max_position_embeddings": 8192,
            "sliding_window_pattern": 2,
            "query_pre_attn_scalar": 256,
            "attn_logit_softcapping": 50.0,
            "final_logit_softcapping": 30.0,
        },
        _GEMMA_FEATURES | {"query_pre_attn_scalar", "attn_logit_softcapping"},
        sandwich_norms=True,
        norm_offset=1.0,
        scaled_embeddings=True,
    ),
    "gemma3": Family(
        {
            **_GEMMA_DEFAULTS,
            "vocab_size": 262208,
            "query_pre_attn_scalar": 256,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
        },
        _GEMMA_FEATURES | {"query_pre_attn_scalar", "rope_local_base_freq"},
        qk_norm=True,
        sandwich_norms=True,
        norm_offset=1.0,
        scaled_embeddings=True,
    ),
    "gemma4": Family(
        {
            **_GEMMA_DEFAULTS,
            "vocab_size": 262144,
            "num_hidden_layers": 30,
            "sliding_window": 512,
            "query_pre_attn_scalar": 1,
            "global_head_dim": 512,
            "hidden_size_per_layer_input": 256,
            "vocab_size_per_layer_input": 262144,
            "rope_parameters": {
                "sliding_attention": {"rope_theta": 1e4},
                "full_attention": {
                    "rope_type": "proportional",
                    "rope_theta": 1e6,
                    "partial_rotary_factor": 0.25,
                },
            },
        },
        _GEMMA_FEATURES
        | {
            "attention_k_eq_v",
            "enable_moe_block",
            "global_head_dim",
            "hidden_size_per_layer_input",
            "num_kv_shared_layers",
            "per_layer_config",
            "use_double_wide_mlp",
        },
        qk_norm=True,
        value_norm=True,
        sandwich_norms=True,
        scaled_embeddings=True,
        layer_scalars=True,
    ),
}

SUPPORTED_ARCHITECTURES = tuple(FAMILIES)


def family_name(model_type: str) -> str:
    """`gemma3` for `gemma3_text`, and so on; other names are returned as they are."""
    stem = model_type.removesuffix("_text")
    return stem if stem in ("gemma3", "gemma4") else model_type


def architecture_of(raw: Mapping[str, Any]) -> str:
    """The architecture that a parsed config.json names, supported or not; "" if it names none."""
    for section in (raw, raw.get("text_config")):
        if isinstance(section, Mapping) and section.get("model_type"):
            return family_name(str(section["model_type"]))
    classes = raw.get("architectures")
    if isinstance(classes, list) and classes:
        # The whole stem must match: Qwen2MoeForCausalLM is not a qwen2.
        return str(classes[0]).partition("For")[0].lower().removesuffix("text")
    return ""
