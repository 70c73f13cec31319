"""Flag types, and the flags that say which model to load."""

from __future__ import annotations

import argparse
import math
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from pymlxc.model import Model

_Number = TypeVar("_Number", int, float)


def _number(
    parse: Callable[[str], _Number], expected: str, accepts: Callable[[float], bool]
) -> Callable[[str], _Number]:
    def convert(text: str) -> _Number:
        try:
            value = parse(text)
            if math.isfinite(value) and accepts(value):
                return value
        except (ValueError, OverflowError):
            pass
        raise argparse.ArgumentTypeError(f"expected {expected}, got {text!r}")

    return convert


positive_int = _number(int, "a whole number above 0", lambda value: value > 0)
non_negative_int = _number(int, "a whole number, 0 or more", lambda value: value >= 0)
finite_float = _number(float, "a number", lambda value: True)
positive_float = _number(float, "a number above 0", lambda value: value > 0)
non_negative_float = _number(float, "a number, 0 or more", lambda value: value >= 0)
fraction = _number(float, "a number from 0 to 1", lambda value: 0 <= value <= 1)


def path(text: str) -> str:
    """A path. An unset shell variable gives an empty one, which must not pass."""
    if not text:
        raise argparse.ArgumentTypeError("expected a path, got an empty one")
    return os.path.expanduser(text)


def name_list(text: str) -> list[str]:
    """Names separated by commas."""
    names = [name.strip() for name in text.split(",") if name.strip()]
    if not names:
        raise argparse.ArgumentTypeError(f"expected names separated by commas, got {text!r}")
    return names


def add_model_flags(
    parser: argparse.ArgumentParser, adapter_help: str = "a LoRA adapter to apply to the model"
) -> None:
    """Add `--model`, `--adapter` and `--device`, which `load_model_from` reads."""
    group = parser.add_argument_group("model")
    group.add_argument(
        "--model", required=True, metavar="M", help="a model folder or a Hugging Face name"
    )
    group.add_argument("--adapter", type=path, metavar="DIR", help=adapter_help)
    group.add_argument(
        "--device", choices=["cpu", "gpu"], help="where to run (default: the GPU if there is one)"
    )


def load_model_from(args: argparse.Namespace) -> Model:
    """Load the model that the flags of `add_model_flags` name."""
    return open_model(args.model, args.adapter, args.device)


def open_model(name: str, adapter: str | None, device: str | None) -> Model:
    """Load a model, leaving what the user did not give to the library's defaults."""
    from pymlxc.model import load_model

    given = {"adapter_path": adapter, "device": device}
    return load_model(name, **{key: value for key, value in given.items() if value is not None})
