"""Qwen2, which has biases on q, k and v, and Qwen3, which has norms on q and k."""

from pymlxc.packs.families.family import SLIDING_KEYS, Family, GGUFForm
from pymlxc.packs.layers import LayerConfig, attention_layers
from pymlxc.packs.settings import Settings


def _layers(text: Settings) -> list[LayerConfig]:
    slides = text.get("sliding_window") and text.flag("use_sliding_window")
    return attention_layers(text if slides else Settings({**text.values, "sliding_window": None}))


_DEFAULTS = {
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_FEATURES = SLIDING_KEYS | {"use_sliding_window"}

FAMILIES = {
    "qwen2": Family(
        _DEFAULTS,
        _FEATURES,
        read_layers=_layers,
        gguf=GGUFForm("qwen2", assumes=("head_dim",), attention_bias=True),
        qkv_bias=True,
    ),
    "qwen3": Family(
        _DEFAULTS | {"head_dim": 128},
        _FEATURES | {"attention_bias"},
        read_layers=_layers,
        gguf=GGUFForm("qwen3"),
        qk_norm=True,
    ),
}
