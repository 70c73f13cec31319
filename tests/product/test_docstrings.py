"""The examples in docstrings run, and their lists of arguments name real ones."""

import doctest
import inspect
import re

import pytest

import pymlxc as mlx
from support import manual


def documented(marker):
    """The public functions, classes and methods whose docstring has that marker."""
    found = {name: getattr(mlx, name) for name in mlx.__all__}
    for name, owner in list(found.items()):
        if isinstance(owner, type):
            found |= {f"{name}.{key}": value for key, value in vars(owner).items() if key[0] != "_"}
    names = {v: k for k, v in found.items() if callable(v) and marker in (v.__doc__ or "")}
    return pytest.mark.parametrize("value", names, ids=names.values())


@documented(">>>")
def test_an_example_gives_what_it_shows(value, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    if "HuggingFaceTB" in value.__doc__:
        manual.prepare(tmp_path)
        manual.provide_models(value.__doc__)
    test = doctest.DocTestParser().get_doctest(value.__doc__, {"mlx": mlx}, value.__name__, "", 0)
    assert doctest.DocTestRunner(verbose=False).run(test).failed == 0


@documented("Args:")
def test_the_arguments_that_are_described_exist(value):
    section = inspect.getdoc(value).partition("Args:\n")[2].partition("\n\n")[0]
    described = re.findall(r"\w+", " ".join(re.findall(r"^    (\S[^:]*):", section, re.MULTILINE)))
    assert described and set(described) <= set(inspect.signature(value).parameters)
