"""Functions as `.mlxfn` files, which another process can run without their Python code.

The format is MLX's and changes with its version. A file is a program that MLX runs unchecked, so
import only files that you trust.
"""

import os
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from pymlxc.common.atomic import atomic_file
from pymlxc.common.errors import MLXError
from pymlxc.common.records import StrPath
from pymlxc.core import closure, trace
from pymlxc.core.arrays import Array, list_ops
from pymlxc.core.captures import with_compact_captures
from pymlxc.core.closure import ArrayFunction, array_list
from pymlxc.core.freeable import Freeable
from pymlxc.core.native import Handle, c_string, handles, lib
from pymlxc.core.tensorfile import native_path, readable_file, scratch_folder
from pymlxc.core.trace import Transform

UnaryFunc: TypeAlias = Callable[[Array], Array]
KwargsFunc: TypeAlias = Callable[[list[Array], dict[str, Array]], Sequence[Array] | Array]


class Closure(Freeable[ArrayFunction]):
    """A function from a list of arrays to a list of arrays, ready to export."""


class ClosureKwargs(Freeable[KwargsFunc]):
    """A function of a list and a dict of arrays, ready to export."""


def new_closure(fn: UnaryFunc) -> Closure:
    """A Closure of a function from one array to one array."""

    def unary(inputs: list[Array]) -> Array:
        if len(inputs) != 1:
            raise ValueError(f"new_closure's function takes 1 array, got {len(inputs)}")
        return fn(inputs[0])

    return Closure(unary)


def new_closure_kwargs(fn: KwargsFunc) -> ClosureKwargs:
    """A ClosureKwargs of `fn(args, kwargs)`."""
    return ClosureKwargs(fn)


def _keywords(kwargs: Mapping[str, Array]) -> Handle:
    keywords = handles.mlx_map_string_to_array_new()
    for name, array in kwargs.items():
        encoded = c_string(name)
        if "%" in name:  # Apple's mlx-c passes MLX's messages, which quote it, to printf.
            raise ValueError(f"a keyword must not contain %, got {name!r}")
        lib.mlx_map_string_to_array_insert(keywords, encoded, array)
    return keywords


def _export(path: StrPath, write: Callable[[bytes], None]) -> None:
    """Have MLX `write` to a scratch path, and publish that file if all goes well."""
    if trace.has_stand_ins():  # MLX would write out those that the function captures, and crash.
        raise RuntimeError("cannot export inside a compiled, exported or mapped function")
    with atomic_file(path) as target, scratch_folder() as folder:
        written = Path(folder, "function.mlxfn")
        trace.run(Transform.EXPORT, write, os.fsencode(written))
        with written.open("rb") as source:
            shutil.copyfileobj(source, target)


def export_traces(
    path: StrPath,
    fn: ArrayFunction,
    argument_lists: Iterable[Sequence[Array]],
    shapeless: bool = False,
) -> None:
    """Export one trace of `fn` for each list of example arguments, all in one file."""

    def write(file: bytes) -> None:
        native = closure.new_closure(with_compact_captures(fn))
        exporter = lib.mlx_function_exporter_new(file, native, shapeless)
        try:
            for arguments in argument_lists:
                lib.mlx_function_exporter_apply(exporter, array_list(arguments, "the arguments"))
        finally:
            del exporter  # Closes the file.

    _export(path, write)


def export_function(
    path: StrPath, cls: Closure, args: Sequence[Array], shapeless: bool = False
) -> None:
    """Export `cls` for arguments like `args`. Captured arrays and random draws are frozen in."""
    if not isinstance(cls, Closure):
        raise TypeError(f"expected a Closure, got {type(cls).__name__}")
    export_traces(path, cls._live(), [args], shapeless)


def export_function_kwargs(
    path: StrPath,
    cls: ClosureKwargs,
    args: Sequence[Array],
    kwargs: Mapping[str, Array],
    shapeless: bool = False,
) -> None:
    """`export_function` for a function that takes keyword arguments too."""
    if not isinstance(cls, ClosureKwargs):
        raise TypeError(f"expected a ClosureKwargs, got {type(cls).__name__}")
    fn, examples = cls._live(), (array_list(args, "the arguments"), _keywords(kwargs))

    def traced(inputs: list[Array], keywords: Handle) -> Sequence[Array] | Array:
        get = lib.mlx_map_string_to_array_get
        return fn(inputs, {name: get(keywords, c_string(name)) for name in kwargs})

    def write(file: bytes) -> None:
        native = closure.new_closure(with_compact_captures(traced), lib.new_keyword_closure)
        lib.mlx_export_function_kwargs(file, native, *examples, shapeless)

    _export(path, write)


class ImportedFunction(Freeable[Handle]):
    """A function read from a file. Made by `import_function`."""

    def __init__(self, path: StrPath) -> None:
        try:
            with native_path(readable_file(path)) as file:
                super().__init__(lib.mlx_imported_function_new(file))
        except MLXError as error:
            raise ValueError(f"{path} is not a function that this MLX exported: {error}") from None

    def apply(self, *args: Array) -> list[Array]:
        """Run the trace that fits the shapes and dtypes of `args`."""
        return self.apply_kwargs(args, {})

    __call__ = apply

    def apply_kwargs(self, args: Sequence[Array], kwargs: Mapping[str, Array]) -> list[Array]:
        """`apply` with keyword arguments too."""
        arguments = array_list(args, "the arguments"), _keywords(kwargs)
        return list_ops.mlx_imported_function_apply_kwargs(self._live(), *arguments)


def import_function(path: StrPath) -> ImportedFunction:
    """Read an exported function."""
    return ImportedFunction(path)
