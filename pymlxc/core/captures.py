"""Finds the arrays that a function uses without receiving them, and swaps them on a second run.

MLX differentiates only the explicit inputs of a checkpointed function. While one runs, the shim
reports every array older than the call that reaches an op, whatever Python path it came by.
"""

import contextlib
import threading
import types
from collections.abc import Callable
from typing import Protocol

from pymlxc.core import evaluation, trace
from pymlxc.core.arrays import Array, ops
from pymlxc.core.closure import ArrayFunction, outputs_of
from pymlxc.core.native import lib
from pymlxc.core.shaping import contiguous


class _Watcher(Protocol):
    def resolve(self, array: Array) -> Array: ...


class _Watchers(threading.local):
    def __init__(self) -> None:
        # Outermost first, each with the serial below which an array is foreign to it.
        self.active: list[tuple[int, _Watcher]] = []


_watchers = _Watchers()


def is_recorded() -> bool:
    """Whether this code runs within a checkpoint, or another function whose captures are sought."""
    return bool(_watchers.active)


def _serial(array: Array) -> int:
    return int(lib.serial_of(array))


def _on_capture(array: Array) -> Array:
    array = array.clone()  # The caller may go on to `set` or `free` its own.
    for floor, watcher in _watchers.active:
        if _serial(array) < floor:
            array = watcher.resolve(array)
    return array


def _renewed(array: Array) -> Array:
    """The same array in a new box, which is therefore not taken for a capture."""
    return ops.mlx_array_set(array)


def _watch(watcher: _Watcher, floor: int, run: Callable[[], object]) -> list[Array]:
    outer = _watchers.active
    try:
        _watchers.active = [*outer, (floor, watcher)]
        lib.watch(floor, _on_capture)
        # Renewing reports an output that is itself a capture.
        return [_renewed(output) for output in outputs_of(run())]
    finally:
        _watchers.active = outer
        lib.watch(outer[-1][0] if outer else 0, _on_capture)


class _Compactor:
    """Swaps each captured array for an evaluated row-major one."""

    def __init__(self) -> None:
        self._made: dict[int, Array] = {}

    def resolve(self, array: Array) -> Array:
        if trace.is_traced(array):
            return array
        if _serial(array) not in self._made:
            evaluation.eval(compact := contiguous(array))
            self._made[_serial(array)] = compact
        return self._made[_serial(array)]


def with_compact_captures(fn: Callable[..., object]) -> Callable[..., list[Array]]:
    """`fn`, safe to export: MLX writes out a constant's buffer without regard to its strides."""
    compactor = _Compactor()  # Shared, so that several traces store each constant once.
    return lambda *arguments: _watch(compactor, lib.next_serial(), lambda: fn(*arguments))


def _as_it_is_now(fn: ArrayFunction) -> ArrayFunction:
    """A twin of `fn` whose own variables keep their present values, when its loop moves on."""
    if not isinstance(fn, types.FunctionType):
        return fn
    cells = []
    for cell in fn.__closure__ or ():
        cells.append(types.CellType())
        with contextlib.suppress(ValueError):  # Not yet assigned.
            cells[-1].cell_contents = cell.cell_contents
    twin = types.FunctionType(fn.__code__, {**fn.__globals__}, None, fn.__defaults__, tuple(cells))
    twin.__kwdefaults__ = fn.__kwdefaults__
    return twin


class Recording:
    """One run of a function, and what it captured in the order of first use."""

    def __init__(self, fn: ArrayFunction, inputs: list[Array]) -> None:
        self._fn = _as_it_is_now(fn)
        self._seen: dict[int, Array] = {}
        floor = lib.next_serial()
        arguments = [_renewed(array) for array in inputs]
        self.outputs = _watch(self, floor, lambda: fn(arguments))
        self.made = range(floor, lib.next_serial())
        self.captured = list(self._seen.values())
        self.traced = [array for array in self.captured if trace.is_traced(array)]

    def resolve(self, array: Array) -> Array:
        return self._seen.setdefault(_serial(array), array)

    def replay(self, inputs: list[Array], traced: list[Array]) -> list[Array]:
        """Run the function again, with `traced` in place of the traced captures."""
        floor = lib.next_serial()
        arguments = [_renewed(array) for array in inputs]
        swaps = {_serial(old): _renewed(new) for old, new in zip(self.traced, traced, strict=True)}
        replay = _Replay(self, swaps)
        outputs = _watch(replay, floor, lambda: self._fn(arguments))
        replay.finish()
        return outputs


class _Replay:
    """Matches captures by their order, not their identity.

    By the backward pass a layer may have its real weights back, so the same line of code reaches
    another array.
    """

    def __init__(self, recording: Recording, swaps: dict[int, Array]) -> None:
        self._recording = recording
        self._swaps = swaps
        self._order = {_serial(array): place for place, array in enumerate(recording.captured)}
        self._resolved: dict[int, Array] = {}
        self._next = 0

    def resolve(self, array: Array) -> Array:
        serial = _serial(array)
        if serial not in self._resolved:
            self._resolved[serial] = self._match(array, serial)
        return self._resolved[serial]

    def _match(self, array: Array, serial: int) -> Array:
        if serial in self._recording.made:
            if trace.is_traced(array):
                raise _changed("an array that its first run had stored, such as a cache")
            return array  # A constant that the first run computed and kept.
        captured = self._recording.captured
        place = self._order.get(serial, -1)
        if place > self._next and not self._any_traced_before(place):
            self._next = place  # It no longer needs the constants in between.
        if self._next == len(captured):
            raise _changed("more arrays")
        recorded = captured[self._next]
        if (recorded.shape, recorded.dtype) != (array.shape, array.dtype):
            raise _changed(f"a {array.dtype} array of shape {array.shape} in place of another")
        self._next += 1
        return self._swaps.get(_serial(recorded), recorded)

    def _any_traced_before(self, place: int) -> bool:
        skipped = self._recording.captured[self._next : place]
        return any(_serial(array) in self._swaps for array in skipped)

    def finish(self) -> None:
        if self._any_traced_before(len(self._recording.captured)):
            raise _changed("fewer arrays")


def _changed(what: str) -> RuntimeError:
    return RuntimeError(
        f"when recomputed, the checkpointed function used {what}. It must do the same on both "
        "runs: pass what changes as an input, and create any cache inside it"
    )
