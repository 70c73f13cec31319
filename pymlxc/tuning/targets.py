"""The layers and tensors that a run's settings select."""

import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial

from pymlxc.models.decoder import Decoder
from pymlxc.nn import SwitchLinear
from pymlxc.packs.adapters.experts import is_bare_router
from pymlxc.packs.experts import JOINED
from pymlxc.packs.layout import HEAD, LAYER_KEY, TABLE, TABLES, layer_paths
from pymlxc.tuning.settings import ALL_LINEAR, LoRASettings, are_given


def targets_for(model: Decoder, settings: LoRASettings) -> list[str]:
    """The targets that were given, or else those of the family's that the trained layers have."""
    if are_given(settings.target_keys):
        return list(settings.target_keys)
    defaults = model.config.family.default_targets
    names = _in_last_blocks(model, settings.layers, model.projections)
    return [target for target in defaults if any(_is_target(target, name) for name in names)]


def adapted_layers(model: Decoder, settings: LoRASettings) -> list[str]:
    """The sorted layers for a new adapter. A tied head goes by the name of its table."""
    targets, stacks = targets_for(model, settings), expert_stacks(model)
    plain, form = [*model.projections, *TABLES], model.config.family.experts
    # A target reaches the experts only if it fits nothing else, as `experts.down_proj` does.
    spare = {target for target in targets if not any(_is_target(target, name) for name in plain)}

    def fits(target: str, name: str) -> bool:
        if name not in stacks:
            return _is_target(target, name)
        stem, _, part = name.replace(form.stacks, form.module).rpartition(".")
        joined = next(whole for whole in JOINED if part in JOINED[whole])
        spellings = name, stem, f"{stem}.{part}", f"{stem}.{joined}"
        return target in spare and any(_is_target(target, each) for each in spellings)

    chosen = _matching("lora target", targets, [*plain, *stacks], fits)
    # The table and the head are in no block, so they stay if they were named.
    kept = [*_in_last_blocks(model, settings.layers, chosen), *chosen.intersection(TABLES)]
    _matching("lora target", targets, kept, fits)
    return sorted({_shared(model, name) for name in _unfrozen(model, settings.freeze, kept)})


def check_frozen(model: Decoder, settings: LoRASettings) -> None:
    """Report names to freeze that a new adapter would disobey, or that take nothing out of it."""
    targeted = adapted_layers(model, replace(settings, freeze=[]))
    has_rows = settings.add_tokens or settings.train_tokens
    for pattern in settings.freeze:
        if has_rows and any(_is_part(model, pattern, f"{name}.weight") for name in TABLES):
            raise ValueError(f"the rows of tokens cannot be trained while {pattern} is frozen")
        if not any(_is_part(model, pattern, name) for name in targeted):
            warnings.warn(
                f"freezing {pattern} has no effect: an adapter changes only its targets, which are "
                f"{', '.join(layer_paths(targeted))}",
                stacklevel=2,
            )


def expert_stacks(model: Decoder) -> dict[str, SwitchLinear]:
    """The model's stacks of experts, by name."""
    return {name: site for name, site in model.sites().items() if isinstance(site, SwitchLinear)}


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
    is_part = partial(_is_part, model)
    frozen = _matching("the name to freeze", patterns, {*model.parameters(), *names}, is_part)
    if not (left := [name for name in names if name not in frozen]):
        raise ValueError("everything is frozen, so nothing is left to train")
    return left


def _is_part(model: Decoder, pattern: str, name: str) -> bool:
    spellings = {name, name.replace(TABLE, HEAD) if _shared(model, HEAD) == TABLE else name}
    return any(fnmatchcase(f".{each}.", f"*.{pattern}.*") for each in spellings)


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
    if target == ALL_LINEAR:
        return name not in TABLES and not is_bare_router(name)
    return f".{name}".endswith(f".{target}")


def _shared(model: Decoder, name: str) -> str:
    return TABLE if name == HEAD and model.tables()[1] is None else name
