"""The kinds of value that callers give, each with its check and its form on a command line."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Callable, Collection
from typing import Any, NamedTuple


class Kind(NamedTuple):
    """Values of `types` that pass `accepts`. `expected` says so in words; `parse` reads a flag."""

    expected: str
    types: Any
    accepts: Callable[[Any], bool] = lambda value: True
    parse: Callable[[str], Any] | None = None
    metavar: str | None = None
    bound: str = ""  # what to say of a value of the right type that does not pass
    choices: tuple[str, ...] | None = None
    item: Kind | None = None  # of a list whose flag is repeated

    def check(self, name: str, value: Any) -> None:
        """Raise unless `value` is of this kind."""
        is_switch = isinstance(value, bool) and self.types in (numbers.Integral, numbers.Real)
        if is_switch or not isinstance(value, self.types):
            raise TypeError(f"{name} must be {self.expected}, got {value!r:.60}")
        if not self.accepts(value):
            error = ValueError if self.bound else TypeError
            raise error(f"{name} must be {self.bound or self.expected}, got {value!r:.60}")


def _whole(expected: str, bound: str, accepts: Callable[[Any], bool]) -> Kind:
    return Kind(expected, numbers.Integral, accepts, int, "N", bound)


def _real(expected: str, bound: str, accepts: Callable[[Any], bool]) -> Kind:
    return Kind(expected, numbers.Real, accepts, float, "X", bound)


def one_of(*choices: str) -> Kind:
    """One of these words."""
    text = f"one of {', '.join(choices)}"
    return Kind(text, object, choices.__contains__, bound=text, choices=choices)


def list_of(expected: str, accepts: Callable[[Any], bool], **forms: Any) -> Kind:
    """A list whose items all pass. A text is not one, though Python can iterate over it."""
    return Kind(
        f"a list of {expected}",
        Collection,
        lambda items: not isinstance(items, str) and all(map(accepts, items)),
        **forms,
    )


COUNT = _whole("a whole number, 0 or more", "at least 0", lambda n: n >= 0)
POSITIVE_COUNT = _whole("a whole number above 0", "positive", lambda n: n > 0)
NUMBER = _real("a number", "finite", math.isfinite)
AMOUNT = _real("a number, 0 or more", "finite and not negative", lambda x: 0 <= x < math.inf)
POSITIVE_AMOUNT = _real("a number above 0", "finite and above 0", lambda x: 0 < x < math.inf)
FRACTION = _real("a number from 0 to 1", "from 0 to 1", lambda x: 0 <= x <= 1)
BELOW_ONE = _real("a number from 0 to below 1", "from 0 to below 1", lambda x: 0 <= x < 1)
SWITCH = Kind("True or False", object, lambda value: value in (True, False, None))
PATH = Kind("a path", str | os.PathLike | None, metavar="DIR")


def check_type(name: str, value: object, kind: type, advice: str = "") -> None:
    """Raise unless `value` is a `kind`."""
    if not isinstance(value, kind):
        message = f"{name} must be of type {kind.__name__}, not {type(value).__name__}"
        raise TypeError(f"{message}; {advice}" if advice else message)


def check_count(name: str, value: object, minimum: int = 0) -> None:
    """Raise unless `value` is a whole number of at least `minimum`."""
    bound = "positive" if minimum == 1 else f"at least {minimum}"
    _whole("a whole number", bound, lambda n: n >= minimum).check(name, value)
