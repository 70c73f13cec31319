"""A model as llama.cpp expects it: its settings, and its tensors' names, order and offsets."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from pymlxc.packs.config import DecoderConfig
from pymlxc.packs.families import FAMILIES
from pymlxc.packs.families.family import GGUFForm
from pymlxc.packs.layout import is_other_modality, listed
from pymlxc.packs.rope import RopeConfig
from pymlxc.packs.source import Floats, SourceModel


@dataclass(frozen=True)
class ExportedTensor:
    """A tensor under llama.cpp's name, with its rows as consecutive float32 blocks."""

    name: str
    shape: tuple[int, ...]
    chunks: Callable[[], Iterator[Floats]]
    layer: int = 0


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
    form, rope = gguf_form(name), _global_rope(config)
    local_ropes = {each.rope for each in config.layers if each.window}
    scaling = RopeConfig() if form.plain_sliding_rope else rope
    expected_local = {replace(scaling, theta=each.theta) for each in local_ropes}
    is_plain_yarn = (rope.fast_turns, rope.slow_turns, rope.truncate) == (32, 1, True)
    is_plain_yarn &= math.isclose(rope.magnitude, 1 + 0.1 * math.log(rope.factor))
    optional = {
        "head_dim": layer.head_dim * config.num_heads != config.hidden_size,
        "soft-capping": not (config.attention_softcap and config.logit_softcap),
        "tie_word_embeddings": not config.tie_word_embeddings,
    }
    refused = {
        "attention_bias": config.attention_bias and not form.attention_bias,
        **{feature: optional[feature] for feature in form.assumes},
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
    layer, rope = config.layers[0], _global_rope(config)
    writer.add_vocab_size(config.vocab_size)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_layers)
    writer.add_feed_forward_length(layer.intermediate_size)
    writer.add_head_count(config.num_heads)
    writer.add_head_count_kv(layer.num_kv_heads)
    writer.add_key_length(layer.head_dim)
    writer.add_value_length(layer.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(layer.head_dim)
    writer.add_rope_freq_base(rope.theta)
    if rope.kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope.kind))
        writer.add_rope_scaling_factor(rope.factor)
    if rope.kind == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope.original_length)
    if config.attention_softcap:
        writer.add_attn_logit_softcapping(config.attention_softcap)
    if config.logit_softcap:
        writer.add_final_logit_softcapping(config.logit_softcap)

    local = next((each for each in config.layers if each.window), None)
    if gguf_form(config.architecture).sliding_window:
        writer.add_sliding_window(local.window if local else config.context_length)
        writer.add_sliding_window_pattern(_window_period(config))
        writer.add_rope_freq_base_swa(local.rope.theta if local else rope.theta)
    elif local and local.window < config.context_length:
        writer.add_context_length(local.window)
        return [
            f"llama.cpp has no sliding window for {config.architecture}, so the context length "
            f"is written as {local.window}, up to which it gives the same results"
        ]
    writer.add_context_length(config.context_length)
    return []


def exported_tensors(source: SourceModel) -> list[ExportedTensor]:
    """The model's tensors in layer order. One that is missing, misshapen or spare raises."""
    config = source.config
    needed = source.needed_shapes().items()
    shapes = {name: shape for name, shape in needed if not is_other_modality(name)}
    tensors = []
    for name, exported, shape, layer in _expected_tensors(config):
        found = shapes.pop(name, None)
        if found != shape:
            problem = "is missing" if found is None else f"has shape {list(found)}"
            raise ValueError(f"{name} in {source.root} {problem}; its config implies {list(shape)}")
        tensors.append(ExportedTensor(exported, shape, partial(_chunks, source, name), layer))
    if shapes:
        raise ValueError(f"llama.cpp has no place for the tensors {listed(sorted(shapes))}")

    rope, size = _global_rope(config), config.layers[0].head_dim
    if rope.kind == "llama3":
        plain = RopeConfig(theta=rope.theta).inverse_frequencies(size)
        factors = (plain / rope.inverse_frequencies(size)).astype(np.float32)
        tensors.append(ExportedTensor("rope_freqs.weight", factors.shape, lambda: iter([factors])))
    return tensors


def _expected_tensors(config: DecoderConfig) -> Iterator[tuple[str, str, tuple[int, ...], int]]:
    """Each tensor's canonical name, llama.cpp's name, shape and layer."""
    hidden, family, layer = config.hidden_size, config.family, config.layers[0]
    queries, keys = config.num_heads * layer.head_dim, layer.num_kv_heads * layer.head_dim
    qkv_bias, inner = config.attention_bias or family.qkv_bias, layer.intermediate_size
    modules: list[tuple[str, str, tuple[int, ...], bool]] = [
        ("input_layernorm", "attn_norm", (hidden,), False),
        ("self_attn.q_proj", "attn_q", (queries, hidden), qkv_bias),
        ("self_attn.k_proj", "attn_k", (keys, hidden), qkv_bias),
        ("self_attn.v_proj", "attn_v", (keys, hidden), qkv_bias),
        ("self_attn.o_proj", "attn_output", (hidden, queries), qkv_bias and not family.qkv_bias),
        ("mlp.gate_proj", "ffn_gate", (inner, hidden), config.mlp_bias),
        ("mlp.up_proj", "ffn_up", (inner, hidden), config.mlp_bias),
        ("mlp.down_proj", "ffn_down", (hidden, inner), config.mlp_bias),
    ]
    norms = gguf_form(config.architecture).norm_names
    modules += [(ours, theirs, (hidden,), False) for ours, theirs in norms]
    if family.qk_norm:
        modules += [
            (f"self_attn.{p}_norm", f"attn_{p}_norm", (layer.head_dim,), False) for p in "qk"
        ]

    yield "model.embed_tokens.weight", "token_embd.weight", (config.vocab_size, hidden), 0
    for index in range(config.num_layers):
        for ours, theirs, shape, has_bias in modules:
            name, exported = f"model.layers.{index}.{ours}", f"blk.{index}.{theirs}"
            yield f"{name}.weight", f"{exported}.weight", shape, index
            if has_bias:
                yield f"{name}.bias", f"{exported}.bias", shape[:1], index
    yield "model.norm.weight", "output_norm.weight", (hidden,), 0
    if not config.tie_word_embeddings:
        yield "lm_head.weight", "output.weight", (config.vocab_size, hidden), 0


def _chunks(source: SourceModel, name: str) -> Iterator[Floats]:
    config, tensor = source.config, source.load(source.stored_names[name])
    module = name.split(".")[-2]
    if gguf_form(config.architecture).rotates_neighbours and module in ("q_proj", "k_proj"):
        halves = tensor.whole().reshape(-1, 2, config.layers[0].head_dim // 2, *tensor.shape[1:])
        yield halves.swapaxes(1, 2).reshape(-1, tensor.shape[-1])
        return
    offset = config.family.norm_offset if module.endswith("norm") else 0.0
    scales_queries = module == ("q_norm" if config.family.qk_norm else "q_proj")
    factor = _query_factor(config) if scales_queries else 1.0
    for chunk in tensor.chunks():
        yield (chunk + offset) * factor if offset or factor != 1 else chunk


def _query_factor(config: DecoderConfig) -> float:
    """llama.cpp derives the scale of attention scores itself; the queries make up the rest."""
    is_rescaled = gguf_form(config.architecture).rescaled_depth == config.num_layers
    width = config.hidden_size // config.num_heads if is_rescaled else config.layers[0].head_dim
    return float(config.query_scale / width**-0.5)


def _global_rope(config: DecoderConfig) -> RopeConfig:
    return next((each for each in config.layers if not each.window), config.layers[0]).rope


def _window_period(config: DecoderConfig) -> int:
    """n if every n-th layer sees everything and the others slide, else 0."""
    slides = [bool(layer.window) for layer in config.layers]
    period = [*slides, False].index(False) + 1
    return period if slides == [(i + 1) % period > 0 for i in range(len(slides))] else 0
