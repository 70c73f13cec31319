"""Llama, and Mistral, which adds a sliding window."""

from pymlxc.packs.families.family import SLIDING_KEYS, Family, GGUFForm

_GGUF = GGUFForm(
    "llama",
    rope_types=(*GGUFForm.rope_types, "llama3"),
    attention_bias=True,
    rotates_neighbours=True,
)
_LLAMA = {"vocab_size": 32000, "max_position_embeddings": 2048}
_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}

FAMILIES = {
    "llama": Family(_LLAMA, frozenset({"attention_bias", "mlp_bias"}), gguf=_GGUF),
    "mistral": Family(_LLAMA | _MISTRAL, SLIDING_KEYS, gguf=_GGUF),
}
