"""Python callables as mlx closures, through an ID registry and one trampoline (shim/closures.h)."""

import itertools
from collections.abc import Callable, Sequence
from typing import TypeAlias

from pymlxc.core import trace
from pymlxc.core.arrays import Array, live
from pymlxc.core.native import Handle, lib

# What transforms take: a list of arrays in; a list of arrays, or just one, out.
ArrayFunction: TypeAlias = Callable[[list[Array]], Sequence[Array] | Array]
_Maker: TypeAlias = Callable[[int], Handle]


class _Entry:
    """What the trampoline calls."""

    __slots__ = ("_function",)

    def __init__(self, function: Callable[..., object]) -> None:
        self._function: Callable[..., object] | None = function

    def __call__(self, *arguments: object) -> list[Array]:
        if self._function is None:
            raise RuntimeError("a closure was called after its transform had ended")
        return outputs_of(self._function(*arguments))

    def expire(self) -> None:
        self._function = None


# Only the C destructor removes entries.
_registry: dict[int, _Entry] = {}
_ids = itertools.count(1)
lib.set_registry(_registry)


def registered_closures() -> int:
    """How many Python callables MLX holds now. For finding leaks."""
    return len(_registry)


def new_closure(function: Callable[..., object], make: _Maker = lib.new_closure) -> Handle:
    """A closure that may be called until the outermost running transform ends."""
    entry = _Entry(function)
    trace.at_end(entry.expire)
    return _register(entry, make)


def lasting_closure(function: ArrayFunction) -> Handle:
    """A closure that may be called as long as it lives. `function` must not refer to it."""
    return _register(_Entry(function), lib.new_closure)


def _register(entry: _Entry, make: _Maker) -> Handle:
    identifier = next(_ids)
    _registry[identifier] = entry
    return make(identifier)


def checked_callable(function: ArrayFunction) -> ArrayFunction:
    if not callable(function):
        raise TypeError(f"expected a function, got {type(function).__name__}")
    return function


def array_list(arrays: object, what: str) -> list[Array]:
    """`arrays` as a list of live Arrays. A lone Array counts as a list of one."""
    if not isinstance(arrays, (list, tuple)):
        if not isinstance(arrays, Array):
            raise TypeError(f"{what} must be a list of Arrays, got {type(arrays).__name__}")
        arrays = [arrays]
    try:
        return list(map(live, arrays))
    except TypeError as error:
        raise TypeError(f"{what}: {error}") from None


def outputs_of(result: object) -> list[Array]:
    """A transformed function's result. MLX does not check that there is one."""
    outputs = array_list(result, "the function's outputs")
    if not outputs:
        raise ValueError("the function returned no arrays")
    return outputs
