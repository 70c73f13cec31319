"""Holds back Ctrl-C, SIGTERM and SIGHUP until training has reached a point where it can save."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

TERMINATING = (signal.SIGTERM, signal.SIGHUP)


@contextmanager
def deferred_signals(on_signal: Callable[[], None]) -> Iterator[None]:
    """Call `on_signal` at the first of these signals, and deliver it when the block has ended.

    A second Ctrl-C is delivered at once. Python runs handlers on the main thread only, so
    elsewhere this does nothing.
    """
    previous: dict[int, Any] = {}
    received: list[int] = []

    def restore() -> None:
        while previous:
            signal.signal(*previous.popitem())

    def hold(number: int, frame: FrameType | None) -> None:
        impatient = bool(received) and number == signal.SIGINT
        received.append(number)
        on_signal()
        if impatient:
            restore()
            signal.raise_signal(number)

    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, *TERMINATING):
            # None is a handler installed from C, which could not be put back.
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                previous[number] = signal.signal(number, hold)
    try:
        yield
    finally:
        restore()
    if received:
        signal.raise_signal(received[0])
