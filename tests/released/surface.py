"""Describes the public surface as {section: {name: {member: description}}}, and stores it as text.

A description is a kind, and for most kinds arguments in Python's syntax. The member "" is the
object itself. Annotations, modules of origin and help texts are left out, as they may change.
"""

import argparse
import ast
import dataclasses
import enum
import functools
import importlib
import inspect
import re
import textwrap
import typing

import pymlxc
from pymlxc.cli.main import build_parser

MODULES = (
    "pymlxc",
    *(f"pymlxc.{name}" for name in ("metal", "inference", "core", "nn", "common", "packs")),
    *(f"pymlxc.{name}" for name in ("model", "models")),
    *(f"pymlxc.train.{name}" for name in ("sft", "distill", "grpo", "eval", "data", "job")),
)
NOT_OPERATORS = {"__del__", "__init__", "__new__", "__post_init__", "__repr__"}
SAMPLE_ARGUMENTS = ("-1", "0", "0.5", "1", "2.5", "a,b", "a=b")


def describe_package():
    modules = {name: importlib.import_module(name) for name in MODULES}
    surface = {
        title: {name: describe(getattr(module, name)) for name in sorted(module.__all__)}
        for title, module in modules.items()
    }
    return surface | describe_commands(build_parser())


def _describe_class(cls):
    if issubclass(cls, enum.Enum):
        own = {name: f"constant({member.value!r})" for name, member in cls.__members__.items()}
        return {"": "enum", "<bases>": _bases(cls), **own}
    own = members(cls)
    if getattr(cls, "_is_protocol", False):
        # Users implement these, so one more method would break them.
        return {"": f"protocol({', '.join(own)})", **own}
    builders = (cls.__init__, cls.__new__)
    head = f"class{_signature(cls)}" if any(map(inspect.isfunction, builders)) else "class()"
    return {"": head, **({"<bases>": bases} if (bases := _bases(cls)) else {}), **own}


def describe(thing):
    if typing.get_origin(thing):
        return {"": "alias"}
    if inspect.isclass(thing):
        return _describe_class(thing)
    if not callable(thing):
        return {"": f"constant({_value(thing)})"}
    entry = {"": f"function{_signature(thing)}"}
    if re.fullmatch(r"default_\w*config", getattr(thing, "__name__", "")):
        entry["<result>"] = f"record(*, {_fields(thing())})"
    return entry


def members(cls, instance=None):
    """The public methods, operators and attributes that `cls` has from classes of ours."""
    found = {}
    frozen = dataclasses.is_dataclass(cls) and cls.__dataclass_params__.frozen
    for base in filter(_is_ours, reversed(cls.__mro__)):
        data = {*attributes(base), *getattr(instance, "__dict__", ())}
        plain = "readonly" if frozen or issubclass(cls, tuple) else "attribute"
        found |= {name: plain for name in data if name[0] != "_" and name not in found}
        for name, member in vars(base).items():
            if name[0] != "_" or _is_operator(name, member):
                found[name] = plain if name in attributes(base) else _member(cls, name, member)
    return dict(sorted(found.items()))


@functools.cache
def attributes(cls):
    """The names that a class declares, or assigns on self."""
    if not _is_ours(cls) or cls.__module__.endswith("_mlxc"):
        return set()
    names = set(inspect.get_annotations(cls))
    for member in vars(cls).values():
        if _is_written(member):
            nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(member))))
            stored = (n for n in nodes if isinstance(getattr(n, "ctx", None), ast.Store))
            names |= {n.attr for n in stored if ast.unparse(n) == f"self.{getattr(n, 'attr', '')}"}
    return names


def _is_ours(cls):
    return cls.__module__.partition(".")[0] == "pymlxc"


def _is_written(member):
    """Whether it is a function in our source, not one that dataclasses or typing made."""
    if not inspect.isfunction(member):
        return False
    function = inspect.unwrap(member)
    return _is_ours(function) and not function.__code__.co_filename.startswith("<")


def _is_operator(name, member):
    return name.startswith("__") and name not in NOT_OPERATORS and _is_written(member)


def _member(cls, name, member):
    if isinstance(member, staticmethod | classmethod):
        return f"function{_signature(getattr(cls, name))}"
    if inspect.isfunction(member):
        return f"method{_signature(functools.partial(member, None), name.startswith('__'))}"
    if isinstance(member, property):
        return "attribute" if member.fset else "readonly"
    if inspect.isdatadescriptor(member) or isinstance(member, functools.cached_property):
        return "attribute"
    return f"constant({_value(member)})"


def _bases(cls):
    """The bases that a program can name in `except` or `isinstance`."""
    names = [
        base.__name__
        for base in cls.__mro__[1:-1]
        if base.__module__ == "builtins" or getattr(pymlxc, base.__name__, None) is base
    ]
    return f"bases({', '.join(names)})" if names else ""


class _Text(str):
    __repr__ = str.__str__


def _signature(function, by_position=False):
    fields = dataclasses.fields(function) if dataclasses.is_dataclass(function) else ()
    factories = {f.name: f.default_factory for f in fields if callable(f.default_factory)}
    parameters = []
    for each in inspect.signature(function).parameters.values():
        default = factories[each.name]() if each.name in factories else each.default
        unnamed = by_position and each.kind == each.POSITIONAL_OR_KEYWORD
        parameters.append(
            inspect.Parameter(
                each.name,
                each.POSITIONAL_ONLY if unnamed else each.kind,
                default=default if default is each.empty else _Text(_value(default)),
            )
        )
    return str(inspect.Signature(parameters))


def _fields(record):
    names = (field.name for field in dataclasses.fields(record))
    return ", ".join(f"{name}={_value(getattr(record, name))}" for name in names)


def _value(value):
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if dataclasses.is_dataclass(value):
        return f"{type(value).__name__}({'' if value == type(value)() else _fields(value)})"
    return "..." if repr(value).startswith("<") else repr(value)


def describe_commands(parser, title="$ pymlxc"):
    """A section for `parser` and each of its commands. A positional is named by its place."""
    flags, commands = {}, {}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, command in action.choices.items():
                commands |= describe_commands(command, f"{title} {name}")
            continue
        place = f"#{sum(name[0] == '#' for name in flags) + 1}"
        for name in action.option_strings or [place]:
            facts = _flag_facts(parser, action).items()
            flags[name] = {
                "": f"flag({', '.join(f'{k}={v!r}' for k, v in facts if v is not None)})"
            }
    return {title: dict(sorted(flags.items())), **commands}


def _flag_facts(parser, action):
    groups = [g for g in parser._mutually_exclusive_groups if action in g._group_actions]
    rivals = [other for group in groups for other in group._group_actions if other is not action]
    facts = {
        "takes": 1 if action.nargs is None else action.nargs,
        "required": action.required or None,
        "one_required": any(group.required for group in groups) or None,
        "excludes": sorted(name for other in rivals for name in other.option_strings) or None,
    }
    if action.nargs == 0:
        return facts
    default = getattr(action.default, "value", action.default)
    if isinstance(default, str) and default and action.type:
        default = action.type(default)
    implied = re.search(r"\(default: (\d+)\)", action.help or "")
    choices = [getattr(choice, "value", choice) for choice in action.choices or ()]
    return facts | {
        "repeats": isinstance(action, argparse._AppendAction) or None,
        "default": (list(default) or None) if isinstance(default, list | tuple) else default,
        "implied": int(implied[1]) if implied and default is None else None,
        "choices": choices or None,
        "refuses": None if choices else " ".join(_refused(action.type or str)) or None,
    }


def _refused(convert):
    for text in SAMPLE_ARGUMENTS:
        try:
            convert(text)
        except (argparse.ArgumentTypeError, ValueError):
            yield text


def to_text(surface):
    """`[section]`, then `name.members description`. `= section: names` repeats earlier ones."""
    lines, first = [], {}
    for section, entries in surface.items():
        own, repeated = [], {}
        for name, entry in entries.items():
            source = first.setdefault((name, *entry.items()), section)
            if source == section:
                own += _lines(name, entry)
            else:
                repeated.setdefault(source, []).append(name)
        lines.append(f"[{section}]")
        for source, names in repeated.items():
            parts = textwrap.wrap(" ".join(names), 100, break_on_hyphens=False)
            lines += [f"= {source}: {part}" for part in parts]
        lines += [*own, ""]
    return "\n".join(lines)


def _lines(name, entry):
    alike = {}
    for member, text in entry.items():
        alike.setdefault(text, []).append(member)
    return [f"{name}.{','.join(keys)}".rstrip(".") + f" {text}" for text, keys in alike.items()]


def from_text(text):
    surface = {}
    for line in filter(None, text.splitlines()):
        if line.startswith("["):
            entries = surface[line[1:-1]] = {}
        elif line.startswith("= "):
            source, names = line[2:].split(": ")
            entries |= {name: surface[source][name] for name in names.split()}
        else:
            key, description = line.split(" ", 1)
            name, _, keys = key.partition(".")
            entries.setdefault(name, {}).update(dict.fromkeys(keys.split(","), description))
    return surface
