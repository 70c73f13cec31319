"""Which transforms are running on this thread."""

import contextlib
import enum
import threading
from collections.abc import Callable

from pymlxc.core.arrays import Array
from pymlxc.core.native import lib, version


class Transform(enum.Enum):
    REVERSE = "a gradient"
    FORWARD = "jvp"
    VMAP = "vmap"
    COMPILE = "compile"
    SHAPELESS = "shapeless compile"
    EXPORT = "export"


# Inside another transform, a compiled function is not traced, so compile comes only first.
_FIRST_ORDER = (
    (),
    (Transform.REVERSE,),
    (Transform.COMPILE,),
    (Transform.COMPILE, Transform.REVERSE),
)


class _State(threading.local):
    def __init__(self) -> None:
        self.running: tuple[Transform, ...] = ()  # Outermost first.
        self.at_end: list[Callable[[], None]] = []


_state = _State()
# Before 0.32, MLX's record of running transforms is global and has no lock.
_lock = threading.RLock() if version().startswith("0.31.") else contextlib.nullcontext()


class Tracing:
    """The span of one transform's native call."""

    def __init__(self, transform: Transform) -> None:
        self._transform = transform

    def __enter__(self) -> None:
        _lock.__enter__()
        self._outer = outer = _state.running
        if not outer:
            lib.set_tracing(True)
        _state.running = (*outer, self._transform)

    def __exit__(self, *exception: object) -> None:
        _state.running = self._outer
        if not self._outer:
            lib.set_tracing(False)
            # Graphs keep their closures but never call them again. Dropping the callables now
            # stops one that refers to its own result from living for ever.
            actions = _state.at_end
            while actions:
                actions.pop()()
        _lock.__exit__(None, None, None)


def running() -> tuple[Transform, ...]:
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
    return _state.running in _FIRST_ORDER


def is_traced(array: Array) -> bool:
    """Whether `array` depends on the inputs of a transform that is running."""
    return bool(lib.is_traced(array))


def at_end(action: Callable[[], None]) -> None:
    """Call `action` when the outermost running transform ends."""
    _state.at_end.append(action)
