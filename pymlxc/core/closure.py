"""Python callables as mlx closures, through an ID registry and one trampoline (shim/closures.h)."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from pymlxc.core import trace
from pymlxc.core.arrays import Array, handle, unpack, vector
from pymlxc.core.native import Handle, check, ffi, keep_error, lib, own

# What transforms take: a list of arrays in; a list of arrays, or just one, out.
ArrayFunction: TypeAlias = Callable[[list[Array]], Sequence[Array] | Array]

# Each entry is a list of one callable. Only the C destructor removes entries.
_registry: dict[int, list[Any]] = {}
_ids = itertools.count(1)
lib.set_registry(ffi.cast("void*", id(_registry)))


def registered_closures() -> int:
    """How many Python callables MLX holds now. For finding leaks."""
    return len(_registry)


def new_closure(function: Callable[..., Any], make: Any = lib.new_closure) -> Handle:
    """A closure that may be called until the outermost running transform ends."""
    cell = [function]
    trace.expire_with_trace(cell)
    return _register(cell, make)


def lasting_closure(function: ArrayFunction) -> Handle:
    """A closure that may be called as long as it lives. `function` must not refer to it."""
    return _register([function], lib.new_closure)


def _register(cell: list[Any], make: Any) -> Handle:
    identifier = next(_ids)
    _registry[identifier] = cell
    return own(make(identifier))


def checked_callable(function: ArrayFunction) -> ArrayFunction:
    if not callable(function):
        raise TypeError(f"expected a function, got {type(function).__name__}")
    return function


def array_list(arrays: object, what: str) -> list[Array]:
    """`arrays` as a list of live Arrays. A lone Array counts as a list of one."""
    if isinstance(arrays, Array):
        arrays = [arrays]
    if not isinstance(arrays, list | tuple):
        raise TypeError(f"{what} must be a list of Arrays, got {type(arrays).__name__}")
    for array in arrays:
        if not isinstance(array, Array):
            raise TypeError(f"{what} must be Arrays, but one is {type(array).__name__}")
        handle(array)
    return list(arrays)


def outputs_of(result: object) -> list[Array]:
    """A transformed function's result. MLX does not check that there is one."""
    outputs = array_list(result, "the function's outputs")
    if not outputs:
        raise ValueError("the function returned no arrays")
    return outputs


def on_call(identifier: int, result: Any, inputs: Handle, keywords: Handle) -> int:
    function = _registry[identifier][0]
    arguments = [unpack(inputs), keywords] if keywords else [unpack(inputs)]
    check(lib.set_result(result, vector(outputs_of(function(*arguments)))))
    return 0


# cffi's default result for an exception is 0, which mlx-c would take for success.
ffi.def_extern(error=1, onerror=keep_error)(on_call)
