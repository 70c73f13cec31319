"""Signatures and types as the source writes them, but in the names that a user can import.

They come from the source and not from the objects, whose text differs between Python's versions.
"""

import ast
import copy
import functools
import importlib
import inspect
import json
import re
import sys
from collections.abc import Iterator
from typing import Any

import pymlxc

MODULES = ("linalg", "fft", "distributed", "metal", "inference")
# Aliases that stay in signatures, because they are long or frequent. Any other is written out.
SHORTHANDS = {
    "StrPath": "A path, as a `str` or an `os.PathLike`",
    "Data": "A file, a folder, a Hub name, rows or a dataset; see [Data](data.md)",
    "Prompt": "Text, or a sequence of token ids",
    "Messages": "A sequence of `Message`s, or of dicts with `role` and `content`",
    "Handlers": "Functions to call, by the name of their [event](job.md#events)",
    "Operand": "An `Array`, a number or a NumPy array",
    "Axes": "An axis, a sequence of axes, or `None` for all of them",
    "ArrayFunction": "A function from a list of arrays to a list of arrays",
}
# Internal types, and the public ones that a user knows them by.
KNOWN_AS = {
    "AdaptableDecoder": "InternalModel",
    "BaseModel": "Model",
    "Decoder": "InternalModel",
    "Update": "LoRALinear",
    "_Config": "CudaKernelConfig | MetalKernelConfig",
    "_Item": "Any",
    "_Self": "Self",
    "Self": "Self",
    "AbstractContextManager": "ContextManager",
    "_Held": "Handle",
}


@functools.cache
def public() -> dict[str, Any]:
    """Every public object, by its name after `pymlxc.`. A module lists what the root lacks."""
    found = {name: getattr(pymlxc, name) for name in vars(pymlxc)["__getattr__"]("__all__")}
    for name in MODULES:
        module = importlib.import_module(f"pymlxc.{name}")
        own = [key for key in module.__all__ if found.get(key) is not getattr(module, key)]
        found |= {f"{name}.{key}": getattr(module, key) for key in own}
    return found


def is_ours(value: Any) -> bool:
    """Whether it is one of the package's functions or classes."""
    is_defined = inspect.isfunction(value) or isinstance(value, type)
    return is_defined and value.__module__.startswith("pymlxc")


def parameters(function: Any) -> list[str]:
    """Each parameter but `self`, with its type and default, and any `*` or `/` between them."""
    function = inspect.unwrap(function)
    args, module = _function(function).args, function.__module__
    named = [*args.posonlyargs, *args.args]
    defaults = [*[None] * (len(named) - len(args.defaults)), *args.defaults]

    def shown(arg: ast.arg, default: ast.expr | None = None) -> str:
        text = f"{arg.arg}: {written(arg.annotation, module)}" if arg.annotation else arg.arg
        return f"{text} = {written(default, module)}" if default else text

    parts = [shown(*pair) for pair in zip(named, defaults, strict=True)]
    if args.posonlyargs:
        parts.insert(len(args.posonlyargs), "/")
    if args.vararg or args.kwonlyargs:
        parts.append("*" + (shown(args.vararg) if args.vararg else ""))
    parts += [shown(*pair) for pair in zip(args.kwonlyargs, args.kw_defaults, strict=True)]
    parts += ["**" + shown(args.kwarg)] if args.kwarg else []
    return parts[1:] if named and named[0].arg in ("self", "cls") else parts


def result(function: Any) -> str:
    """The type that a function returns. A `contextmanager` returns no iterator."""
    inner = inspect.unwrap(function)
    node = _function(inner)
    text = written(node.returns, inner.__module__) if node.returns else "Any"
    is_context = any("contextmanager" in ast.unparse(each) for each in node.decorator_list)
    return text.replace("Iterator", "ContextManager", 1) if is_context else text


def annotated(cls: type) -> dict[str, str]:
    """The type of each name that the class's own body annotates."""
    nodes = [n for n in _tree(cls.__module__).body if getattr(n, "name", "") == cls.__name__]
    return {
        ast.unparse(line.target): written(line.annotation, cls.__module__)
        for node in nodes
        for line in ast.iter_child_nodes(node)
        if isinstance(line, ast.AnnAssign)
    }


def assigned(constructor: Any) -> Iterator[str]:
    """The attributes that a constructor sets."""
    for node in ast.walk(_function(inspect.unwrap(constructor))):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                yield node.attr


@functools.cache
def alias(name: str, module: str) -> str | None:
    """What a module's type alias stands for."""
    found = _assignment(name, module)
    return found and written(*found)


def written(node: ast.expr, module: str) -> str:
    """A type or a default of that module, in public names."""
    return ast.unparse(_Publisher(module).visit(copy.deepcopy(node)))


class _Publisher(ast.NodeTransformer):
    def __init__(self, module: str) -> None:
        self.module = module

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        if isinstance(node.value, str) and re.search("[A-Z][a-z]", node.value):
            return _expression(written(_expression(node.value), self.module))  # a quoted type
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        return ast.Constant(...)  # such as a marker for a default that depends on other things

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        owner = vars(sys.modules[self.module]).get(ast.unparse(node.value))
        if inspect.ismodule(owner) and owner.__name__.startswith(("pymlxc", "builtins")):
            return _Publisher(owner.__name__).visit_Name(ast.Name(node.attr))
        return node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        value = vars(sys.modules[self.module]).get(node.id)
        if isinstance(value, type) and value in _class_names():
            return _expression(_class_names()[value])
        if node.id in KNOWN_AS:
            return _expression(KNOWN_AS[node.id])
        if node.id in SHORTHANDS or node.id in public():
            return node
        if isinstance(value, int | float | str):  # a default
            return _expression(json.dumps(value).replace('"', "'"))
        if isinstance(value, type) and value.__module__ == "threading":
            return _expression(f"threading.{node.id}")
        return _expression(alias(node.id, self.module) or node.id)


@functools.cache
def _class_names() -> dict[type, str]:
    classes = [(value, name) for name, value in public().items() if isinstance(value, type)]
    classes.sort(key=lambda pair: ("." not in pair[1], pair[0].__name__ == pair[1]))
    return {value: name for value, name in classes if is_ours(value)}


def _assignment(name: str, module: str) -> tuple[ast.expr, str] | None:
    """The expression that a name was given, and the module where that was, through any imports."""
    for node in _tree(module).body if module.startswith("pymlxc") else ():
        match node:
            case ast.Assign(targets=[ast.Name(id=target)]) if target == name:
                return node.value, module
            case ast.AnnAssign(target=ast.Name(id=target), value=ast.expr() as value) if (
                target == name
            ):
                return value, module
            case ast.ImportFrom(module=str(source)):
                for each in node.names:
                    if (each.asname or each.name) == name:
                        return _assignment(each.name, source)
    return None


def _expression(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def _function(function: Any) -> ast.FunctionDef:
    return _functions(function.__module__)[function.__code__.co_firstlineno]


@functools.cache
def _functions(module: str) -> dict[int, ast.FunctionDef]:
    """By their first line, which is that of any decorator."""
    top = _tree(module).body
    nodes = [*top, *(inner for node in top for inner in ast.iter_child_nodes(node))]
    found = [node for node in nodes if isinstance(node, ast.FunctionDef)]
    return {min([node.lineno, *(d.lineno for d in node.decorator_list)]): node for node in found}


@functools.cache
def _tree(module: str) -> ast.Module:
    return ast.parse(inspect.getsource(importlib.import_module(module)))
