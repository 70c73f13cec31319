"""What one rendering of a template may spend: steps, and characters of the strings it builds."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

MAX_STEPS = 2_000_000
#: A rendering may build this many characters, and `_COPIES` for each one that it is given.
MAX_CHARACTERS = 32 << 20
_COPIES = 64
_ITEM = 8  # what a place in a list costs


class Budget:
    """Raises ValueError once a rendering has spent too much."""

    def __init__(self, context: Mapping[str, Any]) -> None:
        self._steps, self._built, self._allowed = MAX_STEPS, 0, MAX_CHARACTERS
        self._unmeasured: Mapping[str, Any] | None = context

    def step(self, count: int = 1) -> None:
        self._steps -= count
        if self._steps < 0:
            raise ValueError(f"it took more than {MAX_STEPS:,} steps")

    def build(self, characters: int) -> None:
        """Pay for a string, before it is built."""
        self._built += max(characters, 0)
        if self._built > self._allowed and self._unmeasured is not None:
            self._allowed += _COPIES * self.size(self._unmeasured)  # few renderings get this far
            self._unmeasured = None
        if self._built > self._allowed:
            raise ValueError(f"its strings are too large: over {self._allowed:,} characters in all")

    def size(self, value: Any) -> int:
        """About how many characters the value takes to write."""
        if isinstance(value, str | bytes):
            return len(value)
        if isinstance(value, Mapping):
            value = [*value, *value.values()]
        if isinstance(value, list | tuple):
            self.step(len(value))
            return sum(self.size(item) + 2 for item in value)
        return value.bit_length() if isinstance(value, int) else 1

    def operate(self, operator: str, left: Any, right: Any) -> None:
        """Pay for the result of `+`, `%`, `*` or `**`."""
        value, times = (right, left) if operator == "*" and isinstance(left, int) else (left, right)
        if operator == "%":
            self.apply("format", left, right if isinstance(right, tuple) else [right])
        elif operator == "+" and isinstance(left, list | tuple):
            self.build(_ITEM * (len(left) + len(right)))  # the items are paid for when written
        elif operator == "+" or not isinstance(times, int):
            self.build(self.size(left) + self.size(right))
        elif isinstance(value, int):  # long arithmetic takes more than linear time
            bits = self.size(value) * times if operator == "**" else self.size((left, right))
            self.build(bits * (1 + bits // 10_000))
        else:
            self.build(self.size(value) * times)

    def apply(self, name: str, value: Any, arguments: Sequence[Any]) -> None:
        """Pay for what the filter or method `name` may make of `value`."""
        if name not in _REPEATS:
            return
        # A number among such arguments is a width.
        each = sum(abs(a) if isinstance(a, int) else self.size(a) for a in arguments)
        self.build(size := self.size(value))
        if name.startswith("format") and isinstance(value, str):
            widths = (int(digits[:18]) for digits in _FIELD_WIDTHS.findall(value))
            is_given = _GIVEN_WIDTH.search(value)
            each = max(widths, default=0) + (each if is_given else self.size(arguments))
        self.build(each * _REPEATS[name](value, size, arguments))


def _once(value: Any, size: int, arguments: Sequence[Any]) -> int:
    return 1


def _each_character(value: Any, size: int, arguments: Sequence[Any]) -> int:
    return size


def _each_line(value: Any, size: int, arguments: Sequence[Any]) -> int:
    return 1 + sum(map(str(value).count, "\n\r\t"))


def _each_field(value: Any, size: int, arguments: Sequence[Any]) -> int:
    return sum(map(str(value).count, "{%"))


def _each_match(value: Any, size: int, arguments: Sequence[Any]) -> int:
    return max(
        (str(value).count(text) for text in arguments if isinstance(text, str)), default=size
    )


def _each_item(value: Any, size: int, arguments: Sequence[Any]) -> int:
    return len(value)


_FIELD_WIDTHS = re.compile(r"(?<=[%:.<>^=+#\- ,)])\d+")
_GIVEN_WIDTH = re.compile(r"\*|:[^{}]{0,9}\{")
# The filters and methods whose result can be far longer than their input, and how often each
# writes its arguments. The rest are paid for when they return.
_REPEATS: dict[str, Callable[[Any, int, Sequence[Any]], int]] = {
    # These write out a list, which may hold one long string many times.
    **dict.fromkeys(["string", "pprint", "trim", "upper", "lower", "title", "capitalize"], _once),
    **dict.fromkeys(["e", "escape", "forceescape", "safe", "striptags", "truncate"], _once),
    **dict.fromkeys(["urlencode", "wordcount", "xmlattr"], _once),
    **dict.fromkeys(["center", "ljust", "rjust", "zfill", "to_bytes", "batch", "slice"], _once),
    **dict.fromkeys(["tojson", "wordwrap", "translate", "urlize"], _each_character),
    **dict.fromkeys(["indent", "expandtabs"], _each_line),
    **dict.fromkeys(["format", "format_map"], _each_field),
    "replace": _each_match,
    "join": _each_item,
}
