"""The one declaration of a setting. Its check, flag, doc row and part in a resume follow from it.

    warmup_steps: int = Setting(0, flag="--warmup", resume=True).means("steps of rising rate")

A module that declares settings imports no native code, so that `--help` stays fast.
"""

from collections.abc import Iterator, Mapping
from dataclasses import Field, dataclass, field, fields, is_dataclass, replace
from typing import Any, TypeVar

from pymlxc.common.checks import AMOUNT, COUNT, PATH, SWITCH, Kind

Config = TypeVar("Config", bound=Any)
_USUAL = Kind("that of the default's type", object)
_USUAL_KINDS = {bool: SWITCH, int: COUNT, float: AMOUNT, str: PATH}


@dataclass(frozen=True)
class Setting:
    """All that is known of one field of a config."""

    default: Any
    kind: Kind = _USUAL
    flag: str = ""
    cli_default: Any = None  # where the command line's differs
    cli_kind: Kind | None = None  # where it allows less
    required: bool = False  # on the command line
    one_of: str = ""  # flags with the same word here exclude each other
    unit: int = 1  # how many of the field's units make one of the flag's
    zero_is_default: bool = False  # as in Go
    resume: bool = False  # whether a resume is refused when it has changed
    tags: Mapping[str, Any] = field(default_factory=dict)  # those of `records`
    help: str = ""

    def means(self, help: str) -> Any:
        """The dataclass field. `help` is a phrase, with other fields' names in backticks."""
        kind = _USUAL_KINDS[type(self.default)] if self.kind is _USUAL else self.kind
        metadata = {**self.tags, "setting": replace(self, kind=kind, help=help)}
        if isinstance(self.default, list):
            return field(default_factory=self.default.copy, metadata=metadata)
        return field(default=self.default, metadata=metadata)

    def __set_name__(self, owner: type, name: str) -> None:
        raise TypeError(f"the setting {name} needs its help; add .means(...)")


def declared(config: Any) -> Iterator[tuple[Any, str, Setting]]:
    """Each setting of a config or its class, with its holder: that, or a config nested in it."""
    for each in fields(config):
        if "setting" in each.metadata:
            yield config, each.name, each.metadata["setting"]
        elif kind := _nested(each):
            yield from declared(kind if isinstance(config, type) else getattr(config, each.name))


def _nested(each: Field[Any]) -> Any:
    """The class of the config that a field holds, if its factory is that or a `partial` of it."""
    kind = getattr(each.default_factory, "func", each.default_factory)
    return kind if is_dataclass(kind) else None


def check_settings(config: Any) -> None:
    """Raise if a setting is out of range, or a switch is neither on nor off, at any depth."""
    for each in fields(config):
        value = getattr(config, each.name)
        if it := each.metadata.get("setting"):
            unset = it.zero_is_default and isinstance(value, int | float) and value == 0
            if not (unset or value is it.default):
                it.kind.check(each.name, value)
        elif isinstance(each.default, bool):
            SWITCH.check(each.name, value)
        elif _nested(each) and is_dataclass(value):
            check_settings(value)


def zero_defaults(config: Any) -> dict[str, Any]:
    """The default that each of Go's zeros in a config stands for, by name."""
    return {
        each.name: it.default
        for each in fields(config)
        if (it := each.metadata.get("setting"))
        and it.zero_is_default
        and not getattr(config, each.name)
    }


def without_zeros(config: Config) -> Config:
    """The config, or if it has any of Go's zeros, a copy with the defaults that they stand for."""
    defaults = zero_defaults(config)
    return replace(config, **defaults) if defaults else config


def resume_identity(config: Any) -> dict[str, Any]:
    """The settings that shape a run, by name."""
    return {name: getattr(holder, name) for holder, name, it in declared(config) if it.resume}


def as_declared_now(saved: Mapping[str, Any], config: Any) -> dict[str, Any]:
    """A saved `resume_identity`, with the default for each zero and each setting added since."""
    result = dict(saved)
    for _, name, it in declared(config):
        if it.resume and (name not in saved or (it.zero_is_default and not saved[name])):
            result[name] = it.default
    return result


def keywords_for(kind: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """A config class's keywords. A value goes to a nested config before the one that holds it."""
    nested: list[Any] = list(filter(_nested, fields(kind)))
    found: dict[str, Any] = {}
    for each in nested:
        found[each.name] = each.default_factory(**(own := keywords_for(_nested(each), values)))
        values = {key: value for key, value in values.items() if key not in own}
    return found | {f.name: values[f.name] for f in fields(kind) if f.name in values}
