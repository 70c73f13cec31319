"""llama.cpp's names for tensors, and transformers'."""

import re
from collections.abc import Iterable

from pymlxc.packs.families.family import Family
from pymlxc.packs.layout import HEAD, TABLE, listed

ROPE_FACTORS = "rope_freqs.weight"
LONGROPE_FACTORS = {f"{n}_factor": f"rope_factors_{n}.weight" for n in ("short", "long")}
DELTA_INPUTS = {
    "in_proj_qkv": "attn_qkv",
    "in_proj_z": "attn_gate",
    "in_proj_b": "ssm_beta",
    "in_proj_a": "ssm_alpha",
    "in_proj_qkvz": "ssm_in",
    "in_proj_ba": "ssm_ba",
}
_BLOCK = re.compile(r"blk\.(?P<layer>\d{1,9})\.(?P<name>.+)")
_OUTER = {
    "token_embd": TABLE,
    "output": HEAD,
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_UNSUFFIXED = {
    "attn_sinks.weight": "self_attn.sinks",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "ffn_gate_inp.scale": "router.scale",
    "layer_output_scale.weight": "layer_scalar",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
}
_VISION = ("v.", "mm.")
_PARTS, _JOINED = ("gate", "up", "down"), "gate_up_proj"


def canonical_names(stored: Iterable[str], family: Family, skipped: range) -> dict[str, str]:
    """Our name for each tensor of the text model, but for `skipped` blocks. Any other raises."""
    last_norm = family.gguf.last_norm if family.gguf else "output_norm"
    outer = _tensors(_OUTER | {last_norm: "model.norm"}, family)
    inner, names, unknown = _in_a_layer(family), {}, []
    rotary = (ROPE_FACTORS, *LONGROPE_FACTORS.values())
    for name in stored:
        block = _BLOCK.fullmatch(name)
        if name in outer:
            names[name] = outer[name]
        elif block and int(block["layer"]) in skipped:
            continue
        elif block and block["name"] in inner:
            names[name] = f"model.layers.{block['layer']}.{inner[block['name']]}"
        elif name not in rotary and not name.startswith(_VISION):
            unknown.append(name)
    if unknown:
        raise ValueError(f"this architecture has no use for the tensors {listed(unknown)}")
    return names


def bands(name: str) -> list[str]:
    """Our tensors in one of the file's: itself, or the two that share each expert's rows."""
    if f".{_JOINED}." not in name or f".mlp.{_JOINED}." in name:  # Phi's stays joined.
        return [name]
    return [name.replace(_JOINED, part) for part in ("gate_proj", "up_proj")]


def _in_a_layer(family: Family) -> dict[str, str]:
    modules = {
        "attn_norm": family.norms.before_mixer,
        "attn_output": "self_attn.o_proj",
        "ffn_gate_inp": family.experts.router,
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
        "ffn_gate_up_exps": f"{family.experts.stacks}.{_JOINED}",
        "ffn_norm": family.norms.before_feed,
        "inp_gate": "per_layer_input_gate",
        "post_attention_norm": "post_attention_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
        "post_norm": "post_per_layer_input_norm",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "proj": "per_layer_projection",
        **{f"shortconv.{part}": f"conv.{part}" for part in ("conv", "in_proj", "out_proj")},
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
        **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
        **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
        **{f"ffn_{part}": f"mlp.{part}_proj" for part in _PARTS},
        **{f"ffn_{part}_exps": f"{family.experts.stacks}.{part}_proj" for part in _PARTS},
        **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in _PARTS},
        **{theirs: f"linear_attn.{ours}" for ours, theirs in DELTA_INPUTS.items()},
    }
    if family.joined_projections:
        modules |= {"attn_qkv": "self_attn.qkv_proj", "ffn_up": f"mlp.{_JOINED}"}
    return _tensors(modules, family) | _UNSUFFIXED


def _tensors(modules: dict[str, str], family: Family) -> dict[str, str]:
    own = {theirs: family.module(ours) for theirs, ours in modules.items() if ours}
    return {f"{a}.{part}": f"{b}.{part}" for a, b in own.items() for part in ("weight", "bias")}
