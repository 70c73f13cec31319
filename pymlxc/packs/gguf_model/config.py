"""The config.json of a GGUF model: what llama.cpp would run, in transformers' words."""

import json
from pathlib import Path
from typing import Any

from pymlxc.common.records import errors_about, read_json
from pymlxc.packs.gguf_info import nominal_type
from pymlxc.packs.gguf_model import blocks
from pymlxc.packs.gguf_model.architectures import architecture_of
from pymlxc.packs.gguf_model.delta_inputs import open_regrouped
from pymlxc.packs.gguf_model.file import GGUFFile
from pymlxc.packs.gguf_model.keys import Keys
from pymlxc.packs.gguf_model.names import bands, canonical_names
from pymlxc.packs.gguf_model.rope import rope_config
from pymlxc.packs.gguf_model.vocabulary import token_ids
from pymlxc.packs.gguf_types import bits_and_block
from pymlxc.packs.layout import CONFIG_FILE, FUSED_ADAPTERS_KEY
from pymlxc.packs.schemes import QuantizationConfig

_SIZES = {
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
}


def gguf_config(path: Path) -> dict[str, Any]:
    """The content of config.json for a GGUF file."""
    model = open_regrouped(path)
    with errors_about(path):
        if not model.is_bare:
            config = _stated(model)
        elif (beside := path.with_name(CONFIG_FILE)).exists():
            config = read_json(beside)
        else:
            raise ValueError(
                f"it holds only weights, and needs the model's {CONFIG_FILE} beside it"
            )
        return config | _quantization(model) | _lineage(model)


def tensor_names(model: GGUFFile) -> dict[str, str]:
    """Our name for each tensor that holds weights, by the file's."""
    if model.is_bare:
        return {name: name for name in model.tensors}
    return canonical_names(
        model.tensors, architecture_of(model).family, _guessing_blocks(Keys(model))
    )


def _stated(model: GGUFFile) -> dict[str, Any]:
    kind, keys = architecture_of(model), Keys(model)
    if (table := model.tensors.get("token_embd.weight")) is None:
        raise ValueError("it has no tensor token_embd.weight")
    config: dict[str, Any] = {"model_type": kind.model_type}
    config["architectures"] = [f"{kind.class_stem}ForCausalLM"]
    config |= {ours: keys.integer(theirs) for ours, theirs in _SIZES.items()}
    heads = config["num_attention_heads"]
    head_dim = keys.integer("attention.key_length", config["hidden_size"] // heads)
    keys.must_be("attention.value_length", head_dim)
    keys.must_be("attention.causal", True)
    config |= token_ids(model) | {
        "vocab_size": table.shape[0],
        "num_hidden_layers": _guessing_blocks(keys).start,
        "intermediate_size": keys.of_layer("feed_forward_length", 0, 0)
        or keys.integer("expert_feed_forward_length"),
        "num_key_value_heads": keys.of_layer("attention.head_count_kv", 0, heads),
        "head_dim": head_dim,
        "rms_norm_eps": keys.positive("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in model.tensors,
    }
    for key, tensor in (("attention_bias", "attn_q"), ("mlp_bias", "ffn_up")):
        if key in kind.family.features:
            config[key] = f"blk.0.{tensor}.bias" in model.tensors
    config |= rope_config(keys, model, head_dim, kind.family)
    for read in kind.readers:
        config |= read(keys, kind.family, config)
    keys.check_all_read()
    return config


def _lineage(model: GGUFFile) -> dict[str, Any]:
    if (text := model.header.metadata.get(FUSED_ADAPTERS_KEY)) is None:
        return {}
    try:
        return {FUSED_ADAPTERS_KEY: json.loads(text)}
    except (TypeError, ValueError, RecursionError):
        return {FUSED_ADAPTERS_KEY: {}}  # reported where it is needed; the model itself is sound


def _guessing_blocks(keys: Keys) -> range:
    """The last blocks may only guess further tokens ahead, which we do not use."""
    count = keys.integer("block_count")
    return range(count - keys.integer("nextn_predict_layers", 0, minimum=0), count)


def _quantization(model: GGUFFile) -> dict[str, Any]:
    """The file's nominal width, then each layer that MLX holds in another form."""
    forms = {
        band.removesuffix(".weight"): form
        for name, ours in tensor_names(model).items()
        if (form := blocks.held_as(model.tensors[name]))
        for band in bands(ours)
    }
    bits, block = bits_and_block(nominal_type(model.header))
    nominal = bits if block else 0
    if not forms and not nominal:
        return {}
    usual = QuantizationConfig(blocks.GROUP_SIZE, max(nominal or 8, 2))
    others = {name: form.entry() for name, form in forms.items() if form != usual}
    return {"quantization": usual.entry() | others}
