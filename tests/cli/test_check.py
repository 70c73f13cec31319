"""`pymlxc check` reaches every op of the kernel table, and names a kernel that is wrong."""

import json

import pytest

from pymlxc.api.check import compare
from pymlxc.cli.main import main
from pymlxc.core import stop_gradient
from pymlxc.core.kernels import cpu, table
from support.backends import pretend_mac


@pytest.fixture
def plant(monkeypatch):
    """Enter a kernel that the command has never heard of."""
    monkeypatch.setattr(table, "enabled", True)
    monkeypatch.setattr(compare, "CASES", {"dense": compare.CASES["dense"]})
    yield table.kernel("residual_sum", lambda *_: True, (0, 1))
    del table.TABLE["residual_sum"][0]


@pytest.mark.cpu_only
def test_it_passes_on_metals_branches_and_calls_every_op(monkeypatch, capsys):
    pretend_mac(monkeypatch)
    called = set()
    for name, entries in table.TABLE.items():
        entries.insert(0, table.Entry(lambda *_, name=name: called.add(name), None, ()))
    try:
        code = main(["check", "--json", "--quiet"])
    finally:
        for entries in table.TABLE.values():
            del entries[0]
    report = json.loads(capsys.readouterr().out)
    assert [row for row in report["comparisons"] if not row["passed"]] == []
    assert (code, report["passed"], report["device"]) == (0, True, "gpu")
    assert {"gated", "spread", "adamw"} <= {row["path"] for row in report["comparisons"]}
    assert called == set(table.TABLE), "add a model that uses the op to api/check/cases.py"


@pytest.mark.skipif(not cpu.in_use(), reason="the CPU kernels are absent or off")
def test_it_compares_the_cpus_kernels_for_decoding_and_for_large_work(monkeypatch, capsys):
    monkeypatch.setattr(compare, "CASES", {"dense": compare.CASES["4-bit"]})
    assert main(["check", "--json", "--quiet", "--device", "cpu"]) == 0
    rows = json.loads(capsys.readouterr().out)["comparisons"]
    found = {row["path"]: row["difference"] for row in rows}
    assert {"token_step", "table_rows", "join", "large products"} <= found.keys()
    assert found["int8"] > 100 * found["all kernels"]


def test_a_wrong_gradient_is_traced_to_its_kernel(plant, capsys):
    plant(lambda x, update: x + 0.99 * update + 0.01 * stop_gradient(update))
    assert main(["check", "--json", "--quiet"]) == 1
    report = json.loads(capsys.readouterr().out)
    failed = {row["path"]: row["where"] for row in report["comparisons"] if not row["passed"]}
    assert not report["passed"] and failed.keys() == {"residual_sum", "all kernels"}
    assert failed["residual_sum"].startswith("the gradient of")


def test_a_kernel_that_raises_is_in_the_report(plant, capsys):
    plant(lambda *_: {}["no such pipeline"])
    assert main(["check", "--quiet"]) == 1
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["passed", "no"] in lines
    (line,) = (" ".join(words) for words in lines if words[:2] == ["FAILED", "residual_sum"])
    assert line.endswith("KeyError: 'no such pipeline'")
