"""The root package's names, as a program and as a type checker see them."""

import importlib
import os
import re
import subprocess
import sys

import pytest

import pymlxc as mlx
from support.project import PACKAGE

# The root package has its own version of these, as in Go.
TWINS = {"LoadConfig", "Model", "Tokenizer", "load_tokenizer", "slice"}


def test_every_name_of_every_layer_is_that_layers_object():
    differing = {
        name
        for layer in (*mlx._LAYERS, "metal")
        for module in [importlib.import_module(f"pymlxc.{layer}")]
        for name in module.__all__
        if getattr(mlx, name) is not getattr(module, name)
    }
    assert differing == TWINS
    assert all(getattr(mlx, name) is getattr(mlx.model, name) for name in TWINS)


def test_dir_lists_what_can_be_had_and_nothing_else_can():
    assert {"Job", "metal", "inference", "slice"} <= set(dir(mlx))
    assert all(hasattr(mlx, name) for name in dir(mlx))
    for name in ("load_modle", "importlib", "__wrapped__"):
        with pytest.raises(AttributeError, match=f"no attribute '{name}'"):
            getattr(mlx, name)


def test_a_type_checker_sees_the_objects_that_a_program_gets(tmp_path):
    pytest.importorskip("mypy")
    expected = {
        "mlx.load_model('m')": "pymlxc.api.root_model.Model",
        "mlx.Model.__new__(mlx.Model).generate('a')": "str",
        "mlx.metal.Model.__new__(mlx.metal.Model)": "pymlxc.api.models.text_model.Model",
        "mlx.Tokenizer.__new__(mlx.Tokenizer)": "pymlxc.api.root_tokenizer.Tokenizer",
        "mlx.metal.load_tokenizer('m')": "pymlxc.packs.tokenizer.Tokenizer",
        "mlx.slice(mlx.ones(3), 0, 1, 0)": "pymlxc.core.arrays.Array",
        "mlx.metal.slice(mlx.ones(3), [0], [1])": "pymlxc.core.arrays.Array",
    }
    lines = ["import pymlxc as mlx", *(f"reveal_type({source})" for source in expected)]
    for package in (mlx, mlx.metal, mlx.inference):
        prefix = package.__name__.replace("pymlxc", "mlx")
        lines += [f"{prefix}.{name}" for name in package.__all__]
    (tmp_path / "program.py").write_text("\n".join([*lines, "mlx.load_modle"]))

    done = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "program.py"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(PACKAGE.parent)},
        capture_output=True,
        text=True,
    )
    revealed = re.findall(r'Revealed type is "(?:builtins\.)?(.*)"', done.stdout)
    assert revealed == list(expected.values()), done.stdout + done.stderr
    errors = re.findall(r"error: (.*)", done.stdout)
    assert len(errors) == 1 and '"load_modle"' in errors[0], errors
