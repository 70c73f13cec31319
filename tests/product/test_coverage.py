"""How much of mlx-c's interface is bound, and that the manual explains the rest."""

import csv
import re

from support.project import ROOT

COMPUTING = {"ops", "linalg", "fft", "random", "fast", "distributed", "transforms"}


def test_every_computing_function_is_bound_or_explained(shared):
    with (shared / "mlx-c/functions.tsv").open(encoding="utf-8") as table:
        rows = list(csv.DictReader(table, delimiter="\t"))
    wanted = {row["function"] for row in rows if row["header"] in COMPUTING}
    interface = (ROOT / "vendor/mlxc/interface.txt").read_text(encoding="utf-8")
    bound = set(re.findall(r"^[a-z ]*(mlx_\w+)\(", interface, re.MULTILINE))
    bound |= {f"mlx_{name}_free" for name in re.findall(r"handle (\w+) =", interface)}
    manual = (ROOT / "docs/ops.md").read_text(encoding="utf-8").partition("## How much")[2]
    assert set(re.findall(r"`(mlx_\w+)`", manual)) == wanted - bound
    assert f"{len(wanted & bound)} of the {len(wanted)} " in manual
    assert len(wanted & bound) >= 0.95 * len(wanted)
