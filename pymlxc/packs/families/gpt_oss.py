"""gpt-oss: attention with sinks, biases everywhere, and experts with a clamped activation."""

from dataclasses import replace

from pymlxc.packs.families.family import BALANCING_KEYS, SLIDING_KEYS, ExpertsForm, Family, GGUFForm
from pymlxc.packs.layers import ExpertsConfig, LayerConfig, attention_layers, read_experts
from pymlxc.packs.rope import ORIGINAL_LENGTH
from pymlxc.packs.settings import Settings

_DEFAULTS = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "attention_bias": True,
    "sliding_window": 128,
    "sliding_window_pattern": 2,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "rope_theta": 150000.0,
    "rope_parameters": {"type": "yarn", "factor": 32.0, "truncate": False, ORIGINAL_LENGTH: 4096},
}


def _layers(text: Settings) -> list[LayerConfig]:
    return [replace(layer, feed_forward="experts") for layer in attention_layers(text)]


def _experts(text: Settings) -> ExpertsConfig:
    count = "num_experts" if text.get("num_experts") else "num_local_experts"
    clamp = text.positive("swiglu_limit", 7.0), text.positive("swiglu_alpha", 1.702)
    return replace(read_experts(text, count, width="intermediate_size"), bias=True, clamp=clamp)


FAMILIES = {
    "gpt_oss": Family(
        _DEFAULTS,
        SLIDING_KEYS | {"attention_bias", "num_local_experts"},
        refused=BALANCING_KEYS,
        read_layers=_layers,
        read_experts=_experts,
        experts=ExpertsForm(stacks="mlp.experts", router="mlp.router", layout="interleaved"),
        gguf=GGUFForm(
            "gpt-oss",
            norm_names=(("post_attention_layernorm", "post_attention_norm"),),
            assumes=("swiglu_limit", "lm_head", "attention_bias"),
            attention_bias=True,
            sliding_window=True,
            rounds_yarn=True,
        ),
        attention_sinks=True,
    )
}
