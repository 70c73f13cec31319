"""A model's tensors as llama.cpp expects them: their names, order and offsets."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from pymlxc.packs.config import DecoderConfig, LayerConfig
from pymlxc.packs.gguf import recurrent
from pymlxc.packs.gguf.architecture import gguf_form, global_rope
from pymlxc.packs.hybrid_layouts import is_converted, is_convolution, is_offset_norm
from pymlxc.packs.layout import is_other_modality, listed
from pymlxc.packs.rope import RopeConfig
from pymlxc.packs.source import Floats, SourceModel

# A tensor's canonical name, llama.cpp's, and its shape.
_Entry = tuple[str, str, tuple[int, ...]]


@dataclass(frozen=True)
class ExportedTensor:
    """A tensor under llama.cpp's name, with its rows as consecutive float32 blocks."""

    name: str
    shape: tuple[int, ...]
    chunks: Callable[[], Iterator[Floats]]
    layer: int = 0
    is_mxfp4: bool = False  # as it is stored, which GGUF can hold exactly
    stored_name: str = ""


def exported_tensors(source: SourceModel) -> list[ExportedTensor]:
    """The model's tensors in layer order. One that is missing, misshapen or spare raises."""
    config = source.config
    needed = source.needed_shapes().items()
    shapes = {name: shape for name, shape in needed if not is_other_modality(name)}
    tensors = []
    for name, exported, shape, layer in expected_tensors(config):
        found = shapes.pop(name, None)
        if found and is_convolution(name):
            found = tuple(size for size in found if size != 1)
        if found != shape:
            problem = "is missing" if found is None else f"has shape {list(found)}"
            raise ValueError(f"{name} in {source.root} {problem}; its config implies {list(shape)}")
        packed = source.quantized.get(stored := source.stored_names[name])
        is_mxfp4 = packed is not None and packed.mode == "mxfp4"
        chunks = partial(_chunks, source, name)
        tensors.append(ExportedTensor(exported, shape, chunks, layer, is_mxfp4, stored))
    if shapes:
        raise ValueError(f"llama.cpp has no place for the tensors {listed(sorted(shapes))}")

    rope, size = global_rope(config), config.layers[0].head_dim
    if rope.kind == "llama3":
        plain = RopeConfig(theta=rope.theta).inverse_frequencies(size)
        tensors.append(_vector("rope_freqs", plain / rope.inverse_frequencies(size)))
    if rope.kind == "longrope":
        tensors.append(_vector("rope_factors_long", rope.long_factors))
        tensors.append(_vector("rope_factors_short", rope.factors))
    return tensors


def expected_tensors(config: DecoderConfig) -> Iterator[tuple[str, str, tuple[int, ...], int]]:
    """Each tensor's canonical name, llama.cpp's name, shape and layer."""
    hidden, family, form = config.hidden_size, config.family, gguf_form(config.architecture)
    first = family.norms.before_mixer
    norms = ((first, "attn_norm"), *form.norm_names) if first else form.norm_names
    yield "model.embed_tokens.weight", "token_embd.weight", (config.vocab_size, hidden), 0
    for index, layer in enumerate(config.layers):
        own = layer.recurrence
        mixer = recurrent.entries(hidden, own) if own else _attention(config, layer)
        entries = [*mixer, *_feed_forward(config, layer)]
        for names in norms:
            entries += _module(*names, (hidden,))
        for ours, theirs, shape in entries:
            module, _, part = f"model.layers.{index}.{ours}".rpartition(".")
            yield f"{family.module(module)}.{part}", f"blk.{index}.{theirs}", shape, index
    yield family.module("model.norm") + ".weight", f"{form.last_norm}.weight", (hidden,), 0
    if not config.tie_word_embeddings:
        yield "lm_head.weight", "output.weight", (config.vocab_size, hidden), 0


def _attention(config: DecoderConfig, layer: LayerConfig) -> Iterator[_Entry]:
    hidden, family = config.hidden_size, config.family
    queries, keys = config.num_heads * layer.head_dim, layer.num_kv_heads * layer.head_dim
    bias, widths = config.attention_bias or family.qkv_bias, {"q": queries, "k": keys, "v": keys}
    gated = widths | {"q": queries * (1 + family.output_gate)}
    inputs = {"qkv": sum(widths.values())} if family.joined_projections else gated
    for part, width in inputs.items():
        yield from _module(f"self_attn.{part}_proj", f"attn_{part}", (width, hidden), bias)
    output_bias = bias and not family.qkv_bias
    yield from _module("self_attn.o_proj", "attn_output", (hidden, queries), output_bias)
    for part in "qk" if family.qk_norm else "":
        size = widths[part] if family.qk_norm_spans_heads else layer.head_dim
        yield from _module(f"self_attn.{part}_norm", f"attn_{part}_norm", (size,))
    if family.attention_sinks:
        yield "self_attn.sinks", "attn_sinks.weight", (config.num_heads,)


def _feed_forward(config: DecoderConfig, layer: LayerConfig) -> Iterator[_Entry]:
    hidden, inner, bias = config.hidden_size, layer.intermediate_size, config.mlp_bias
    if experts := config.experts:
        form, inner = config.family.experts, experts.intermediate_size
        yield from _module(form.router, "ffn_gate_inp", (experts.count, hidden), experts.bias)
        for part, shape in _mlp_shapes(hidden, inner).items():
            names = f"{form.stacks}.{part}_proj", f"ffn_{part}_exps"
            yield from _module(*names, (experts.count, *shape), experts.bias)
        if experts.shared_size:
            yield from _module("mlp.shared_expert_gate", "ffn_gate_inp_shexp", (1, hidden))
            for part, shape in _mlp_shapes(hidden, experts.shared_size).items():
                yield from _module(f"mlp.shared_expert.{part}_proj", f"ffn_{part}_shexp", shape)
    elif config.family.joined_projections:
        yield from _module("mlp.gate_up_proj", "ffn_up", (2 * inner, hidden))
        yield from _module("mlp.down_proj", "ffn_down", (hidden, inner))
    else:
        for part, shape in _mlp_shapes(hidden, inner).items():
            yield from _module(f"mlp.{part}_proj", f"ffn_{part}", shape, bias)


def _mlp_shapes(hidden: int, inner: int) -> dict[str, tuple[int, int]]:
    return {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}


def _module(ours: str, theirs: str, shape: tuple[int, ...], bias: bool = False) -> Iterator[_Entry]:
    yield f"{ours}.weight", f"{theirs}.weight", shape
    if bias:
        yield f"{ours}.bias", f"{theirs}.bias", shape[:-1]


def _vector(name: str, values: ArrayLike) -> ExportedTensor:
    floats = np.asarray(values, np.float32)
    return ExportedTensor(f"{name}.weight", floats.shape, lambda: iter([floats]))


def _chunks(source: SourceModel, name: str) -> Iterator[Floats]:
    config, tensor = source.config, source.load(source.stored_names[name])
    module = name.split(".")[-2]
    if recurrent.is_rearranged(name):
        yield recurrent.rearranged(config, name, tensor.whole())
        return
    if gguf_form(config.architecture).rotates_neighbours and module in ("q_proj", "k_proj"):
        halves = tensor.whole().reshape(-1, 2, config.layers[0].head_dim // 2, *tensor.shape[1:])
        yield halves.swapaxes(1, 2).reshape(-1, tensor.shape[-1])
        return
    offset = config.family.norm_offset if is_offset_norm(name) else 0.0
    offset = 0.0 if offset and is_converted(source.specs) else offset
    scales_queries = module == ("q_norm" if config.family.qk_norm else "q_proj")
    factor = _query_factor(config) if scales_queries else 1.0
    for chunk in tensor.chunks():
        yield (chunk + offset) * factor if offset or factor != 1 else chunk


def _query_factor(config: DecoderConfig) -> float:
    """llama.cpp derives the scale of attention scores itself; the queries make up the rest."""
    form = gguf_form(config.architecture)
    if form.multipliers:
        return 1.0
    is_rescaled = form.rescaled_depth == config.num_layers
    width = config.hidden_size // config.num_heads if is_rescaled else config.layers[0].head_dim
    return float(config.query_scale / width**-0.5)
