"""The API reference is current, and the manual cites only names that a user can import."""

import builtins
import functools
import importlib
import re
import typing

import pytest

import pymlxc as mlx
from support.manual import FENCED
from support.project import PACKAGE, ROOT

# The architecture's page is about the internals.
PAGES = [ROOT / "README.md", *sorted(set(ROOT.glob("docs/*.md")) - {ROOT / "docs/architecture.md"})]
MODULES = ("linalg", "fft", "distributed", "metal", "inference")
OTHER_PROGRAMS = ("mlx.core", "mlx.launch", "mlx.nn")
OTHER_TYPES = {"ContextManager", "Event", "NDArray", "Path", "PathLike", "Self"}
REFERENCE = (ROOT / "docs/api.md").read_text(encoding="utf-8")
SHORTHANDS = set(re.findall(r"^\| `(\w+)` \|", REFERENCE.partition("\n## ")[0], re.MULTILINE))
EXPORTED = {name for module in (mlx, *map(mlx.__getattr__, MODULES)) for name in module.__all__}


@functools.cache
def internal_names():
    """The package's own modules, functions and classes whose names could mean nothing else.

    A name that is also in quotes, an attribute or a parameter may be a key, a field or a keyword.
    """
    source = "\n".join(path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py"))
    defined = set(re.findall(r"^(?:def|class) (\w+)", source, re.MULTILINE))
    defined |= {path.stem for path in PACKAGE.rglob("*.py")}
    other = re.findall(r'"(\w+)"|(?:    def |self\.)(\w+)|[ (*](\w+): ', source)
    marked = {name for name in defined if "_" in name or name[0].isupper()}
    return marked - EXPORTED - SHORTHANDS - {name for found in other for name in found}


def code_spans(text):
    return re.findall(r"`([^`\n]+)`", FENCED.sub("", text))


def private_citations(text):
    """What a page names of the package, but a user cannot rely on."""
    text = re.sub(r"<!--.*?-->|^```go$.*?^```$", "", text, flags=re.DOTALL | re.MULTILINE)
    spans = [span for span in code_spans(text) if not span.endswith((".json", ".jinja", ".py"))]
    found = {re.match(r"\w*(?=$|[(.])|", span)[0] for span in spans} & internal_names()
    for module, names in re.findall(r"from (pymlxc[\w.]*) import ([\w, ]+)", text):
        text += "".join(f" {module}.{name.split()[0]}" for name in names.split(","))
    for cited in re.findall(r"(?<![\w/.-])(?:mlx|pymlxc)\.\w+(?:\.\w+)?", text):
        _, name, *inner = cited.split(".")
        if name in MODULES:
            is_public = set(inner) <= set(getattr(mlx, name).__all__)
        else:
            is_public = name in (*root_names(), "__version__") or cited.startswith(OTHER_PROGRAMS)
        found |= set() if is_public else {cited}
    return found


@functools.cache
def root_names():
    return mlx.__all__


def test_the_api_reference_is_current(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs")
    assert importlib.import_module("write_api").reference() == REFERENCE, "run `make docs`"


def test_the_reference_lists_every_public_name():
    assert set(re.findall(r"`(?:[a-z]+\.)?(\w+)[`(]", REFERENCE)) >= EXPORTED


def test_the_types_in_the_reference_are_public():
    spans = re.findall(r"```pyi\n(.*?)```", REFERENCE, re.DOTALL)
    spans += [span for span in code_spans(REFERENCE) if ": " in span or ") -> " in span]
    code = re.sub(r"'[^']*'|\"[^\"]*\"|\.[A-Z_\d]+\b", "", " ".join(spans))
    types = set(re.findall(r"(?:[:>|,=] |\[)(_?[A-Z]\w+)\b(?!:)", code))
    assert {"Array", "SFTResult", "RunReport"} <= types
    assert types - EXPORTED - SHORTHANDS - OTHER_TYPES - {*dir(builtins), *dir(typing)} == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_cites_only_public_names(page):
    text = page.read_text(encoding="utf-8")
    if page.name == "porting.md":  # whose prose has Go's names too
        text = "\n".join(block[0] for block in FENCED.finditer(text))
    assert private_citations(text) == set()


@pytest.mark.parametrize(
    "text",
    [
        "See `check_heads` for the shapes.",
        "`Trainer.run()` does it.",
        "mlx.load_modle('m')",
        "mlx.linalg.absent(a)",
        "from pymlxc.train.loop.trainer import fit",
        "from pymlxc import load_model, packs",
    ],
)
def test_an_internal_or_misspelt_name_is_found(text):
    assert len(private_citations(text)) == 1
