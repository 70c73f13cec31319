"""llama.cpp's architectures that load, and the keys that only some of them have."""

from collections.abc import Callable
from typing import Any, NamedTuple

from pymlxc.packs.families import FAMILIES, family_name
from pymlxc.packs.families.family import Family
from pymlxc.packs.gguf_model.file import GGUFFile
from pymlxc.packs.gguf_model.keys import Keys
from pymlxc.packs.layers import FULL, MAX_LAYERS, SLIDING

_Config = dict[str, Any]
_EXPERTS = {"num_experts": "expert_count", "moe_intermediate_size": "expert_feed_forward_length"}


class Architecture(NamedTuple):
    """transformers' names for it, and what adds its own entries to the config."""

    model_type: str
    class_stem: str
    readers: tuple[Callable[[Keys, Family, _Config], _Config], ...] = ()

    @property
    def family(self) -> Family:
        """Our facts about it."""
        return FAMILIES[family_name(self.model_type)]


def _gemma(keys: Keys, family: Family, config: _Config) -> _Config:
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
    window = keys.integer("attention.sliding_window", usual_window, minimum=0)
    found["sliding_window"] = window or config["max_position_embeddings"]
    key = "attention.sliding_window_pattern"
    if isinstance(slides := keys.get(key), list):
        found["layer_types"] = [SLIDING if each else FULL for each in slides]
    else:
        period = keys.integer(key, defaults["sliding_window_pattern"]) if window else 1
        found["sliding_window_pattern"] = period
        # transformers reads the period for Gemma 3 only.
        layers = range(min(depth, MAX_LAYERS))
        found["layer_types"] = [SLIDING if (i + 1) % period else FULL for i in layers]
    wide = config["hidden_size"] // config["num_attention_heads"]
    found["query_pre_attn_scalar"] = wide if depth == form.rescaled_depth else config["head_dim"]
    return dict(sorted(found.items()))


def _gemma4(keys: Keys, _: Family, config: _Config) -> _Config:
    key = "attention.sliding_window_pattern"
    slides = [item.flag(key) for item in keys.items(key)]
    size = keys.integer("attention.key_length_swa")
    keys.must_be("attention.value_length_swa", size)
    keys.must_be("rope.dimension_count_swa", size)
    plain, heads = {"rope_type": "default"}, config["num_attention_heads"]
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
            FULL: (config["rope_scaling"] or plain) | {"rope_theta": config["rope_theta"]},
            SLIDING: plain | {"rope_theta": keys.positive("rope.freq_base_swa", 1e4)},
        },
    }
    if keys.get("expert_count"):
        found |= _sizes(keys, _EXPERTS | {"top_k_experts": "expert_used_count"})
    return found | {"enable_moe_block": "num_experts" in found}


def _sizes(keys: Keys, names: dict[str, str]) -> _Config:
    return {ours: keys.integer(theirs) for ours, theirs in names.items()}


def _experts(keys: Keys, family: Family, _: _Config) -> _Config:
    sizes = _EXPERTS | {"num_experts_per_tok": "expert_used_count"}
    if "shared_expert_intermediate_size" in family.defaults:
        sizes["shared_expert_intermediate_size"] = "expert_shared_feed_forward_length"
    return _sizes(keys, sizes) | {"norm_topk_prob": True}


def _delta_net(keys: Keys, _: Family, __: _Config) -> _Config:
    value_heads = keys.integer("ssm.time_step_rank")
    return {
        "full_attention_interval": keys.integer("full_attention_interval", 4),
        "linear_conv_kernel_dim": keys.integer("ssm.conv_kernel"),
        "linear_num_key_heads": keys.integer("ssm.group_count"),
        "linear_key_head_dim": keys.integer("ssm.state_size"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": keys.integer("ssm.inner_size") // value_heads,
    }


def _ministral(keys: Keys, _: Family, config: _Config) -> _Config:
    """Left unstated, this family's rope would be that of its published models."""
    rope = (config["rope_scaling"] or {"rope_type": "default"}) | {
        "rope_theta": config["rope_theta"]
    }
    if rope["rope_type"] == "yarn":
        rope["llama_4_scaling_beta"] = keys.optional("attention.temperature_scale")
        if damping := keys.optional("rope.scaling.yarn_log_multiplier"):
            rope |= {"mscale": 1.0, "mscale_all_dim": damping}
    return {"rope_scaling": rope}


_ARCHITECTURES = {
    "llama": Architecture("llama", "Llama"),
    "mistral3": Architecture("ministral3", "Ministral3", (_ministral,)),
    "smollm3": Architecture("smollm3", "SmolLM3"),
    "qwen2": Architecture("qwen2", "Qwen2"),
    "qwen3": Architecture("qwen3", "Qwen3"),
    "qwen3moe": Architecture("qwen3_moe", "Qwen3Moe", (_experts,)),
    "qwen35": Architecture("qwen3_5_text", "Qwen3_5", (_delta_net,)),
    "qwen35moe": Architecture("qwen3_5_moe_text", "Qwen3_5Moe", (_delta_net, _experts)),
    "gemma2": Architecture("gemma2", "Gemma2", (_gemma,)),
    "gemma3": Architecture("gemma3_text", "Gemma3", (_gemma,)),
    "gemma4": Architecture("gemma4_text", "Gemma4", (_gemma4,)),
}


def can_load(architecture: str) -> bool:
    """Whether files of this architecture, by llama.cpp's name for it, load as models."""
    return architecture in _ARCHITECTURES


def architecture_of(model: GGUFFile) -> Architecture:
    """The row for a model under llama.cpp's names. Any other architecture is refused."""
    if (kind := model.section("general").get("type")) in ("adapter", "imatrix"):
        raise ValueError(f"it holds llama.cpp's {kind}, and no model")
    if model.architecture not in _ARCHITECTURES:
        raise ValueError(
            f"the GGUF architecture {model.architecture!r} does not load; those that do are "
            f"{', '.join(_ARCHITECTURES)}; use the safetensors model that it was made from"
        )
    return _ARCHITECTURES[model.architecture]
