"""The keys that only some of llama.cpp's architectures have, as entries of config.json.

A fused or quantised folder gets that config, so it also states what transformers and mlx-lm need.
"""

from typing import Any

from pymlxc.packs.families.family import Family
from pymlxc.packs.gguf_model.keys import Keys
from pymlxc.packs.layers import FULL, MAX_LAYERS, SLIDING
from pymlxc.packs.rope import PARTIAL

_Config = dict[str, Any]
_EXPERTS = {"num_experts": "expert_count", "moe_intermediate_size": "expert_feed_forward_length"}
_PLAIN_ROPE = {"rope_type": "default"}


def gemma(keys: Keys, family: Family, config: _Config) -> _Config:
    """Gemma 2 and 3: soft caps, sliding layers and the scale of queries."""
    assert family.gguf is not None
    form, defaults, depth = family.gguf, family.defaults, config["num_hidden_layers"]
    found: dict[str, Any] = {}
    for key in family.features & {"attn_logit_softcapping", "final_logit_softcapping"}:
        found[key] = keys.optional(key) or defaults.get(key)
    if form.plain_sliding_rope:
        found["rope_local_base_freq"] = keys.positive("rope.freq_base_swa", 1e4)
    else:
        keys.must_be("rope.freq_base_swa", config["rope_theta"])
    usual_window = 0 if form.plain_sliding_rope else defaults["sliding_window"]
    found |= _windows(keys, family, config, usual_window)
    wide = config["hidden_size"] // config["num_attention_heads"]
    found["query_pre_attn_scalar"] = wide if depth == form.rescaled_depth else config["head_dim"]
    return dict(sorted(found.items()))


def gemma4(keys: Keys, _: Family, config: _Config) -> _Config:
    """Its sliding and global layers differ in their heads and their rope."""
    slides = keys.flags("attention.sliding_window_pattern")
    size = keys.integer("attention.key_length_swa")
    keys.must_be("attention.value_length_swa", size)
    keys.must_be("rope.dimension_count_swa", size)
    heads = config["num_attention_heads"]
    first_global = [*slides, False].index(False)
    found = {
        "layer_types": [SLIDING if each else FULL for each in slides],
        "sliding_window": keys.integer("attention.sliding_window"),
        "head_dim": size,
        "global_head_dim": config["head_dim"],
        "num_global_key_value_heads": keys.of_layer("attention.head_count_kv", -1, heads),
        "attention_k_eq_v": f"blk.{first_global}.attn_v.weight" not in keys.tensors,
        "num_kv_shared_layers": keys.integer("attention.shared_kv_layers", 0, minimum=0),
        "use_double_wide_mlp": keys.of_layer("feed_forward_length", -1, 0)
        > config["intermediate_size"],
        "hidden_size_per_layer_input": keys.integer("embedding_length_per_layer_input", minimum=0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "final_logit_softcapping": keys.optional("final_logit_softcapping") or None,
        "rope_scaling": None,
        "rope_parameters": {
            FULL: _stated_rope(config),
            SLIDING: _PLAIN_ROPE | {"rope_theta": keys.positive("rope.freq_base_swa", 1e4)},
        },
    }
    if keys.get("expert_count"):
        found |= _sizes(keys, _EXPERTS | {"top_k_experts": "expert_used_count"})
    return found | {"enable_moe_block": "num_experts" in found}


def experts(keys: Keys, family: Family, _: _Config) -> _Config:
    """A Qwen's mixture."""
    sizes = _EXPERTS | {"num_experts_per_tok": "expert_used_count"}
    if "shared_expert_intermediate_size" in family.defaults:
        sizes["shared_expert_intermediate_size"] = "expert_shared_feed_forward_length"
    return _sizes(keys, sizes) | {
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    }


def delta_net(keys: Keys, _: Family, config: _Config) -> _Config:
    """Which of a Qwen's layers are recurrent, and their sizes."""
    value_heads = keys.integer("ssm.time_step_rank")
    marks = keys.flags("attention.recurrent_layers")[: config["num_hidden_layers"]]
    kinds = {"layer_types": ["linear_attention" if x else FULL for x in marks]} if marks else {}
    return kinds | {
        "rope_parameters": _stated_rope(config) | {PARTIAL: config[PARTIAL]},
        "full_attention_interval": keys.integer("full_attention_interval", 4),
        "linear_conv_kernel_dim": keys.integer("ssm.conv_kernel"),
        "linear_num_key_heads": keys.integer("ssm.group_count"),
        "linear_key_head_dim": keys.integer("ssm.state_size"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": keys.integer("ssm.inner_size") // value_heads,
    }


def ministral(keys: Keys, _: Family, config: _Config) -> _Config:
    """Left unstated, this family's rope would be that of its published models."""
    rope = _stated_rope(config)
    if rope["rope_type"] == "yarn":
        rope["llama_4_scaling_beta"] = keys.optional("attention.temperature_scale")
        if damping := keys.optional("rope.scaling.yarn_log_multiplier"):
            rope |= {"mscale": 1.0, "mscale_all_dim": damping}
    return {"rope_scaling": None, "rope_parameters": rope}


def gpt_oss(keys: Keys, family: Family, config: _Config) -> _Config:
    """Its experts and sliding layers. Left unstated, its rope would be the published models'."""
    keys.must_be("rope.freq_base_swa", config["rope_theta"])
    sizes = {
        "num_local_experts": "expert_count",
        "num_experts_per_tok": "expert_used_count",
        "intermediate_size": "expert_feed_forward_length",
    }
    found = _sizes(keys, sizes) | _windows(keys, family, config, None)
    return found | {"rope_scaling": _stated_rope(config)}


def granite(keys: Keys, _: Family, config: _Config) -> _Config:
    """Its multipliers."""
    keys.must_be("rope.scaling.finetuned", True)  # Here, false switches rotary positions off.
    keys.pass_over("ssm.", "expert_shared_")  # Granite 4 states them for layers that it lacks.
    return {
        "attention_multiplier": keys.optional("attention.scale") or config["head_dim"] ** -0.5,
        "embedding_multiplier": keys.optional("embedding_scale") or 1.0,
        "residual_multiplier": keys.optional("residual_scale") or 1.0,
        "logits_scaling": keys.positive("logit_scale"),
    }


def lfm2(keys: Keys, _: Family, config: _Config) -> _Config:
    """Its layers without key heads are convolutions."""
    keys.must_be("attention.sliding_window", 0)
    heads = keys.integers("attention.head_count_kv")
    return {
        "layer_types": [FULL if count else "conv" for count in heads],
        "num_key_value_heads": max([*heads, 1]),
        "conv_L_cache": keys.integer("shortconv.l_cache"),
        "conv_bias": False,
        "norm_eps": config["rms_norm_eps"],
        "block_dim": config["hidden_size"],
        "block_ff_dim": config["intermediate_size"],
        "block_auto_adjust_ff_dim": False,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 1,
    }


def olmo(keys: Keys, family: Family, config: _Config) -> _Config:
    """OLMo 3, whose sliding layers have no rope scaling, or OLMo 2, which has no such layers."""
    keys.must_be("rope.freq_base_swa", config["rope_theta"])
    sliding = _PLAIN_ROPE | {"rope_theta": config["rope_theta"]}
    ropes = {FULL: _stated_rope(config), SLIDING: sliding}
    return _windows(keys, family, config, 0) | {"rope_parameters": ropes}


def phi(keys: Keys, _: Family, __: _Config) -> _Config:
    """Its window, which the model was trained with, though llama.cpp passes over it."""
    return {"sliding_window": keys.integer("attention.sliding_window", 0, minimum=0) or None}


def smollm3(keys: Keys, _: Family, __: _Config) -> _Config:
    """Which layers have rotary positions, if the file says."""
    marks = keys.flags("attention.rope_pattern")
    return {"no_rope_layers": list(map(int, marks))} if marks else {}


def _sizes(keys: Keys, names: dict[str, str]) -> _Config:
    return {ours: keys.integer(theirs) for ours, theirs in names.items()}


def _stated_rope(config: _Config) -> _Config:
    return dict(config["rope_scaling"] or _PLAIN_ROPE) | {"rope_theta": config["rope_theta"]}


def _windows(keys: Keys, family: Family, config: _Config, usual: int | None) -> _Config:
    """Which layers slide, and how far. Without a window, none does."""
    window = keys.integer("attention.sliding_window", usual, minimum=0)
    found = {"sliding_window": window or config["max_position_embeddings"]}
    key = "attention.sliding_window_pattern"
    if not isinstance(slides := keys.get(key), list):
        period = keys.integer(key, family.defaults["sliding_window_pattern"]) if window else 1
        found["sliding_window_pattern"] = period  # transformers reads it for Gemma 3 only
        slides = [(i + 1) % period for i in range(min(config["num_hidden_layers"], MAX_LAYERS))]
    return found | {"layer_types": [SLIDING if each else FULL for each in slides]}
