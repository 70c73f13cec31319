"""What every command has in common: its parser, its help page and its report."""

import argparse
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from pymlxc.common.progress import say
from pymlxc.common.records import plain
from pymlxc.train.methods.mlx_lm_names import advice

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_INTERRUPTED = 130
_MISHAPS = frozenset(
    {"skipped_steps", "stopped_early", "truncated", "left_out", "padding_share", "equal", "empty"}
)


@dataclass(frozen=True)
class Report:
    """A command's result: `values` for `--json`, and `text` for people.

    Without `text`, people get one aligned line for each value. `NAME_before` shares the line of
    `NAME`. A `silent` one prints nothing.
    """

    values: Mapping[str, Any]
    text: str | None = None
    silent: bool = False
    failed: bool = False  # It is printed all the same, and the exit status is 1.

    def render(self, as_json: bool) -> str:
        if self.silent:
            return ""
        if as_json:
            return json.dumps(plain(self.values), default=str)
        if self.text is not None:
            return self.text
        shown = {
            key: f"{value / 1e9:.2f} GB"
            if key == "peak_memory" and isinstance(value, int)
            else value
            for key, value in self.values.items()
            if value is not None
        }
        for key in [key for key in shown if f"{key}_before" in shown]:
            shown[key] = f"{_readable(shown.pop(f'{key}_before'))} -> {_readable(shown[key])}"
        width = max(map(len, shown), default=0)
        return "\n".join(
            f"{key.replace('_', ' '):<{width}}  {_readable(value)}" for key, value in shown.items()
        )


class Parser(argparse.ArgumentParser):
    """Reports a usage error in one line, where argparse would print the whole usage first."""

    def error(self, message: str) -> NoReturn:
        self.exit(EXIT_BAD_INPUT, f"{self.prog}: error: {message} (see {self.prog} --help)\n")

    def parse_known_args(self, *args: Any, **keywords: Any) -> Any:
        """Refuse an unknown flag here, so that the error points to its own command's help."""
        parsed, unknown = super().parse_known_args(*args, **keywords)
        if unknown:
            self.error(f"unrecognized arguments: {' '.join(unknown)}{self._in_place_of(unknown)}")
        return parsed, unknown

    def _in_place_of(self, words: list[str]) -> str:
        """Our names for those of the words that are mlx-lm's flags."""
        trains, known = self.get_default("resume") is not None, self._option_string_actions
        hints = {word: advice(word, trains) for word in words if word.startswith("--")}
        return "".join(
            f"; for mlx-lm's {word.partition('=')[0]}, {hint}"
            for word, hint in hints.items()
            if hint and (trains or hint.split()[-1] in known)
        )


class HelpPage(argparse.RawDescriptionHelpFormatter):
    """Shows each default that says something, and keeps the example's line breaks."""

    def _get_help_string(self, action: argparse.Action) -> str:
        text = action.help or ""
        default = action.default
        if action.nargs == 0 or default in (None, "", [], argparse.SUPPRESS):
            return text
        return f"{text} (default: {_readable(default).replace('%', '%%')})"


def eventful(values: Mapping[str, Any]) -> dict[str, Any]:
    """The values without the counts of mishaps that did not happen, which people need not read."""
    return {name: value for name, value in values.items() if value or name not in _MISHAPS}


def note(message: str) -> None:
    """Tell the user something on stderr, so that stdout holds only the result."""
    say(message)


def _readable(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.5g}"
    if isinstance(value, Mapping):
        return ", ".join(f"{key} {_readable(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return ",".join(map(_readable, value))
    return str(value)
