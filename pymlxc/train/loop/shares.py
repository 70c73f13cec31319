"""A number of steps that may be given as a share of the run."""

import math
from numbers import Integral, Real

from pymlxc.common.checks import Kind


def _parse(text: str) -> float:
    if text.isdigit():
        return int(text)
    return (float(text[:-1]) / 100 if text.endswith("%") else float(text)) or 0


STEPS_OR_SHARE = Kind(
    "a whole number of steps, or a share below 1",
    Real,
    lambda value: value >= 0 and (value < 1 or isinstance(value, Integral)),
    _parse,
    "N",
    bound="at least 0, and a whole number or a share below 1",
)


def steps_of(amount: float, total_steps: int) -> int:
    """`amount` as steps. A share is rounded up, as transformers does, so it is never lost."""
    return int(amount) if amount >= 1 else math.ceil(round(amount * total_steps, 9))
