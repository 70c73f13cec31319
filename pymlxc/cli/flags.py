"""Flags made from the declarations of settings, and those that say which model to load."""

from __future__ import annotations

import argparse
import os
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from pymlxc.common.checks import PATH, SWITCH, Kind
from pymlxc.common.settings import Setting, declared, keywords_for

if TYPE_CHECKING:
    from pymlxc.model import Model


def of_kind(kind: Kind) -> Callable[[str], Any]:
    """The argparse type that reads and checks a value."""

    def convert(text: str) -> Any:
        with suppress(ValueError, OverflowError):
            if kind.parse is not None and kind.accepts(value := kind.parse(text)):
                return value
        raise argparse.ArgumentTypeError(f"expected {kind.expected}, got {text!r}")

    return path if kind is PATH else str if kind.choices else convert


class _Given(argparse.Action):
    """Stores a value, and notes that it was given, which one equal to the default cannot show."""

    def __call__(self, _: Any, args: argparse.Namespace, value: Any, flag: Any = None) -> None:
        setattr(args, self.dest, self.const if self.nargs == 0 else value)
        args.given = {*getattr(args, "given", ()), self.dest}


def add_settings(group: argparse._ArgumentGroup, config: type, *without: type) -> None:
    """Add the flag of each setting in a config class, but for those of the classes `without`."""
    flags = {name: setting.flag for _, name, setting in declared(config) if setting.flag}
    inherited = {name for other in without for _, name, _ in declared(other)}
    rivals: dict[str, Any] = defaultdict(group.add_mutually_exclusive_group, {"": group})
    for _, name, setting in declared(config):
        if setting.flag and name not in inherited:
            text = re.sub("`(.*?)`", lambda quoted: flags.get(quoted[1], quoted[1]), setting.help)
            rivals[setting.one_of].add_argument(setting.flag, dest=name, **_form(setting, text))


def add_opposite(parser: argparse.ArgumentParser, switch: argparse.Action) -> None:
    """Add `--no-x` for `--x`, or the reverse. It gives the default, so the help page omits it."""
    name = switch.option_strings[0].removeprefix("--")
    parser.add_argument(
        f"--{name.removeprefix('no-')}" if name.startswith("no-") else f"--no-{name}",
        dest=switch.dest,
        action=_Given,
        nargs=0,
        const=switch.default,
        default=switch.default,
        help=argparse.SUPPRESS,
    )


def _form(setting: Setting, text: str) -> dict[str, Any]:
    kind = setting.cli_kind or setting.kind
    default = setting.default if setting.cli_default is None else setting.cli_default
    if kind is SWITCH:
        action = {None: argparse.BooleanOptionalAction, True: "store_false", False: "store_true"}
        return {"action": action[default], "help": f"do not {text}" if default else text}
    form: dict[str, Any] = {"action": "append" if kind.item else _Given}
    kind = kind.item or kind
    # argparse cannot tell a flag that is given its default from one that is left out.
    if setting.one_of or setting.required:
        default, text = None, f"{text} (default: {default})" if default else text
    return form | {
        "type": of_kind(kind),
        "metavar": kind.metavar,
        "choices": kind.choices,
        "default": default if setting.unit == 1 else default // setting.unit,
        "required": setting.required,
        "help": text.replace("%", "%%"),
    }


def values(args: argparse.Namespace, config: type) -> dict[str, Any]:
    """The keywords for a config class, from the flags of `add_settings`."""
    found = {
        name: value if setting.unit == 1 else value * setting.unit
        for _, name, setting in declared(config)
        if setting.flag and (value := getattr(args, name)) is not None
    }
    return keywords_for(config, found)


def path(text: str) -> str:
    """A path. An unset shell variable gives an empty one, which must not pass."""
    if not text:
        raise argparse.ArgumentTypeError("expected a path, got an empty one")
    return os.path.expanduser(text)


def add_source_model(group: argparse._ActionsContainer, implied: bool = True) -> None:
    """Add `--model`. If it is `implied`, `recipe.complete` takes it from `--adapter`."""
    text = "a folder, GGUF file or Hugging Face name"
    text += " (default: the one that --adapter names)" if implied else ""
    group.add_argument(
        "--model", action=_Given, type=path, required=not implied, metavar="M", help=text
    )
    group.set_defaults(model_is_implied=implied)


def add_device(group: argparse._ActionsContainer) -> None:
    """Add `--device`."""
    group.add_argument(
        "--device", choices=["cpu", "gpu"], help="where to run (default: the GPU if there is one)"
    )


def add_model_flags(
    parser: argparse.ArgumentParser,
    adapter_help: str = "a LoRA adapter to apply to the model",
    generates: bool = False,
) -> None:
    """Add the flags that `load_model_from` reads."""
    group = parser.add_argument_group("model")
    add_source_model(group)
    group.add_argument("--adapter", type=path, metavar="DIR", help=adapter_help)
    add_device(group)
    parser.set_defaults(context_length=0)
    if generates:
        group.add_argument(
            "--context-length",
            type=int,
            metavar="N",
            help="generate from only the latest N positions (default: all)",
        )


def load_model_from(args: argparse.Namespace) -> Model:
    """Load the model that the flags of `add_model_flags` name."""
    from pymlxc.model import load_model

    return load_model(
        args.model,
        adapter_path=args.adapter or "",
        device=args.device or "",
        context_length=args.context_length,
    )
