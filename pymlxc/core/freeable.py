"""Objects that have Go's `free`, and refuse any use after it."""

from typing import Generic, TypeVar

_Held = TypeVar("_Held")


class Freeable(Generic[_Held]):
    """Holds one value until it is freed."""

    def __init__(self, held: _Held) -> None:
        self._held: _Held | None = held

    def free(self) -> None:
        """Let go of what it holds. Calling this is optional, and safe to repeat."""
        self._held = None

    def _live(self) -> _Held:
        if self._held is None:
            raise ValueError(f"this {type(self).__name__} has been freed")
        return self._held
