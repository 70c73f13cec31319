"""Writes api.md from the package's signatures and docstrings. Run it with `make docs`."""

import dataclasses
import enum
import functools
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import api_source as source
from api_sections import SECTIONS, Section, section_of

import pymlxc

INTRODUCTION = """\
# API reference

This page lists every public name, by task. After `import pymlxc as mlx`, write `mlx.` before each.
A section begins with the calls that most programs need. For the others it gives the first paragraph
of the docstring, and Python's `help` has the rest. A field is shown with its default only where
that is a plain value other than zero or empty. `make docs` writes this page from the source.
"""
TYPES = "Signatures use these shorthands, which are not names that you can import:"
# Public classes share members with the engine. Those of these names or types are not for users.
ENGINE = re.compile(
    r"\b(AdapterWeights|BoundPlan|ChatTemplate|Handle|LoRASettings|Ordering|StreamDecoder|Totals"
    r"|TableChanges|^(add_step|add_validation|carry|files_with|identity|low_rank"
    r"|origin_for|own_text|penalty|read|reference|sharing|start_of|template_identity|working_dtype"
    r"|validations_since_best|kept_validation|shortcuts))\b"
)
SHARED_FIELDS = ("RunSettings", "RunConfig")


@dataclasses.dataclass
class Entry:
    """A function, a class or a member. `parts` is None for what is not called."""

    name: str
    doc: str
    parts: list[str] | None = None
    result: str = ""
    more: str = ""

    @property
    def is_taught(self) -> bool:
        """Whether its docstring describes arguments, and so is shown whole."""
        return "Args:" in self.doc

    def signature(self, width: int = 10**6) -> str:
        """On one line if that fits, and else with a line for each parameter."""
        if self.parts is None:
            return f"{self.name}: {self.result}" if self.result else self.name
        end = f") -> {self.result}" if self.result else ")"
        line = f"{self.name}({', '.join(self.parts)}{end}"
        lines = [f"{self.name}(", *(f"    {part}," for part in self.parts), end]
        return line if len(line) <= width else "\n".join(lines)


def reference() -> str:
    """The whole page."""
    names: dict[Section, list[str]] = {section: [] for section in SECTIONS}
    for name, value in source.public().items():
        names[section_of(name, value)].append(name)
    lines = [INTRODUCTION, "| Section | Begins with |", "|---|---|"]
    lines += [f"| [{s.title}](#{_anchor(s.title)}) | {_listed(s.first.split())} |" for s in names]
    lines += ["", TYPES, "", "| Type | Meaning |", "|---|---|"]
    lines += [f"| `{name}` | {meaning} |" for name, meaning in source.SHORTHANDS.items()]
    described: dict[int, str] = {}
    for section, own in names.items():
        page = section.guide.partition("#")[0]
        lines += ["", f"## {section.title}", "", f"The guide is [{page}]({section.guide})."]
        lines += _section(section, own, described)
    return "\n".join(lines) + "\n"


def _anchor(title: str) -> str:
    return "".join(c for c in title.lower() if c.isalnum() or c in " -").replace(" ", "-")


def _section(section: Section, names: list[str], described: dict[int, str]) -> Iterator[str]:
    """Leading names and those with described arguments in full, and the others in a table."""
    first, objects = section.first.split(), source.public()
    ordered = [*first, *sorted(set(names) - set(first), key=lambda n: (n[-1].isupper(), n.lower()))]
    brief: list[Entry] = []
    constants = []
    for name in ordered:
        if not source.is_ours(value := objects[name]):
            if name.isupper():
                constants.append(name)
            else:
                brief.append(Entry(name, f"The type `{_alias(name)}`."))
            continue
        if id(value) in described:
            brief.append(Entry(name, f"Another name for `{described[id(value)]}`."))
            continue
        described[id(value)] = name
        head, *members = _entries(name, value, described)
        if name in first or head.is_taught:
            yield from _in_full(head, "###")
            for member in members:
                yield from _in_full(member, "####") if member.is_taught else ()
            rest = [member for member in members if not member.is_taught]
            yield from _table(f"#### More of `{name}`" if len(rest) < len(members) else "", rest)
        else:
            brief += [head, *members]
    yield from _table("### Also" if first else "", brief)
    yield from ["", *textwrap.wrap(f"Constants: {_listed(constants)}.", 100)] if constants else ()


def _alias(name: str) -> str:
    *module, key = name.split(".")
    layers = module or pymlxc._LAYERS
    return next(filter(None, (source.alias(key, f"pymlxc.{layer}") for layer in layers)))


def _entries(name: str, value: Any, described: dict[int, str]) -> list[Entry]:
    """A function; or a class, and then each member that has a docstring and no entry yet."""
    doc = inspect.getdoc(value) or ""
    if not isinstance(value, type):
        return [Entry(name, doc, source.parameters(value), source.result(value))]
    members: dict[str, Any] = {}
    for base in filter(source.is_ours, reversed(value.__mro__)):
        members |= {key: each for key, each in vars(base).items() if key[0] != "_"}
    head, entries, plain = Entry(name, doc), [], []
    shared: dict[str, list[str]] = {}
    for key, member in sorted(members.items()):
        entry = _member(key, member, inspect.getdoc(getattr(value, key, None)) or "")
        if entry is None or ENGINE.search(entry.signature()):
            continue
        if (owner := described.setdefault(id(member), name)) != name:
            shared.setdefault(owner, []).append(key)
        elif (usual := getattr(member, "__name__", key)) != key and members.get(usual) is member:
            entries.append(Entry(f"{name}.{key}", f"Another name for `{usual}`."))
        elif entry.doc:
            entries.append(dataclasses.replace(entry, name=f"{name}.{key}"))
        else:
            plain.append(entry.signature())
    fields = [each for each in _fields(value, head) if each[0] != "_" and not ENGINE.search(each)]
    notes = [f"It has {_listed(fields + plain)}."] if fields + plain else []
    if name != "SFTConfig" and any(base.__name__ in SHARED_FIELDS for base in value.__mro__):
        notes.append("It also has the [settings of every run](runs.md#settings).")
    notes += [f"As in `{owner}`: {_listed(keys)}." for owner, keys in shared.items()]
    head.more = " ".join(notes)
    return [head, *entries]


def _member(key: str, member: Any, doc: str) -> Entry | None:
    if isinstance(member, property | functools.cached_property):
        getter: Any = member.fget if isinstance(member, property) else member.func
        return (
            None if getter.__name__ == "<lambda>" else Entry(key, doc, None, source.result(getter))
        )
    function = getattr(member, "__func__", member)
    if inspect.isfunction(function) and source.is_ours(function):
        return Entry(key, doc, source.parameters(function), source.result(function))
    return None


def _fields(cls: Any, head: Entry) -> list[str]:
    """A class's members or fields. One with a constructor of its own gives `head` that too."""
    if issubclass(cls, enum.Enum):
        return list(cls.__members__)
    bases = list(filter(source.is_ours, reversed(cls.__mro__)))
    types = {key: kind for base in bases for key, kind in source.annotated(base).items()}
    if dataclasses.is_dataclass(cls):
        shared = [base for base in bases if base.__name__ in SHARED_FIELDS]
        elsewhere = {key for base in shared for key in source.annotated(base)}
        return [
            f"{each.name}: {types.get(each.name) or _plain(each.type)}{_default(each.default)}"
            for each in dataclasses.fields(cls)
            if head.name == "SFTConfig" or each.name not in elsewhere
        ]
    constructors = [each for base in bases if source.is_ours(each := vars(base).get("__init__"))]
    if constructors:
        parts = source.parameters(constructors[-1])
        needed = [part for part in parts if ENGINE.search(part) and " = " not in part]
        kept = [part for part in parts if not ENGINE.search(part)]
        head.parts = None if needed else kept[:-1] if kept[-1:] == ["*"] else kept
    names = {*types, *(key for each in constructors for key in source.assigned(each))}
    ordered = list(types) if issubclass(cls, tuple) else sorted(names)
    return [f"{key}: {types[key]}" if key in types else key for key in ordered]


def _plain(kind: Any) -> str:
    return kind.__name__ if isinstance(kind, type) else str(kind)


def _default(value: Any) -> str:
    """A default that is a plain value other than zero or empty."""
    if isinstance(value, enum.Enum):
        value = value.value if isinstance(value.value, str) else str(value)
    return f" = {value!r}" if type(value) in (bool, int, float, str) and value else ""


def _in_full(entry: Entry, level: str) -> Iterator[str]:
    yield from ["", f"{level} `{entry.name}`"]
    if entry.parts is not None:
        yield from ["", "```pyi", entry.signature(100), "```"]
    for paragraph in entry.doc.split("\n\n"):
        title, _, body = paragraph.partition("\n")
        body = textwrap.dedent(body)
        if title == "Example:":
            yield from ["", "```pycon", body, "```"]
        elif title in ("Args:", "Raises:"):
            items = re.sub(r"\n +", " ", body).splitlines()
            lead = "Raises " if title == "Raises:" else ""
            pairs = (item.partition(": ") for item in items)
            yield from ["", *(f"- {lead}{_listed(n.split(', '))}: {t}" for n, _, t in pairs)]
        else:
            yield from ["", paragraph]
    yield from ["", entry.more] if entry.more else ()


def _table(heading: str, entries: list[Entry]) -> Iterator[str]:
    if entries:
        yield from ["", heading] if heading else ()
        yield from ["", "| Name | Meaning |", "|---|---|"]
    for entry in entries:
        summary = " ".join([*entry.doc.partition("\n\n")[0].split(), *entry.more.split()])
        cells = (f"`{entry.signature()}`", summary)
        yield "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _listed(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(reference(), encoding="utf-8")
