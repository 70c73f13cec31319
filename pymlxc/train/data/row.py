"""A record's fields as a reader takes them, so that whatever it leaves can be reported."""

from collections.abc import Iterable, Mapping
from typing import Any

from pymlxc.train.data.keys import REASONING_KEYS, is_metadata
from pymlxc.train.data.values import as_text, is_filled, is_missing

_MODES = ("on", "off", "true", "false")


class Row:
    """`left` holds the filled fields that nothing has taken yet. It serves for a message too."""

    __slots__ = ("fields", "left", "passed_over")

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self.fields = fields
        self.left = {key: value for key, value in fields.items() if is_filled(value)}
        #: Descriptions of unused things that are not in `left`, such as a key of a message.
        self.passed_over: list[str] = []

    def __contains__(self, key: str) -> bool:
        return key in self.left

    def first(self, keys: Iterable[str]) -> str:
        """The first of `keys` that is left, or ""."""
        for key in keys if self.left else ():
            if key in self.left:
                return key
        return ""

    def mentions(self, keys: Iterable[str]) -> bool:
        """Whether one of `keys` has a value, if only a blank one."""
        return any(not is_missing(self.fields.get(key)) for key in keys)

    def take(self, key: str) -> Any:
        """The key's value, or None. It then counts as used."""
        return self.left.pop(key, None)

    def text(self, keys: Iterable[str]) -> str:
        """Take the first of `keys` that is left, as text."""
        key = self.first(keys)
        return as_text(self.left.pop(key), key) if key else ""

    def thought(self) -> str:
        """Take the reasoning. Some sets only say "on" or "off" under its name; that is left."""
        keys = (key for key in REASONING_KEYS if key in self.left) if self.left else ()
        return self.text(key for key in keys if str(self.left[key]).lower() not in _MODES)

    def listing(self) -> str:
        """All the keys, for an error."""
        keys = [f"{key} (null)" if is_missing(value) else key for key, value in self.fields.items()]
        return ", ".join(keys)[:200] or "none"

    def unused(self) -> list[str]:
        """A description of each thing that was not taken and is not metadata."""
        return [repr(key) for key in self.left if not is_metadata(key)] + self.passed_over
