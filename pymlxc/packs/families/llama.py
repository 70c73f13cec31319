"""Llama, and the families that differ from it in a few facts."""

from dataclasses import replace

from pymlxc.packs.families.family import SLIDING_KEYS, Family, GGUFForm, LayerNorms
from pymlxc.packs.layers import FULL, SLIDING, LayerConfig, attention_layers, layer_kinds
from pymlxc.packs.settings import Settings

GGUF = GGUFForm(
    "llama",
    rope_types=(*GGUFForm.rope_types, "llama3"),
    attention_bias=True,
    rotates_neighbours=True,
)
DEFAULTS = {"vocab_size": 32000, "max_position_embeddings": 2048}
_BIASES = frozenset({"attention_bias", "mlp_bias"})
_MULTIPLIERS = {
    "attention_multiplier",
    "embedding_multiplier",
    "logits_scaling",
    "residual_multiplier",
}
_SMOLLM3 = {
    "vocab_size": 128256,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
}
_OLMO3 = {
    "vocab_size": 50304,
    "rms_norm_eps": 1e-5,
    "sliding_window": 4096,
    "sliding_window_pattern": 4,
    "rope_theta": 5e5,
    "rope_local_base_freq": 5e5,
}


def _smollm3_layers(text: Settings) -> list[LayerConfig]:
    count = len(layer_kinds(text))
    interval = text.integer("no_rope_layer_interval", 4)
    # Despite the key's name, 1 marks a layer that has rotary positions.
    rotates = text.integers("no_rope_layers") or [(i + 1) % interval for i in range(count)]
    if len(rotates) < count:
        raise text.unsupported("no_rope_layers", f"give 0 or 1 for {count} layers")
    slides = text.get("sliding_window") and text.flag("use_sliding_window")
    kinds = [SLIDING if slides and not turns else FULL for turns in rotates[:count]]
    layers = attention_layers(text.changed(layer_types=text.get("layer_types", kinds)))
    return [replace(layer, rotates=bool(rotates[i])) for i, layer in enumerate(layers)]


FAMILIES = {
    "llama": Family(DEFAULTS, _BIASES, gguf=GGUF),
    "granite": Family(
        DEFAULTS | {"attention_multiplier": 1.0},
        _BIASES | _MULTIPLIERS,
        gguf=replace(GGUF, architecture="granite", multipliers=True),
    ),
    "smollm3": Family(
        _SMOLLM3,
        _BIASES | SLIDING_KEYS | {"no_rope_layers", "use_sliding_window"},
        read_layers=_smollm3_layers,
        gguf=GGUFForm("smollm3", assumes=("no_rope_layers", "mlp_bias"), rotates_neighbours=True),
    ),
    "olmo3": Family(
        DEFAULTS | _OLMO3,
        SLIDING_KEYS | {"attention_bias"},
        gguf=GGUFForm(
            "olmo2",
            norm_names=(
                ("post_attention_layernorm", "post_attention_norm"),
                ("post_feedforward_layernorm", "post_ffw_norm"),
            ),
            assumes=("head_dim", "lm_head", "the sliding layers' rope_theta"),
            sliding_window=True,
            plain_sliding_rope=True,
        ),
        qk_norm=True,
        qk_norm_spans_heads=True,
        norms=LayerNorms("", "post_attention_layernorm", "", "post_feedforward_layernorm"),
    ),
}
