"""llama.cpp's names for tensors, and transformers'."""

import re
from collections.abc import Iterable

from pymlxc.packs.families.family import Family, GGUFForm
from pymlxc.packs.layout import HEAD, TABLE, listed

ROPE_FACTORS = "rope_freqs.weight"
_NAME = re.compile(r"(blk\.(?P<layer>\d+)\.)?(?P<module>\w+)\.(?P<part>weight|bias)")
_OUTER = {"token_embd": TABLE, "output_norm": "model.norm", "output": HEAD}
_VISION = ("v.", "mm.")
_PARTS = ("gate", "up", "down")


def canonical_names(stored: Iterable[str], family: Family, form: GGUFForm) -> dict[str, str]:
    """Our name for each tensor of the text model. One that has none raises."""
    inner = {
        "attn_norm": family.norms.before_mixer,
        "attn_output": "self_attn.o_proj",
        "ffn_gate_inp": family.experts.router,
        **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
        **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
        **{f"ffn_{part}": f"mlp.{part}_proj" for part in _PARTS},
        **{f"ffn_{part}_exps": f"{family.experts.stacks}.{part}_proj" for part in _PARTS},
        **{theirs: ours for ours, theirs in form.norm_names},
    }
    names, unknown = {}, []
    for name in stored:
        found = _NAME.fullmatch(name)
        if found and found["layer"] and found["module"] in inner:
            names[name] = f"model.layers.{found['layer']}.{inner[found['module']]}.{found['part']}"
        elif found and not found["layer"] and found["module"] in _OUTER:
            names[name] = f"{_OUTER[found['module']]}.{found['part']}"
        elif name != ROPE_FACTORS and not name.startswith(_VISION):
            unknown.append(name)
    if unknown:
        raise ValueError(
            f"a {form.architecture} model has no use for the tensors {listed(unknown)}"
        )
    return names
