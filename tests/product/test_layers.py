"""Imports point one way, only the binding sees C, and a program loads only what it uses."""

import ast

import pytest

from support.arrays import output_of
from support.project import PACKAGE

# A layer may import those that come after it.
ORDER = [
    ("__main__",),
    ("cli",),
    ("__init__", "metal", "inference"),
    ("model",),
    ("train",),
    ("models",),
    ("packs",),
    ("nn",),
    ("core",),
    ("common",),
]
RANK = {layer: rank for rank, layers in enumerate(ORDER) for layer in layers}
NATIVE = ("cffi", "pymlxc.core._mlxc", "pymlxc.core.native", "pymlxc.core.arrays.ops")
PEERS = ("mlx", "mlx_lm", "torch", "transformers", "peft")


def imported_names(source):
    """Every dotted name that the source imports, within functions too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module}.{alias.name}" for alias in node.names)


def faults(layer, source):
    for name in imported_names(source):
        top, second, *_ = *name.split("."), ""
        upward = top == "pymlxc" and RANK.get(second, RANK["__init__"]) < RANK[layer]
        native = layer != "core" and any(f"{name}.".startswith(f"{each}.") for each in NATIVE)
        if upward or native or top in ("", *PEERS):
            yield name


def test_no_module_imports_across_the_rules():
    found = []
    for path in PACKAGE.rglob("*.py"):
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        found += [f"{path}: {name}" for name in faults(layer, path.read_bytes())]
    assert found == []


@pytest.mark.parametrize(
    "source",
    [
        "from pymlxc.models.decoder import Decoder",
        "def late():\n    from pymlxc import train",
        "import pymlxc",
        "from pymlxc.core.native import ffi",
        "from .linear import Linear",
        "import mlx.core",
    ],
)
def test_the_rules_notice_a_planted_import(source):
    assert len(list(faults("nn", source))) == 1


def test_layers_and_extras_are_imported_when_they_are_used():
    before, after = output_of("""
        import sys
        import pymlxc
        pymlxc.add(pymlxc.ones(2), pymlxc.ones(2)).tolist()
        print(*sys.modules)
        from pymlxc import *
        print(*sys.modules)
    """).splitlines()
    assert not {"pymlxc.nn", "pymlxc.packs", "pymlxc.models", "pymlxc.train"} & {*before.split()}
    assert "pymlxc.train.grpo" in after.split()
    assert not {"tokenizers", "jinja2", "huggingface_hub", "gguf", "tqdm", *PEERS} & {
        *after.split()
    }
