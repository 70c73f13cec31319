"""Cancellation of long calls, in place of Go's `context.Context`."""

import threading


class Cancelled(Exception):
    """The `cancel` event of a long call was set."""


def check_cancel(event: threading.Event | None) -> None:
    """Raise `Cancelled` if `event` is given and set."""
    if event is not None and event.is_set():
        raise Cancelled("cancelled")
