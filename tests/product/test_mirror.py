"""Every identifier of go-mlx has its Python twin, with Go's values, order and JSON keys."""

import ast
import csv
import dataclasses
import inspect
import re
from types import SimpleNamespace

import pytest

import pymlxc
from pymlxc import inference, metal
from released.surface import attributes
from support.project import ROOT

PACKAGES = {"mlx": pymlxc, "metal": metal, "inference": inference}
# A raw pointer, and flags that tell a zero from an absent value.
LEFT_OUT = {
    "Array.ShapeRaw",
    *(
        f"AdamWConfig.{name}Set"
        for name in ("LearningRate", "Beta1", "Beta2", "Eps", "WeightDecay")
    ),
}
PROPERTIES = {"Array.shape", "Array.dtype", "Array.size"}


@pytest.fixture(scope="module")
def table():
    with open(ROOT / "tests/go_mlx/api.tsv", encoding="utf-8") as stream:
        rows = csv.DictReader(stream, delimiter="\t", quoting=csv.QUOTE_NONE)
        return [SimpleNamespace(**row) for row in rows]


def is_left_out(row):
    return row.go_name in LEFT_OUT


def mirrored(table, *kinds):
    """(row, the package or class that holds its twin, the twin's name) for rows of these kinds."""
    for row in table:
        if row.kind in kinds and not is_left_out(row):
            owner, _, name = row.python_name.rpartition(".")
            package = PACKAGES[row.package]
            yield row, getattr(package, owner) if owner else package, name


def is_present(row):
    package = PACKAGES[row.package]
    name, _, member = row.python_name.partition(".")
    if name not in package.__all__:
        return False
    twin = getattr(package, name)
    if not member or hasattr(twin, member):
        return True
    return row.kind == "field" and any(member in attributes(cls) for cls in twin.__mro__)


def go_parameters(signature):
    """The parameters in a Go signature, without the context."""
    text = re.sub(r"^func (\(.*?\) )?|^\w+(?=[(\[])", "", signature)
    text = re.sub(r"^\w*(\[.*?\](?=\())?\(", "", text)
    while not re.match(r"[^(]*\)", text):
        text = re.sub(r"\([^()]*\)", "", text, count=1)
    parameters = [part.strip() for part in text.partition(")")[0].split(",")]
    return [part for part in parameters if part and "context.Context" not in part]


def test_every_row_has_a_twin_but_those_left_out(table):
    missing = [row.go_name for row in table if not is_present(row)]
    assert missing == [row.go_name for row in table if is_left_out(row)]
    assert len(missing) <= 0.05 * len(table)


def test_the_porting_guide_names_what_is_left_out(table):
    guide = (ROOT / "docs/porting.md").read_text(encoding="utf-8")
    names = {row.go_name.split(".")[1] for row in table if is_left_out(row)}
    assert [name for name in names if f"{name}`" not in guide] == []


def test_constants_have_gos_values(table):
    for row, package, name in mirrored(table, "const"):
        value, written = getattr(package, name), row.signature.rpartition("= ")[2]
        if written.startswith("C.MLX_"):
            assert str(value) == written.removeprefix("C.MLX_").lower()
        else:
            assert value == ast.literal_eval(written), row.go_name


def test_functions_and_methods_take_gos_arguments(table):
    refused = []
    for row, owner, name in mirrored(table, "func", "method"):
        twin = getattr(owner, name)
        if row.python_name in PROPERTIES:
            assert inspect.isdatadescriptor(twin)
            continue
        arguments = go_parameters(row.signature)
        # LoadAndInit is variadic only to make its one config optional.
        if arguments and "..." in arguments[-1] and name != "load_and_init":
            arguments.append("one more")
        if row.kind == "method" and inspect.isfunction(inspect.getattr_static(owner, name)):
            arguments.insert(0, "self")
        try:
            inspect.signature(twin).bind(*arguments)
        except TypeError as error:
            refused.append(f"{row.package}.{row.python_name}: {error}")
    assert refused == []


def test_records_use_gos_json_keys(table):
    wrong = []
    for row, cls, name in mirrored(table, "field"):
        if tag := re.search(r'json:"([^",]*)', row.signature):
            (tags,) = (field.metadata for field in dataclasses.fields(cls) if field.name == name)
            key = "-" if tags.get("skip") else tags.get("key", name.removesuffix("_"))
            if key != tag[1]:
                wrong.append(f"{row.go_name}: {key}")
    assert wrong == []


def test_positional_fields_come_in_gos_order(table):
    go_order = {}
    for row, cls, name in mirrored(table, "field"):
        if dataclasses.is_dataclass(cls):
            go_order.setdefault((row.package, cls), []).append(name)
    reordered = set()
    for (_, cls), names in go_order.items():
        positional = [field.name for field in dataclasses.fields(cls) if not field.kw_only]
        if positional[: len(names)] != names[: len(positional)]:
            reordered.add(cls.__name__)
    # Go's three packages order these differently, and here each is one class.
    assert reordered == {"GenerateConfig", "Token"}
