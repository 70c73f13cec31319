"""The public surface may only grow."""

import argparse
import dataclasses

import pytest

import pymlxc as mlx
from released import surface
from released.growth import breaks
from released.programs import whole_surface
from released.results import RELEASES


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_nothing_that_was_released_has_changed(release, inside):
    old = surface.from_text((release / "surface.txt").read_text(encoding="utf-8"))
    new = whole_surface()
    found = breaks(old, new)
    assert not found, "\n".join(found)
    assert surface.from_text(surface.to_text(new)) == new


def test_the_first_release_is_pinned():
    assert "0.1.0" in [folder.name for folder in RELEASES]


def defined(source):
    """The surface of a module whose only name is `x`."""
    names = {"__name__": "pymlxc.common", "dataclass": dataclasses.dataclass}
    exec(f"import enum, typing\n{source}", names)
    return {"module": {"x": surface.describe(names["x"])}}


def flags(*added, exclusive=False):
    parser = argparse.ArgumentParser()
    group = parser.add_mutually_exclusive_group() if exclusive else parser
    for name, settings in added:
        group.add_argument(name, **settings)
    return surface.describe_commands(parser)


@pytest.mark.parametrize(
    ("old", "new", "passes"),
    [
        ("a, b=1", "a, b=1, c=2, *, d=3, **more", True),
        ("a, *, b=1, c=2", "a=0, *, c=2, d=3, b=1", True),
        ("a, *, b=1", "a, b=1", True),
        ("a, /, b", "z, b", True),
        ("a, b=1", "a", False),
        ("a, b=1", "a, b=2", False),
        ("a, b=1", "a, b", False),
        ("a, b=1", "a, c=1", False),
        ("a, b=1", "a, *, b=1", False),
        ("a, b=1", "a, c=0, b=1", False),
        ("a, b=1", "a, /, b=1", False),
        ("a, b", "b, a", False),
        ("a", "a, *, b", False),
        ("a, /", "*, a", False),
        ("a, *rest", "a, b=1, *rest", False),
        ("a, *rest", "a", False),
        ("a, **more", "a", False),
    ],
)
def test_planted_changes_to_a_signature(old, new, passes):
    assert (breaks(defined(f"def x({old}): ..."), defined(f"def x({new}): ...")) == []) == passes


RECORD = "@dataclass\nclass x:\n a: int = 1\n b: int = 2"
PROTOCOL = "class x(typing.Protocol):\n def f(self): ..."


@pytest.mark.parametrize(
    ("old", "was", "now", "passes"),
    [
        (RECORD, "= 2", "= 2\n c: int = 3", True),
        (RECORD, "int", "float", True),
        (RECORD, "= 2", "= 3", False),
        (RECORD, "a: int = 1", "c: int = 0\n a: int = 1", False),
        (RECORD, "dataclass", "dataclass(frozen=True)", False),
        (RECORD, "dataclass", "dataclass(kw_only=True)", False),
        ("class x:\n def f(self): ...", "def f", "def g", False),
        ("class x:\n def f(self): ...", "def f", "@property\n def f", False),
        ("class x:\n def f(self): ...", "...", "...\n def g(self): ...", True),
        (PROTOCOL, "...", "...\n def g(self): ...", False),
        ("class x(enum.Enum):\n A = 1", "1", "1\n B = 2", True),
        ("class x(enum.Enum):\n A = 1", "1", "2", False),
        ("class x(ValueError): ...", "ValueError", "ValueError, TypeError", True),
        ("class x(ValueError): ...", "ValueError", "RuntimeError", False),
        ("x = 3", "3", "4", False),
    ],
)
def test_planted_changes_to_a_class_or_constant(old, was, now, passes):
    assert (breaks(defined(old), defined(old.replace(was, now))) == []) == passes


@pytest.mark.parametrize(
    ("old", "new", "passes"),
    [
        ({"default": 1}, {"default": 1, "dest": "other", "metavar": "N", "help": "new"}, True),
        ({"action": "store_true"}, {"action": "store_false", "dest": "opposite"}, True),
        ({"required": True}, {"default": 1}, True),
        ({"choices": ["a"]}, {"choices": ["b", "a"]}, True),
        ({"help": "(default: 1)"}, {"default": 1}, True),
        ({"type": int}, {"type": float}, True),
        ({"help": "(default: 1)"}, {"default": 2}, False),
        ({"default": 1}, {}, False),
        ({}, {"required": True}, False),
        ({}, {"choices": ["a"]}, False),
        ({"choices": ["a", "b"]}, {"choices": ["a"]}, False),
        ({"type": float}, {"type": int}, False),
        ({"action": "store_true"}, {}, False),
        ({"action": "append"}, {}, False),
    ],
)
def test_planted_changes_to_a_flag(old, new, passes):
    assert (breaks(flags(("--a", old)), flags(("--a", new))) == []) == passes


def test_planted_changes_to_a_command():
    a, b = ("--a", {}), ("--b", {})
    assert breaks(flags(a), flags(a, b)) == []
    assert breaks(flags(a, b), flags(a)) == ["$ pymlxc: --b: is gone"]
    assert breaks(flags(a), flags(a, ("--b", {"required": True})))
    assert breaks(flags(a, b), flags(a, b, exclusive=True))


def test_planted_changes_to_the_package(monkeypatch):
    old = surface.describe_package()
    monkeypatch.setattr(mlx.metal, "__all__", [n for n in mlx.metal.__all__ if n != "add"])
    monkeypatch.delattr(mlx.Array, "__matmul__")
    found = breaks(old, surface.describe_package())
    assert {"pymlxc.metal: add: is gone", "pymlxc: Array.__matmul__: is gone"} <= set(found)
    assert all(": add: " in line or "__matmul__" in line for line in found)
