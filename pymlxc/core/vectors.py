"""Go's two vector types. Python code can use lists instead, and these are lists inside."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from pymlxc.core.arrays import Array, live
from pymlxc.core.freeable import Freeable

_Item = TypeVar("_Item")


class _Vector(Freeable[list[_Item]]):
    def __init__(self, items: Iterable[_Item] = ()) -> None:
        super().__init__([self._own(item) for item in items])

    def _own(self, item: _Item) -> _Item:
        raise NotImplementedError

    def append(self, item: _Item) -> None:
        self._live().append(self._own(item))

    def size(self) -> int:
        return len(self._live())

    def get(self, index: int) -> _Item:
        if not 0 <= index < self.size():
            raise IndexError(f"index {index} is out of range for {self.size()} items")
        return self._own(self._live()[index])

    __len__ = size

    def __iter__(self) -> Iterator[_Item]:
        return map(self._own, self._live())


class VectorArray(_Vector[Array]):
    """A list of arrays, each of which outlives a `free` of the one that was put in."""

    def _own(self, item: Array) -> Array:
        return live(item).clone()

    def set_value(self, a: Array) -> None:
        """Replace the contents with one array."""
        self._live()[:] = [self._own(a)]


class VectorString(_Vector[str]):
    """A list of strings."""

    def _own(self, item: str) -> str:
        if not isinstance(item, str):
            raise TypeError(f"expected a str, got {type(item).__name__}")
        return item


def new_vector_array() -> VectorArray:
    """An empty VectorArray."""
    return VectorArray()


def new_vector_array_from_value(a: Array) -> VectorArray:
    """A VectorArray of one array."""
    return VectorArray([a])


def new_vector_string() -> VectorString:
    """An empty VectorString."""
    return VectorString()


def new_vector_string_from_value(s: str) -> VectorString:
    """A VectorString of one string."""
    return VectorString([s])


def new_vector_string_from_slice(strings: Iterable[str]) -> VectorString:
    """A VectorString of the given strings."""
    return VectorString(strings)
