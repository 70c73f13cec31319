"""Which transforms are running on this thread."""

import contextlib
import enum
import threading
from collections.abc import Callable
from typing import TypeVar

from pymlxc.core.arrays import Array
from pymlxc.core.native import IS_MLX_0_31, lib


class Transform(enum.Enum):
    REVERSE = "a gradient"
    FORWARD = "jvp"
    VMAP = "vmap"
    COMPILE = "compile"
    SHAPELESS = "shapeless compile"
    EXPORT = "export"


# These call their function with stand-ins, which have a shape and a dtype but no values.
_WITH_STAND_INS = (Transform.VMAP, Transform.COMPILE, Transform.SHAPELESS, Transform.EXPORT)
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


_Result = TypeVar("_Result")
_state = _State()
# Before 0.32, MLX's record of running transforms is global and has no lock.
_lock = threading.RLock() if IS_MLX_0_31 else contextlib.nullcontext()


def run(transform: Transform, call: Callable[..., _Result], *arguments: object) -> _Result:
    """`call(*arguments)` as the span of one transform.

    This is no context manager, because a Ctrl-C can land at the start of an `__exit__`.
    """
    outer = _state.running
    with _lock:
        try:
            _state.running = (*outer, transform)
            if not outer:
                lib.set_tracing(True)
            lib.set_stand_ins(transform in _WITH_STAND_INS)
            return call(*arguments)
        finally:
            _state.running = outer
            lib.set_stand_ins(bool(outer) and outer[-1] in _WITH_STAND_INS)
            if not outer:
                lib.set_tracing(False)
                # Graphs keep their closures but never call them again. Dropping the callables now
                # stops one that refers to its own result from living for ever.
                actions = _state.at_end
                while actions:
                    actions.pop()()


def running() -> tuple[Transform, ...]:
    return _state.running


def is_tracing() -> bool:
    """Whether this code runs inside any transform."""
    return bool(_state.running)


def is_differentiating() -> bool:
    """Whether this code runs inside a reverse-mode or forward-mode derivative."""
    return Transform.REVERSE in _state.running or Transform.FORWARD in _state.running


def has_stand_ins() -> bool:
    """Whether this code runs inside a transform whose arrays have no values."""
    return any(transform in _WITH_STAND_INS for transform in _state.running)


def is_mapping() -> bool:
    """Whether this code runs inside vmap."""
    return Transform.VMAP in _state.running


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
