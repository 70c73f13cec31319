"""The layers that a list of targets selects."""

import re
from collections.abc import Collection, Sequence

from pymlxc.models.decoder import Decoder
from pymlxc.tuning.settings import ALL_LINEAR, LoRASettings, are_given

_LAYER_PREFIX = re.compile(r"model\.layers\.\d+\.")


def targets_for(model: Decoder, settings: LoRASettings) -> list[str]:
    """The targets that were given, or else those of the family's that this model has."""
    if are_given(settings.target_keys):
        return list(settings.target_keys)
    return [t for t in model.config.family.default_targets if _named(t, model.projections)]


def match_targets(targets: Sequence[str], layers: Collection[str]) -> list[str]:
    """The sorted layers that the targets name. Every target has to match at least one."""
    matches = {target: _named(target, layers) for target in targets}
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


def _named(target: str, layers: Collection[str]) -> list[str]:
    return [name for name in layers if target == ALL_LINEAR or f".{name}".endswith(f".{target}")]
