"""Only the binding sees C, and a program loads only what it uses. `make lint` checks the layers."""

import ast

import pytest

from support.arrays import output_of
from support.project import PACKAGE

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
        top = name.partition(".")[0]
        native = layer != "core" and any(f"{name}.".startswith(f"{each}.") for each in NATIVE)
        if native or name == "pymlxc" or top in ("", *PEERS):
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
        "def late():\n    import torch",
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
    assert "pymlxc.api.grpo" in after.split()
    assert not {"tokenizers", "jinja2", "huggingface_hub", "gguf", "tqdm", *PEERS} & {
        *after.split()
    }


def test_help_loads_no_native_code():
    loaded = output_of("""
        import sys
        sys.argv = ["pymlxc"]
        from pymlxc.cli.main import build_parser
        build_parser()
        print(*sys.modules)
    """)
    assert "pymlxc.train.methods.grpo.settings" in loaded and "pymlxc.core" not in loaded
