"""The layers and tensors that a run's settings select."""

from collections.abc import Callable, Collection, Sequence
from fnmatch import fnmatchcase

from pymlxc.models.decoder import Decoder
from pymlxc.packs.layout import HEAD, LAYER_KEY, TABLE, TABLES, layer_paths
from pymlxc.tuning.settings import ALL_LINEAR, LoRASettings, are_given


def targets_for(model: Decoder, settings: LoRASettings) -> list[str]:
    """The targets that were given, or else those of the family's that this model has."""
    if are_given(settings.target_keys):
        return list(settings.target_keys)
    defaults = model.config.family.default_targets
    return [t for t in defaults if any(_is_target(t, name) for name in model.projections)]


def adapted_layers(model: Decoder, settings: LoRASettings) -> list[str]:
    """The sorted layers for a new adapter. A tied head goes by the name of its table."""
    targets, names = targets_for(model, settings), [*model.projections, *TABLES]
    chosen = _matching("lora target", targets, names, _is_target)
    # The table and the head are in no block, so they stay if they were named.
    kept = [*_in_last_blocks(model, settings.layers, chosen), *chosen.intersection(TABLES)]
    _matching("lora target", targets, kept, _is_target)
    return sorted({_shared(model, name) for name in _unfrozen(model, settings.freeze, kept)})


def trained_tensors(model: Decoder, settings: LoRASettings) -> list[str]:
    """The tensors that full fine-tuning changes, in the model's order."""
    names = list(model.parameters())
    if settings.layers:
        names = _in_last_blocks(model, settings.layers, names)
    return _unfrozen(model, settings.freeze, names)


def _in_last_blocks(model: Decoder, count: int, names: Collection[str]) -> list[str]:
    depth = model.num_layers()
    if count > depth:
        raise ValueError(f"cannot train the last {count} layers of a model that has {depth}")
    keys = filter(None, map(LAYER_KEY.fullmatch, names))
    return [key[0] for key in keys if int(key["index"]) >= depth - (count or depth)]


def _unfrozen(model: Decoder, patterns: Sequence[str], names: Collection[str]) -> list[str]:
    def is_part(pattern: str, name: str) -> bool:
        spellings = {name, name.replace(TABLE, HEAD) if _shared(model, HEAD) == TABLE else name}
        return any(fnmatchcase(f".{each}.", f"*.{pattern}.*") for each in spellings)

    frozen = _matching("the name to freeze", patterns, {*model.parameters(), *names}, is_part)
    if not (left := [name for name in names if name not in frozen]):
        raise ValueError("everything is frozen, so nothing is left to train")
    return left


def _matching(
    what: str, patterns: Sequence[str], names: Collection[str], fits: Callable[[str, str], bool]
) -> set[str]:
    """The names that fit any pattern. Every pattern has to match at least one."""
    matches = {pattern: [name for name in names if fits(pattern, name)] for pattern in patterns}
    if unmatched := [repr(pattern) for pattern, found in matches.items() if not found]:
        raise ValueError(
            f"{what} {', '.join(unmatched)} matches no layer; "
            f"there are {', '.join(layer_paths(names))}"
        )
    return {name for found in matches.values() for name in found}


def _is_target(target: str, name: str) -> bool:
    return name not in TABLES if target == ALL_LINEAR else f".{name}".endswith(f".{target}")


def _shared(model: Decoder, name: str) -> str:
    return TABLE if name == HEAD and model.tables()[1] is None else name
