"""The loaded library.

Each `mlx_*` function of `lib` is a wrapper (buildlib/emit_wrappers.py) that takes and returns
Python objects in place of handles, checks them, and raises on failure.
"""

import atexit
import functools
import operator
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

from pymlxc.common.errors import MLXError
from pymlxc.core import loader

BUILD = loader.build_record()
_extension = loader.load_extension(BUILD)
ffi: Any = _extension.ffi
# A module's attributes are found faster than those of cffi's library object.
lib: Any = ModuleType("mlxc")
vars(lib).update(vars(_extension.lib))
# The optional functions that an installed mlx-c lacks, or declares in a form that we do not know.
LEFT_OUT = BUILD.get("left_out", "").split()


def _refuse(name: str, *_: object) -> NoReturn:
    raise MLXError(
        f"this needs {name}, which this mlx-c lacks or has in an unknown form; "
        "install pymlxc without MLX_C_PREFIX for the bundled provider"
    )


vars(lib).update({name: functools.partial(_refuse, name) for name in LEFT_OUT})

if TYPE_CHECKING:

    class Handle:
        """Holds an mlx-c handle, which is freed with the last reference (shim/holders.h)."""

else:
    Handle = lib.initialise(MLXError)


class _HandleFunctions(Protocol):
    def __getattr__(self, name: str) -> Callable[..., Handle]: ...


# `lib` again, typed for the wrappers that return a handle other than an array.
handles: _HandleFunctions = lib

atexit.register(lib.shut_down)


def query(c_type: str, function: Any, *arguments: object) -> Any:
    """Call a wrapper whose result is a plain C value."""
    result = ffi.new(f"{c_type}*")
    function(result, *arguments)
    return result[0]


def ints(values: Iterable[int]) -> tuple[list[int], int]:
    """A sequence as mlx-c takes it: the items and their count."""
    items = list(map(operator.index, values))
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
    string = lib.mlx_version()  # It owns the characters, so it must outlive the copy.
    return text(lib.mlx_string_data(string))


# What Apple's mlx-c builds against. Some of its faults need working round.
IS_MLX_0_31 = version().startswith("0.31.")
