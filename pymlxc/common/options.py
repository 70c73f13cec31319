"""Go's functional options (`with_adapter_path(p)`) and their keyword forms (`adapter_path=p`)."""

import copy
import difflib
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, replace
from enum import Enum
from typing import TYPE_CHECKING, Any, TypeVar

from pymlxc.common.checks import check_type
from pymlxc.common.settings import check_settings

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Config = TypeVar("Config", bound="DataclassInstance")
Choice = TypeVar("Choice", bound=Enum)


def apply_options(
    config: Config,
    options: Iterable[Callable[[Config], None] | None] = (),
    keywords: Mapping[str, Any] | None = None,
) -> Config:
    """Return a copy of the dataclass `config` changed by `options` in order, then by `keywords`.

    An option is a function that sets fields of the config it is given. The result passes through
    the dataclass's constructor, so its `__post_init__` checks see the final values.
    """
    changed = copy.copy(config)
    for option in options:
        if option is None:
            continue
        if not callable(option):
            raise TypeError(f"expected an option made by a with_... function, got {option!r}")
        option(changed)

    names = [field.name for field in fields(config) if field.init]
    names += getattr(config, "shortcuts", ())
    for name in keywords or ():
        if name not in names:
            close = difflib.get_close_matches(name, names, n=1, cutoff=0.7)
            hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(names)}"
            raise TypeError(f"unknown option {name!r}; {hint}")
    changed = replace(changed, **(keywords or {}))
    check_settings(changed)
    return changed


def configured(kind: type[Config], given: Config | None, keywords: Mapping[str, Any]) -> Config:
    """A copy of the caller's config, or else the default one, changed by `keywords`."""
    config = kind() if given is None else given
    check_type("the config", config, kind, "its fields may also be given as keywords")
    return apply_options(config, keywords=keywords)


def option(**values: Any) -> Callable[[Any], None]:
    """Make the option that sets the given fields: the body of every `with_...` function."""

    def apply(config: Any) -> None:
        for name, value in values.items():
            if not hasattr(config, name):
                raise TypeError(f"the option {name!r} does not apply to {type(config).__name__}")
            setattr(config, name, value)

    return apply


def choice(kind: type[Choice], value: Choice | str, what: str) -> Choice:
    """The enum's member that `value` is or names, in any case, with `-` or a space for `_`."""
    name = re.sub("[- ]", "_", str(value).strip().lower())
    try:
        return value if isinstance(value, kind) else kind(name)
    except ValueError:
        choices = ", ".join(member.value for member in kind)
        raise ValueError(f"unknown {what} {value!r}; choose from {choices}") from None
