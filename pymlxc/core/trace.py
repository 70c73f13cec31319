"""Which transforms are running on this thread."""

import contextlib
import enum
import threading
from typing import Any

from pymlxc.core.arrays import Array, handle
from pymlxc.core.native import lib, version


class Transform(enum.Enum):
    REVERSE = "a gradient"
    FORWARD = "jvp"
    VMAP = "vmap"
    COMPILE = "compile"
    SHAPELESS = "shapeless compile"
    EXPORT = "export"


class _State(threading.local):
    def __init__(self) -> None:
        self.running: list[Transform] = []  # Outermost first.
        self.first_order = True
        self.callbacks: list[list[Any]] = []


_state = _State()
# Before 0.32, MLX's record of running transforms is global and has no lock.
_lock = threading.RLock() if version().startswith("0.31.") else contextlib.nullcontext()


class Tracing:
    """The span of one transform's native call."""

    def __init__(self, transform: Transform) -> None:
        self._transform = transform

    def __enter__(self) -> None:
        _lock.__enter__()
        if not _state.running:
            lib.set_tracing(True)
        self._depth = len(_state.running)
        _set_running([*_state.running, self._transform])

    def __exit__(self, *exception: object) -> None:
        _set_running(_state.running[: self._depth])
        if not self._depth:
            lib.set_tracing(False)
            # Graphs keep their closures but never call them again. Dropping the callables now
            # stops one that refers to its own result from living for ever.
            while _state.callbacks:
                _state.callbacks.pop().clear()
        _lock.__exit__(None, None, None)


def _set_running(running: list[Transform]) -> None:
    _state.running = running
    others = [transform for transform in running if transform is not Transform.COMPILE]
    _state.first_order = others in ([], [Transform.REVERSE])


def running() -> list[Transform]:
    return _state.running


def is_tracing() -> bool:
    """Whether this code runs inside any transform."""
    return bool(_state.running)


def is_differentiating() -> bool:
    """Whether this code runs inside a reverse-mode or forward-mode derivative."""
    return Transform.REVERSE in _state.running or Transform.FORWARD in _state.running


def is_first_order() -> bool:
    """Whether a value and one reverse-mode gradient are all that can be asked of an op made now.

    Fast paths have just those two rules, so they give way to plain ops whenever this is false.
    """
    return _state.first_order


def is_traced(array: Array) -> bool:
    """Whether `array` depends on the inputs of a transform that is running."""
    return bool(lib.is_traced(handle(array)))


def expire_with_trace(cell: list[Any]) -> None:
    """Empty `cell` when the outermost running transform ends."""
    _state.callbacks.append(cell)
