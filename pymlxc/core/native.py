"""The loaded library, and the Python half of the checked call path.

Every function of `lib` is a wrapper (buildlib/emit_wrappers.py) that returns either a box, for
`own`, or a status, for `check`.
"""

import atexit
import operator
import threading
from collections.abc import Iterable
from types import TracebackType
from typing import Any, NoReturn, TypeAlias

from pymlxc.common.errors import MLXError
from pymlxc.core import loader

BUILD = loader.build_record()
_extension = loader.load_extension(BUILD)
ffi: Any = _extension.ffi
lib: Any = _extension.lib

# A `Box*`. The native handle in it is freed with the last reference.
Handle: TypeAlias = Any
NULL: Handle = ffi.NULL

lib.initialise()
atexit.register(lib.shut_down)


class _Pending(threading.local):
    """The exception of a callback on this thread, on its way through C."""

    def __init__(self) -> None:
        self.errors: list[BaseException] = []


_pending = _Pending()


def keep_error(kind: type, error: BaseException, traceback: TracebackType | None) -> None:
    """cffi's `onerror` for our callbacks: `fail` raises the exception again outside C."""
    _pending.errors[:] = [error.with_traceback(traceback)]


def fail() -> NoReturn:
    """Raise the cause of the native call that has just failed on this thread."""
    if _pending.errors:
        # No local holds it: that would be a cycle through the traceback.
        raise _pending.errors.pop()
    raise MLXError(text(lib.last_error()))


def check(status: int) -> None:
    if status:
        fail()


def own(box: Handle) -> Handle:
    """Take ownership of a new box. Its destructor is C, so a Ctrl-C cannot be lost in it."""
    if not box:
        fail()
    return ffi.gc(box, lib.release)


def own_pair(function: Any, *arguments: object) -> tuple[Handle, Handle]:
    """Call a wrapper that has two results."""
    second = ffi.new("Box**")
    return own(function(second, *arguments)), own(second[0])


def query(c_type: str, function: Any, *arguments: object) -> Any:
    """Call a wrapper whose result is a plain C value."""
    result = ffi.new(f"{c_type}*")
    check(function(result, *arguments))
    return result[0]


def optional_function(name: str, feature: str) -> Any:
    """A wrapper that some providers lack."""
    if not hasattr(lib, name):
        raise MLXError(f"{feature} needs {name}, which this mlx-c lacks; use the bundled provider")
    return getattr(lib, name)


def ints(values: Iterable[int]) -> tuple[list[int], int]:
    """A sequence as mlx-c takes it: the items and their count."""
    items = [operator.index(value) for value in values]
    return items, len(items)


def c_string(value: str) -> bytes:
    if not isinstance(value, str):
        raise TypeError(f"expected a str, got {type(value).__name__}")
    if "\0" in value:
        raise ValueError(f"{value!r} contains a NUL character")
    return value.encode()


def text(pointer: Any) -> str:
    return str(ffi.string(pointer).decode(errors="replace"))


def live_handles() -> int:
    """How many native handles Python holds now. For finding leaks."""
    return int(lib.live_boxes())


def version() -> str:
    """The version of the MLX library in use."""
    string = own(lib.mlx_version())
    return text(lib.mlx_string_data(string))
