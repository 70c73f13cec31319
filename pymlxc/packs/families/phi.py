"""Phi-3 and Phi-4, which hold q, k and v in one projection, and the gate and up in another."""

from pymlxc.packs.families.family import SLIDING_KEYS, Family, GGUFForm
from pymlxc.packs.layers import LayerConfig, alike_layers
from pymlxc.packs.rope import ORIGINAL_LENGTH
from pymlxc.packs.settings import Settings

_DEFAULTS = {
    "vocab_size": 32064,
    "max_position_embeddings": 4096,
    ORIGINAL_LENGTH: 4096,
    "rms_norm_eps": 1e-5,
}


def _layers(text: Settings) -> list[LayerConfig]:
    key = "rope_scaling" if text.get("rope_scaling") else "rope_parameters"
    rope = text.section(key)
    if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # its earlier names
        text = text.changed(**{key: rope.changed(rope_type="longrope").values})
    return alike_layers(text)


FAMILIES = {
    "phi3": Family(
        _DEFAULTS,
        SLIDING_KEYS,
        refused=frozenset({"resid_pdrop"}),
        read_layers=_layers,
        default_targets=("qkv_proj",),
        gguf=GGUFForm("phi3", rope_types=("default", "longrope"), assumes=("head_dim",)),
        partial_rotary=True,
        joined_projections=True,
    )
}
