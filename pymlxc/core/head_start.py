"""Lets a caller begin to compute a gradient's graph while the model is still building it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from pymlxc.core.arrays import Array
from pymlxc.core.trace import is_traced

Start = Callable[[Array], bool]
_start: ContextVar[Start | None] = ContextVar("head_start", default=None)


@contextmanager
def taking_head_starts(start: Start | None) -> Iterator[None]:
    """Call `start` with each traced array that is offered meanwhile, until it cannot start one."""
    token = _start.set(start)
    try:
        yield
    finally:
        _start.reset(token)


def offer_head_start(array: Array) -> None:
    """Say that this array will be needed, and that there is memory for all that leads to it."""
    start = _start.get()
    if start and is_traced(array) and not start(array):
        _start.set(None)
