"""Qwen2, which has biases on q, k and v, and Qwen3, which has norms on q and k."""

from dataclasses import replace

from pymlxc.packs.families.family import BALANCING_KEYS, SLIDING_KEYS, ExpertsForm, Family, GGUFForm
from pymlxc.packs.layers import (
    ExpertsConfig,
    LayerConfig,
    alike_layers,
    attention_layers,
    read_experts,
)
from pymlxc.packs.settings import Settings


def _windowed(text: Settings) -> Settings:
    return text if text.flag("use_sliding_window") else text.changed(sliding_window=None)


def _layers(text: Settings) -> list[LayerConfig]:
    return attention_layers(_windowed(text))


def with_experts(text: Settings, layers: list[LayerConfig]) -> list[LayerConfig]:
    """The layers, with experts in place of the MLP where the config puts them."""
    step, dense = text.integer("decoder_sparse_step", 1), text.integers("mlp_only_layers")
    return [
        layer if index in dense or (index + 1) % step else replace(layer, feed_forward="experts")
        for index, layer in enumerate(layers)
    ]


def experts(text: Settings) -> ExpertsConfig:
    """The mixture of any Qwen."""
    count = "num_local_experts" if text.get("num_local_experts") else "num_experts"
    return replace(
        read_experts(text, count),
        normalised=text.flag("norm_topk_prob"),
        shared_size=text.integer("shared_expert_intermediate_size", 0, minimum=0),
    )


def _moe_layers(text: Settings) -> list[LayerConfig]:
    return with_experts(text, alike_layers(_windowed(text)))


_DEFAULTS = {
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_FEATURES = SLIDING_KEYS | {"use_sliding_window"}
_VL = {"vocab_size": 151936, "max_position_embeddings": 128000, "head_dim": 128, "rope_theta": 5e5}
_MOE = {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}

FAMILIES = {
    "qwen2": Family(
        _DEFAULTS,
        _FEATURES,
        read_layers=_layers,
        gguf=GGUFForm("qwen2", assumes=("head_dim",), attention_bias=True),
        qkv_bias=True,
    ),
    "qwen3": Family(
        _DEFAULTS | {"head_dim": 128},
        _FEATURES | {"attention_bias"},
        read_layers=_layers,
        gguf=GGUFForm("qwen3"),
        qk_norm=True,
    ),
    "qwen3_vl": Family(
        _VL,
        frozenset({"attention_bias"}),
        aliases=("qwen3_vl_text",),
        gguf=GGUFForm("qwen3"),  # for text alone, the two are the same
        renamed_by_mlx_lm=True,
        qk_norm=True,
    ),
    "qwen3_moe": Family(
        _DEFAULTS | _MOE,
        _FEATURES | {"attention_bias", "num_local_experts"},
        refused=BALANCING_KEYS,
        read_layers=_moe_layers,
        read_experts=experts,
        experts=ExpertsForm(layout="apart"),
        gguf=GGUFForm("qwen3moe", assumes=("mlp_only_layers", "norm_topk_prob")),
        qk_norm=True,
    ),
}
