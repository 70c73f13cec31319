"""Qwen3.5 and Qwen3-Next, in which most layers have a gated delta net in place of attention."""

from dataclasses import replace

from pymlxc.packs.families import qwen
from pymlxc.packs.families.family import BALANCING_KEYS, ExpertsForm, Family, GGUFForm
from pymlxc.packs.layers import LayerConfig, hybrid_layers
from pymlxc.packs.recurrence import RecurrenceConfig
from pymlxc.packs.settings import Settings


def _layers(text: Settings, by_key_head: bool = False) -> list[LayerConfig]:
    sizes = RecurrenceConfig(
        text.integer("linear_conv_kernel_dim", minimum=2),
        key_heads=text.integer("linear_num_key_heads"),
        key_dim=text.integer("linear_key_head_dim"),
        value_heads=text.integer("linear_num_value_heads"),
        value_dim=text.integer("linear_value_head_dim"),
        by_key_head=by_key_head,
    )
    if sizes.value_heads % sizes.key_heads:
        advice = f"it must divide the {sizes.value_heads} value heads"
        raise text.unsupported("linear_num_key_heads", advice)
    period = text.integer("full_attention_interval")
    return hybrid_layers(text, "linear_attention", sizes, lambda index: (index + 1) % period == 0)


def _moe_layers(text: Settings) -> list[LayerConfig]:
    if not text.flag("norm_topk_prob"):
        raise text.unsupported("norm_topk_prob", "transformers ignores it and mlx-lm does not")
    return [replace(layer, feed_forward="experts") for layer in _layers(text)]


_DENSE = {
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_num_value_heads": 32,
    "linear_value_head_dim": 128,
}
_MOE = _DENSE | {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "norm_topk_prob": True,
}
_NEXT = _MOE | {
    "vocab_size": 151936,
    "intermediate_size": 5632,
    "num_hidden_layers": 48,
    "num_experts": 512,
    "num_experts_per_tok": 10,
}
_NORMS = (("post_attention_layernorm", "post_attention_norm"),)
_QWEN3_5 = Family(
    _DENSE,
    frozenset({"attention_bias"}),
    aliases=("qwen3_5_text",),
    read_layers=_layers,
    default_targets=("q_proj", "v_proj", "in_proj_qkv", "in_proj_qkvz"),
    gguf=GGUFForm("qwen35", _NORMS, tiles_value_heads=True),
    renamed_by_mlx_lm=True,
    nested_types=("qwen3_5", "qwen3_5_moe"),
    qk_norm=True,
    partial_rotary=True,
    output_gate=True,
    norm_offset=1.0,
)

FAMILIES = {
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": replace(
        _QWEN3_5,
        defaults=_MOE,
        refused=BALANCING_KEYS,
        aliases=("qwen3_5_moe_text", "qwen3_5moe"),
        read_layers=_moe_layers,
        gguf=GGUFForm("qwen35moe", _NORMS, tiles_value_heads=True),
        read_experts=qwen.experts,
    ),
    "qwen3_next": replace(
        _QWEN3_5,
        defaults=_NEXT,
        refused=BALANCING_KEYS,
        aliases=("qwen3next",),
        read_layers=lambda text: qwen.with_experts(text, _layers(text, by_key_head=True)),
        experts=ExpertsForm(layout="apart"),
        gguf=GGUFForm("qwen3next", _NORMS, assumes=("mlp_only_layers", "norm_topk_prob")),
        read_experts=qwen.experts,
    ),
}
