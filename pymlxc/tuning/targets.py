"""The layers that a list of targets selects."""

import re
from collections.abc import Collection, Sequence

_LAYER_PREFIX = re.compile(r"model\.layers\.\d+\.")


def match_targets(targets: Sequence[str], layers: Collection[str]) -> list[str]:
    """The sorted layers that the targets name. Every target has to match at least one."""
    matches = {t: [name for name in layers if f".{name}".endswith(f".{t}")] for t in targets}
    unmatched = [repr(target) for target, names in matches.items() if not names]
    if unmatched:
        raise ValueError(
            f"lora target {', '.join(unmatched)} matches no layer; "
            f"this model has {', '.join(layer_paths(layers))}"
        )
    return sorted({name for names in matches.values() for name in names})


def layer_paths(layers: Collection[str]) -> list[str]:
    """The distinct names within a layer, such as `self_attn.q_proj`, in order."""
    return sorted({_LAYER_PREFIX.sub("", name) for name in layers})
