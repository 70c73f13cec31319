"""The settings of a model as llama.cpp expects them, and what it cannot run."""

import math
from dataclasses import replace
from typing import Any

from pymlxc.packs.config import DecoderConfig
from pymlxc.packs.families import FAMILIES
from pymlxc.packs.families.family import GGUFForm
from pymlxc.packs.gguf import recurrent
from pymlxc.packs.layers import period_of
from pymlxc.packs.rope import RopeConfig


def gguf_form(architecture: str) -> GGUFForm:
    """llama.cpp's version of an architecture, if it can be exported."""
    if form := FAMILIES[architecture].gguf:
        return form
    able = ", ".join(name for name, family in FAMILIES.items() if family.gguf)
    raise ValueError(
        f"{architecture} cannot be exported to GGUF; the architectures that can are {able}"
    )


def check_exportable(config: DecoderConfig) -> None:
    """Refuse, by name, whatever llama.cpp's version of the architecture would ignore."""
    name, layer = config.architecture, config.layers[0]
    form, rope = gguf_form(name), global_rope(config)
    local_ropes = {each.rope for each in config.layers if each.window}
    scaling = RopeConfig() if form.plain_sliding_rope else rope
    expected_local = {replace(scaling, theta=each.theta) for each in local_ropes}
    is_plain_yarn = (rope.fast_turns, rope.slow_turns) == (32, 1)
    is_plain_yarn &= rope.truncate or form.rounds_yarn
    is_plain_yarn &= form.tunes_yarn or math.isclose(rope.magnitude, 1 + _yarn_growth(rope))
    rotating, experts = [each.rotates for each in config.layers], config.experts
    optional = {
        "head_dim": layer.head_dim * config.num_heads != config.hidden_size,
        "soft-capping": not (config.attention_softcap and config.logit_softcap),
        "tie_word_embeddings": not config.tie_word_embeddings,
        "lm_head": config.tie_word_embeddings,
        "attention_bias": not config.attention_bias,
        "mlp_bias": config.mlp_bias,
        "no_rope_layers": rotating != [(i + 1) % 4 > 0 for i in range(len(rotating))],
        "mlp_only_layers": any(each.feed_forward == "mlp" for each in config.layers),
        "norm_topk_prob": experts and not experts.normalised,
        "swiglu_limit": experts and experts.clamp != (7.0, 1.702),
        "the sliding layers' rope_theta": any(each.theta != rope.theta for each in local_ropes),
    }
    refused = {
        "attention_bias": config.attention_bias and not form.attention_bias,
        **{feature: optional[feature] for feature in form.assumes},
        **recurrent.refusals(config),
        "the activation": config.activation != form.activation,
        "layer_types": form.sliding_window and not _window_period(config),
        "the sliding layers' rope": local_ropes != expected_local,
        f"the rope type {rope.kind}": rope.kind not in form.rope_types
        or (rope.kind == "yarn" and not is_plain_yarn),
    }
    if found := [feature for feature, is_refused in refused.items() if is_refused]:
        raise ValueError(f"llama.cpp cannot run {name} with this setting of {', '.join(found)}")


def write_settings(writer: Any, gguf: Any, config: DecoderConfig) -> list[str]:
    """Add the model's sizes and constants to a GGUFWriter, and return notes for the user."""
    layer, rope, form = config.layers[0], global_rope(config), gguf_form(config.architecture)
    writer.add_vocab_size(config.vocab_size)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_layers)
    writer.add_feed_forward_length(layer.intermediate_size)
    writer.add_head_count(config.num_heads)
    recurrent.write_settings(writer, config)
    writer.add_key_length(layer.head_dim)
    writer.add_value_length(layer.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    notes = _write_rope(writer, gguf, config)
    if form.multipliers:
        writer.add_embedding_scale(config.embedding_scale)
        writer.add_attention_scale(config.query_scale)
        writer.add_residual_scale(config.residual_scale)
        writer.add_logit_scale(1 / config.logit_scale)
    if config.experts:
        writer.add_expert_count(config.experts.count)
        writer.add_expert_used_count(config.experts.top_k)
        writer.add_expert_feed_forward_length(config.experts.intermediate_size)
    if config.experts and config.experts.shared_size:
        writer.add_expert_shared_feed_forward_length(config.experts.shared_size)
    if config.attention_softcap:
        writer.add_attn_logit_softcapping(config.attention_softcap)
    if config.logit_softcap:
        writer.add_final_logit_softcapping(config.logit_softcap)

    local = next((each for each in config.layers if each.window), None)
    if form.sliding_window:
        writer.add_sliding_window(local.window if local else config.context_length)
        writer.add_sliding_window_pattern(_window_period(config))
        writer.add_rope_freq_base_swa(local.rope.theta if local else rope.theta)
    elif local and local.window < config.context_length:
        writer.add_context_length(local.window)
        return [
            *notes,
            f"llama.cpp has no sliding window for {config.architecture}, so the context length "
            f"is written as {local.window}, up to which it gives the same results",
        ]
    writer.add_context_length(config.context_length)
    return notes


def _write_rope(writer: Any, gguf: Any, config: DecoderConfig) -> list[str]:
    layer, rope = config.layers[0], global_rope(config)
    writer.add_rope_dimension_count(int(layer.head_dim * rope.part))
    writer.add_rope_freq_base(rope.theta)
    if rope.kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope.kind))
        writer.add_rope_scaling_factor(rope.factor)
    if rope.kind in ("yarn", "longrope") or layer.query_growth:
        period = layer.query_growth[1] if layer.query_growth else rope.original_length
        writer.add_rope_scaling_orig_ctx_len(period)
    if layer.query_growth:
        writer.add_attn_temperature_scale(layer.query_growth[0])
    if rope.kind == "longrope":
        writer.add_rope_scaling_attn_factors(rope.magnitude)
        return [
            "llama.cpp takes the long rotary factors for every prompt once its context is above "
            f"{rope.original_length}; give it at most that for shorter texts"
        ]
    if gguf_form(config.architecture).tunes_yarn and rope.kind == "yarn" and rope.factor > 1:
        growth = _yarn_growth(rope)
        writer.add_rope_scaling_yarn_log_mul(((1 + growth) / rope.magnitude - 1) / growth)
    if not rope.truncate:
        return ["llama.cpp rounds the range over which YaRN blends, so its results differ a little"]
    return []


def _yarn_growth(rope: RopeConfig) -> float:
    return 0.1 * math.log(rope.factor)


def global_rope(config: DecoderConfig) -> RopeConfig:
    """The rotary settings of the layers that see everything."""
    return next((each for each in config.layers if not each.window), config.layers[0]).rope


def _window_period(config: DecoderConfig) -> int:
    """n if every n-th layer sees everything and the others slide, else 0."""
    return period_of([bool(layer.window) for layer in config.layers])
