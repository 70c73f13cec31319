"""Lets a caller begin to compute a graph while the code that it calls is still building it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from pymlxc.core.arrays import Array

_start: ContextVar[Callable[[Array], None] | None] = ContextVar("head_start", default=None)


@contextmanager
def taking_head_starts(start: Callable[[Array], None]) -> Iterator[None]:
    """Call `start` with each array that is offered meanwhile."""
    token = _start.set(start)
    try:
        yield
    finally:
        _start.reset(token)


def offer_head_start(array: Array) -> None:
    """Say that this array will be needed, and that computing it now would raise no peak."""
    if start := _start.get():
        start(array)
