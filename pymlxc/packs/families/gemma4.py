"""Gemma 4: wider global heads, shared keys and values, per-layer inputs, and perhaps experts."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from pymlxc.packs.families import gemma
from pymlxc.packs.families.family import ExpertsForm, Family
from pymlxc.packs.layers import (
    FULL,
    SLIDING,
    ExpertsConfig,
    LayerConfig,
    attention_layer,
    layer_kinds,
    read_experts,
)
from pymlxc.packs.settings import Settings


def _layers(text: Settings) -> list[LayerConfig]:
    has_inputs = text.integer("hidden_size_per_layer_input", 0, minimum=0)
    if has_inputs and text.integer("vocab_size_per_layer_input") != text.integer("vocab_size"):
        raise text.unsupported("vocab_size_per_layer_input", "it must equal vocab_size")
    kinds = [*layer_kinds(text)[:-1], FULL]
    first_shared = len(kinds) - text.integer("num_kv_shared_layers", 0, minimum=0)
    feed_forward = "mlp_and_experts" if text.flag("enable_moe_block") else "mlp"
    overrides = _layer_overrides(text, kinds)
    layers: list[LayerConfig] = []
    last_of_kind: dict[str, int] = {}
    for index, kind in enumerate(kinds):
        if index < first_shared:
            layer = attention_layer(text.changed(**overrides.get(index, {})), kind)
            k_eq_v = kind == FULL and text.flag("attention_k_eq_v")
            layers.append(replace(layer, keys_are_values=k_eq_v, feed_forward=feed_forward))
            last_of_kind[kind] = index
            continue
        if kind not in last_of_kind:
            raise text.unsupported("num_kv_shared_layers", f"no {kind} layer is left to share")
        source = layers[last_of_kind[kind]]
        width = source.intermediate_size * (2 if text.flag("use_double_wide_mlp") else 1)
        layers.append(replace(source, intermediate_size=width, kv_source=last_of_kind[kind]))
    return layers


def _layer_overrides(text: Settings, kinds: list[str]) -> dict[int, Mapping[str, Any]]:
    """Head sizes by layer, from `per_layer_config` or the older `global_...` keys."""
    if text.get("per_layer_config") is None:
        wide = {}
        if text.get("global_head_dim"):
            wide["head_dim"] = text.integer("global_head_dim")
        if text.flag("attention_k_eq_v") and text.get("num_global_key_value_heads"):
            wide["num_key_value_heads"] = text.integer("num_global_key_value_heads")
        return {index: wide for index, kind in enumerate(kinds) if kind == FULL}
    table, overrides = text.section("per_layer_config"), {}
    for name in table.values:
        entry = table.section(name)
        if not name.isdecimal() or int(name) >= len(kinds):
            raise table.unsupported(name, "there is no such layer")
        for key in entry.values.keys() - {"head_dim", "num_key_value_heads"}:
            raise entry.unsupported(key)
        overrides[int(name)] = entry.values
    return overrides


def _experts(text: Settings) -> ExpertsConfig | None:
    return read_experts(text, top_k="top_k_experts") if text.flag("enable_moe_block") else None


_DEFAULTS = {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "sliding_window": 512,
    "query_pre_attn_scalar": 1,
    "global_head_dim": 512,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262144,
    "rope_parameters": {
        SLIDING: {"rope_theta": 1e4},
        FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
    },
}
_UNIFIED = {
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
}
_FEATURES = gemma.FEATURES | {
    "attention_k_eq_v",
    "global_head_dim",
    "num_kv_shared_layers",
    "per_layer_config",
    "use_double_wide_mlp",
}
_family = partial(
    Family,
    read_layers=_layers,
    renamed_by_mlx_lm=True,
    qk_norm=True,
    value_norm=True,
    norms=gemma.NORMS,
    scaled_embeddings=True,
    layer_scalars=True,
)

FAMILIES = {
    "gemma4": _family(
        gemma.DEFAULTS | _DEFAULTS,
        _FEATURES | {"enable_moe_block", "hidden_size_per_layer_input"},
        aliases=("gemma4_text",),
        read_experts=_experts,
        experts=ExpertsForm("experts", "experts.switch_glu", "router.proj"),
    ),
    "gemma4_unified": _family(
        gemma.DEFAULTS | _DEFAULTS | _UNIFIED, _FEATURES, aliases=("gemma4_unified_text",)
    ),
}
