"""Mistral, a Llama with a sliding window, and Ministral 3, whose queries grow with position."""

from dataclasses import replace

from pymlxc.packs.families import llama
from pymlxc.packs.families.family import SLIDING_KEYS, Family
from pymlxc.packs.layers import LayerConfig, alike_layers
from pymlxc.packs.rope import ORIGINAL_LENGTH
from pymlxc.packs.settings import Settings

_GROWTH = "llama_4_scaling_beta"
_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
_MINISTRAL3 = {
    "vocab_size": 131072,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "type": "yarn",
        "rope_theta": 1e6,
        "factor": 16.0,
        ORIGINAL_LENGTH: 16384,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        _GROWTH: 0.1,
    },
}


def _ministral3_layers(text: Settings) -> list[LayerConfig]:
    key = "rope_scaling" if text.get("rope_scaling") else "rope_parameters"
    rope = text.section(key)
    period = rope.integer(ORIGINAL_LENGTH, text.integer("max_position_embeddings"))
    others = rope.changed(**{_GROWTH: None, "max_position_embeddings": None})
    growth = rope.optional(_GROWTH)
    return [
        replace(layer, query_growth=(growth, layer.rope.original_length or period))
        for layer in alike_layers(text.changed(**{key: others.values}))
    ]


FAMILIES = {
    "mistral": Family(llama.DEFAULTS | _MISTRAL, SLIDING_KEYS, gguf=llama.GGUF),
    "ministral3": Family(
        _MINISTRAL3,
        SLIDING_KEYS,
        read_layers=_ministral3_layers,
        gguf=replace(llama.GGUF, architecture="mistral3", tunes_yarn=True),
    ),
}
