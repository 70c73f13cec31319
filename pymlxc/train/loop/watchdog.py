"""Ends the process when an exchange with other ranks never returns.

When a rank dies, MLX can leave the others blocked in native code, where neither an exception nor
a signal handler reaches them.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

EXIT_CODE = 1


@contextmanager
def watchdog(seconds: float, message: str) -> Iterator[None]:
    """Print `message` and exit if the block has not ended within `seconds`."""
    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), _exit, [message])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _exit(message: str) -> None:
    # Straight to the descriptor: the blocked thread may hold the lock of sys.stderr.
    try:
        os.write(2, f"\npymlxc: error: {message}\n".encode())
    finally:
        os._exit(EXIT_CODE)
