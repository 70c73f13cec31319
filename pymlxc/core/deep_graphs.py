"""Gives MLX the stack that it needs to transform the graph of a deep model or a long batch."""

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

from pymlxc.common.errors import MLXError
from pymlxc.core.arrays import Array
from pymlxc.core.device import DeviceType, default_device, using_device
from pymlxc.core.native import IS_MLX_0_31

_ListFunction = Callable[[list[Array]], list[Array]]
_STACK_BYTES = 256 << 20  # Only the pages in use take memory.
_TOO_DEEP = "chains more ops than MLX can transform"


class WithRoomOnTheStack:
    """A pure function that moves to a thread of its own once the caller's stack is too small.

    It stays on that one, because MLX keeps what it has compiled for each thread.
    """

    def __init__(self, function: _ListFunction) -> None:
        self._function = function
        self._thread: ThreadPoolExecutor | None = None

    def __call__(self, arrays: list[Array]) -> list[Array]:
        if self._thread is None:
            try:
                return self._function(arrays)
            except MLXError as error:
                # In 0.31, an array cannot be evaluated on another thread than it was made on.
                if _TOO_DEEP not in str(error) or IS_MLX_0_31:
                    raise
            self._thread = _new_thread()
        context, device = contextvars.copy_context(), default_device()
        future = self._thread.submit(lambda: context.run(self._on, device, arrays))
        try:
            return future.result()
        finally:
            wait([future])  # After a Ctrl-C too, since the model holds stand-ins until then.

    def _on(self, device: DeviceType, arrays: list[Array]) -> list[Array]:
        with using_device(device):
            return self._function(arrays)


def _new_thread() -> ThreadPoolExecutor:
    thread, usual = ThreadPoolExecutor(1), threading.stack_size(_STACK_BYTES)
    try:
        thread.submit(int).result()  # which starts it
    finally:
        threading.stack_size(usual)
    return thread
