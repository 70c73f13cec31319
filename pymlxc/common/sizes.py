"""Amounts of memory as people write them, such as 12GB or 512 MiB."""

import numbers
import re

from pymlxc.common.checks import Kind

_SIZE = re.compile(r"(?P<number>\d+\.?\d*|\.\d+)(?P<power>e\d\d?)? ?((?P<unit>[kmgt])(?P<i>i?))?b?")
_FORMS = "a size such as 12GB, 1.5GiB or 800MB, or a number of bytes from 1000"
# A smaller number has surely lost its unit.
_LEAST, _MOST = 1000, 2**62


def size_in_bytes(size: float | str) -> int:
    """The bytes in a size. GB is 10^9, and GiB is 2^30. 0 stands for none."""
    value = size
    if isinstance(value, str) and (match := _SIZE.fullmatch(value.strip().lower())):
        power = "kmgt".index(match["unit"]) + 1 if match["unit"] else 0
        value = float(match["number"] + (match["power"] or ""))
        value *= (1024 if match["i"] else 1000) ** power
    if isinstance(value, str) or not (value == 0 or _LEAST <= value <= _MOST):
        raise ValueError(f"expected {_FORMS}, got {size!r:.60}")
    return round(value)


def _is_size(size: float | str) -> bool:
    try:
        size_in_bytes(size)
    except ValueError:
        return False
    return True


SIZE = Kind(
    _FORMS,
    (numbers.Real, str),
    lambda size: not isinstance(size, bool) and _is_size(size),
    size_in_bytes,
    "SIZE",
    _FORMS,
)


def size_text(size: float) -> str:
    """Three digits and a unit, as `size_in_bytes` reads them."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.2f} TB"
