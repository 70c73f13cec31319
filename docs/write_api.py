"""Writes api.md from the package's signatures and docstrings. Run it with `make docs`."""

import ast
import dataclasses
import enum
import functools
import importlib
import inspect
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pymlxc

INTRODUCTION = """\
# API reference

Every public name, with the first paragraph of its docstring. `help(pymlxc.NAME)` has the rest,
and the types. `make docs` writes this page from the source.

After `import pymlxc as mlx`, each is `mlx.NAME`, except in the sections that name a module. A field
is shown with its default where that is a number or a text other than zero or empty.
"""
SECTIONS = {
    "model": "Loading a model",
    "api.models": "Generation, adapters and sessions",
    "api.data": "Data",
    "api.sft": "Fine-tuning",
    "api.eval": "Evaluation",
    "api.distill": "Distillation",
    "api.grpo": "GRPO",
    "api.preference": "Preferences",
    "train.job": "Jobs",
    "packs": "Model and adapter files",
    "nn": "Layers, losses, AdamW and caches",
    "core": "Arrays and transforms",
    "core.extra": "More ops, and custom kernels",
    "common": "Errors and probes",
    "linalg": "`pymlxc.linalg`",
    "fft": "`pymlxc.fft`",
    "distributed": "`pymlxc.distributed`",
    "metal": "`pymlxc.metal`",
    "inference": "`pymlxc.inference`",
}
TABLE_HEAD = ["", "| Name | Meaning |", "|---|---|"]


def reference() -> str:
    """The whole page."""
    contents = " · ".join(f"[{title}](#{_anchor(title)})" for title in SECTIONS.values())
    lines = [INTRODUCTION, contents]
    for layer, title in SECTIONS.items():
        lines += ["", f"## {title}", *_section(layer)]
    return "\n".join(lines) + "\n"


def _anchor(title: str) -> str:
    return "".join(c for c in title.lower() if c.isalnum() or c in " -").replace(" ", "-")


def _section(layer: str) -> Iterator[str]:
    module = importlib.import_module(f"pymlxc.{layer}")
    objects = {name: getattr(module, name) for name in sorted(module.__all__)}
    in_root = {name for name, value in objects.items() if getattr(pymlxc, name, None) is value}
    if layer in pymlxc._LAYERS:
        objects = {name: value for name, value in objects.items() if name in in_root}
    else:
        objects = {name: value for name, value in objects.items() if name not in in_root}
        if in_root:
            yield from ["", *_wrapped(f"As in the root package: {_shared(in_root)}. Its own:")]

    classes = {name: value for name, value in objects.items() if _is_our_class(value)}
    functions = {name: value for name, value in objects.items() if _is_function(value)}
    if functions:
        yield from TABLE_HEAD
        yield from (_row(name + _parameters(value), value) for name, value in functions.items())
    if others := [name for name in objects if name not in classes and name not in functions]:
        yield from ["", *_wrapped(f"Constants and type aliases: {_listed(others)}.")]
    yield from TABLE_HEAD if classes else []
    for name, cls in classes.items():
        yield from _class_rows(name, cls)


def _shared(names: set[str]) -> str:
    layers = pymlxc.core, pymlxc.core.extra, pymlxc.nn
    binding = {name for layer in layers for name in vars(layer)["__all__"]}
    listed = _listed(sorted(names - binding))
    return f"every name under arrays, ops and layers, and {listed}" if names & binding else listed


def _class_rows(name: str, cls: Any) -> Iterator[str]:
    """A row for the class, and one for each member that has a docstring."""
    members: dict[str, Any] = {}
    for base in filter(_is_our_class, reversed(cls.__mro__)):
        members |= {key: value for key, value in vars(base).items() if key[0] != "_"}
    rows, plain = [], []
    for key, member in sorted(members.items()):
        function = getattr(member, "__func__", member)
        if _is_function(function) or isinstance(member, property | functools.cached_property):
            heading = key + _parameters(function) if _is_function(function) else key
            if inspect.getdoc(getattr(cls, key)):
                rows.append(_row(f"{name}.{heading}", getattr(cls, key)))
            else:
                plain.append(heading)

    heading = name
    if issubclass(cls, enum.Enum):
        fields = list(cls.__members__)
    elif dataclasses.is_dataclass(cls):
        fields = [_field(field) for field in dataclasses.fields(cls)]
    elif issubclass(cls, tuple):
        fields = list(inspect.get_annotations(cls))
    else:
        constructors = [vars(base).get("__init__") for base in cls.__mro__]
        ours = list(filter(_is_function, constructors))
        heading += _parameters(ours[0]) if ours else ""
        fields = sorted({field for constructor in ours for field in _assigned(constructor)})
    listed = _listed([field for field in [*fields, *plain] if field[0] != "_"])
    yield _row(heading, cls, f" It has {listed}." if listed else "")
    yield from rows


def _assigned(constructor: Any) -> Iterator[str]:
    for node in ast.walk(_definition(constructor)):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                yield node.attr


def _definition(function: Any) -> ast.FunctionDef:
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    assert isinstance(definition, ast.FunctionDef)
    return definition


def _is_our_class(value: Any) -> bool:
    return isinstance(value, type) and value.__module__.startswith("pymlxc")


def _is_function(value: Any) -> bool:
    return inspect.isfunction(value) and value.__module__.startswith("pymlxc")


def _parameters(function: Any) -> str:
    """The parameters as the source writes them, less `self` and the annotations."""
    definition = _definition(function)
    for node in ast.walk(definition.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    parts = ast.unparse(definition.args).split(", ")
    return f"({', '.join(part for part in parts if part not in ('self', 'cls'))})"


def _field(field: "dataclasses.Field[Any]") -> str:
    """A field, with its default where that is a plain value other than zero."""
    default: Any = field.default
    if isinstance(default, enum.Enum):
        default = default.value if isinstance(default.value, str) else str(default)
    is_plain = type(default) in (bool, int, float, str)
    return f"{field.name}={default!r}" if is_plain and default else field.name


def _row(heading: str, documented: Any, more: str = "") -> str:
    summary = " ".join((inspect.getdoc(documented) or "").partition("\n\n")[0].split())
    cells = (f"`{heading}`", summary + more)
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _listed(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(text, 100)


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(reference(), encoding="utf-8")
