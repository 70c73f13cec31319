"""Typed access to the keys of a config, with errors that name the key."""

from collections.abc import Mapping
from typing import Any


class Settings:
    """One JSON object of config.json. A null counts as an absent key."""

    def __init__(self, values: object, where: str = "") -> None:
        if not isinstance(values, Mapping):
            raise ValueError(f"{where or 'the config'} must be an object, got {values!r}")
        self.values: Mapping[str, Any] = values
        self._prefix = f"{where}." if where else ""

    def get(self, key: str, default: Any = None) -> Any:
        """The value as it is stored."""
        value = self.values.get(key)
        return default if value is None else value

    def changed(self, **values: Any) -> "Settings":
        """The same settings but for these."""
        return Settings({**self.values, **values}, self._prefix[:-1])

    def section(self, key: str) -> "Settings":
        """The nested object, empty when absent."""
        return Settings(self.get(key, {}), self._prefix + key)

    def number(self, key: str, default: float | None = None) -> float:
        """A finite number; required when there is no default."""
        value = self.get(key, default)
        if value is None:
            raise ValueError(f"{self._prefix}{key} is missing")
        if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) <= 1e300:
            raise self._invalid(key, "a finite number")
        return float(value)

    def integer(self, key: str, default: int | None = None, minimum: int = 1) -> int:
        """A whole number of at least `minimum`; required when there is no default."""
        value = self.number(key, default)
        if value != int(value) or not minimum <= value < 2**31:
            raise self._invalid(key, f"a whole number from {minimum} to {2**31 - 1}")
        return int(value)

    def integers(self, key: str) -> list[int]:
        """A list of whole numbers from 0, empty when absent."""
        return [item.integer(key, minimum=0) for item in self.items(key)]

    def items(self, key: str) -> list["Settings"]:
        """For each entry of a list, settings that hold it alone under `key`."""
        if not isinstance(self.get(key, []), list):
            raise self._invalid(key, "a list")
        return [Settings({key: item}, self._prefix[:-1]) for item in self.get(key, [])]

    def positive(self, key: str, default: float | None = None) -> float:
        """A number above zero; required when there is no default."""
        value = self.number(key, default)
        if value <= 0:
            raise self._invalid(key, "positive")
        return value

    def optional(self, key: str) -> float:
        """A number above zero, or 0 for a feature that is absent or switched off."""
        return self.positive(key) if self.get(key) else 0.0

    def flag(self, key: str, default: bool = False) -> bool:
        """True or false."""
        value = self.get(key, default)
        if value not in (True, False):
            raise self._invalid(key, "true or false")
        return bool(value)

    def unsupported(self, key: str, advice: str = "") -> ValueError:
        """The error that refuses this key's value."""
        message = f"{self._prefix}{key} = {self.values.get(key)!r} is not supported"
        return ValueError(f"{message}; {advice}" if advice else message)

    def _invalid(self, key: str, expected: str) -> ValueError:
        return ValueError(f"{self._prefix}{key} must be {expected}, got {self.values.get(key)!r}")
