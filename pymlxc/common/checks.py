"""Checks of callers' settings."""

from __future__ import annotations

import math
import numbers


def check_type(name: str, value: object, kind: type, advice: str = "") -> None:
    """Raise unless `value` is a `kind`."""
    if not isinstance(value, kind):
        message = f"{name} must be of type {kind.__name__}, not {type(value).__name__}"
        raise TypeError(f"{message}; {advice}" if advice else message)


def check_count(name: str, value: object, minimum: int = 0) -> None:
    """Raise unless `value` is a whole number of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, got {value!r}")
    if int(value) < minimum:
        bound = "positive" if minimum == 1 else f"at least {minimum}"
        raise ValueError(f"{name} must be {bound}, got {value}")


def check_amount(name: str, value: object, maximum: float = math.inf) -> None:
    """Raise unless `value` is a finite number from 0 to `maximum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not math.isfinite(value) or not 0 <= float(value) <= maximum:
        bound = "finite and not negative" if maximum == math.inf else f"from 0 to {maximum:g}"
        raise ValueError(f"{name} must be {bound}, got {value}")
