"""The keys that a training command takes from a file: its settings, its model and its data."""

import difflib
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from numbers import Integral
from typing import Any

from pymlxc.api.config import RunConfig
from pymlxc.api.distill import DistillConfig
from pymlxc.api.grpo import GRPOConfig
from pymlxc.api.preference import DPOConfig, KTOConfig
from pymlxc.api.sft import SFTConfig
from pymlxc.common.checks import COUNT, PATH, SWITCH, Kind, list_of, one_of
from pymlxc.common.settings import Setting, declared
from pymlxc.train.data.settings import read_columns, read_valid
from pymlxc.train.methods.preference.settings import COMMAND_RATE, PreferenceSettings
from pymlxc.train.methods.presets import PRESET
from pymlxc.tuning.settings import LoRASettings

Values = dict[str, Any]

#: Each training command, with its config.
CONFIGS: dict[str, type[RunConfig]] = {
    kind.command: kind for kind in (SFTConfig, DPOConfig, KTOConfig, DistillConfig, GRPOConfig)
}
COMMAND = one_of(*CONFIGS)


def _is_place(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and bool(os.fspath(value))


TEXT = Kind("a text that is not empty", str | os.PathLike, bool)
_TEXTS = list_of("files or names", _is_place, item=TEXT)
_VALID = Kind(
    "files, or a share of the data such as 0.05",
    float | list,
    lambda value: 0 < value < 1 if isinstance(value, float) else _TEXTS.accepts(value),
    read_valid,
    item=TEXT,
)
_COLUMNS = Kind(
    "a table such as {response: sql}",
    Mapping,
    lambda table: all(table) and all(isinstance(text, str) for text in (*table, *table.values())),
    read_columns,
)
# What the library takes as arguments, and not in a config.
_INPUTS = {
    "model": TEXT,
    "adapter": TEXT,
    "device": one_of("cpu", "gpu"),
    "data": _TEXTS,
    "valid": _VALID,
    "columns": _COLUMNS,
    "encoding": TEXT,
    "as_chat": SWITCH,
    "preset": PRESET,
}
_OWN_INPUTS = {
    "distill": {"teacher": TEXT, "teacher_adapter": TEXT},
    "grpo": {"reward": _TEXTS, "context_length": COUNT},
}
_SECTIONS = ("lora", "adamw", "batch")
_SWITCH_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@cache
def keys_of(command: str) -> dict[str, Setting]:
    """Each key by its field's name, with the command's own defaults in `cli_default`."""
    settings = [each[1:] for kind in (LoRASettings, CONFIGS[command]) for each in declared(kind)]
    # Of the two fields that are called learning_rate, the one with the flag counts.
    found = dict(sorted(settings, key=lambda each: bool(each[1].flag)))
    found.pop("reward_funcs", None)
    if command == "train":
        del found["loss"]  # a function
    if issubclass(CONFIGS[command], PreferenceSettings):
        found["learning_rate"] = replace(found["learning_rate"], cli_default=COMMAND_RATE)
    taken = {setting.flag for setting in found.values()}
    for name, kind in (_INPUTS | _OWN_INPUTS.get(command, {})).items():
        if (flag := f"--{name.replace('_', '-')}") not in taken:
            found[name] = Setting(None, kind, flag)
    return found


@cache
def spellings(command: str) -> dict[str, str]:
    """The field that each key means. A key is a field's name or its flag's."""
    keys = keys_of(command)
    by_flag = {normal(setting.flag): name for name, setting in keys.items() if setting.flag}
    return by_flag | {name: name for name in keys} | {"lambda": "lambda_"}


def normal(key: object) -> str:
    return str(key).strip().removeprefix("--").replace("-", "_")


def flattened(written: Mapping[Any, Any]) -> Iterator[tuple[Any, Any]]:
    """The keys and values, those of the tables that a config in Python nests among them."""
    for key, value in written.items():
        yield from (
            value.items() if key in _SECTIONS and isinstance(value, Mapping) else [(key, value)]
        )


def checked_values(command: str, written: Mapping[Any, Any]) -> Values:
    """A file's keys and values as the command's fields. None stands for a key that is left out."""
    keys, names = keys_of(command), spellings(command)
    values: Values = {}
    seen: dict[str, str] = {}
    for key, value in flattened(written):
        if (name := names.get(normal(key))) is None:
            raise ValueError(unknown_key(command, key))
        if value is None:
            continue
        setting = keys[name]
        value = as_kind(key, value, setting)
        if normal(key) != name:  # the flag's name, and so the flag's meaning
            if setting.default is True:
                value = not value
            elif setting.unit > 1:
                value *= setting.unit
        if setting.one_of and not value:
            continue
        if (group := setting.one_of or name) in seen:
            raise ValueError(f"{seen[group]} and {key} set the same thing; keep one of them")
        seen[group], values[name] = key, value
    return values


def as_kind(key: str, value: Any, setting: Setting) -> Any:
    """The value, checked. A text is read as the flag would read it, so `1e-5` is a number."""
    kind = setting.cli_kind or setting.kind
    value = _read(value, kind)
    if isinstance(value, Mapping) and kind is not _COLUMNS:
        raise ValueError(f"{key} must be {kind.expected}, not a table")
    if value != setting.default or type(value) is not type(setting.default):
        try:
            kind.check(key, value)
        except TypeError as error:
            raise ValueError(str(error)) from None
    return value


def _read(value: Any, kind: Kind) -> Any:
    if isinstance(value, os.PathLike) and not kind.item:
        return os.fspath(value)
    if type(value) is int and not isinstance(value, kind.types) and isinstance("", kind.types):
        value = str(value)  # a name that is all digits
    if isinstance(value, str):
        value = _parsed(value, kind)
    if (
        kind.item
        and not isinstance(value, Mapping)
        and not (kind is _VALID and type(value) is float)
    ):
        items = value if isinstance(value, list | tuple) else [value]
        return [_read(item, kind.item) for item in items]
    if kind is _COLUMNS and isinstance(value, Mapping):
        return {key: "" if column is None else column for key, column in value.items()}
    if kind.types is Integral and isinstance(value, float) and value.is_integer():
        return int(value)
    if kind.parse is float and type(value) is int:
        return float(str(value))  # which is infinite, where float() of a huge number raises
    return list(value) if isinstance(value, tuple) else value


def _parsed(text: str, kind: Kind) -> Any:
    if kind is SWITCH:
        return _SWITCH_WORDS.get(text.strip().lower(), text)
    if kind is PATH or kind is TEXT:
        return os.path.expanduser(text)
    for parse in filter(None, (kind.parse, float if kind.types is Integral else None)):
        with suppress(ValueError, OverflowError):
            return parse(text)
    return text


def unknown_key(command: str, key: object, more: Iterable[str] = ()) -> str:
    """Why a key is refused, and which of ours or of `more` may have been meant."""
    if others := [other for other in CONFIGS if normal(key) in spellings(other)]:
        return f"{key} is a setting of {' and '.join(others)}, not of {command}"
    close = difflib.get_close_matches(normal(key).lower(), [*spellings(command), *more], n=1)
    hint = f"did you mean {close[0]}?" if close else f"see pymlxc {command} --help"
    return f"unknown key {str(key)[:60]!r}; {hint}"


def flag_of(command: str, name: str) -> str:
    """What a message calls a setting."""
    return keys_of(command)[name].flag or name
