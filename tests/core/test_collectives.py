"""The collectives, between two processes on a ring."""

import json
import os
import subprocess
import sys

import pytest

from support.arrays import output_of
from support.runs import finish, ring

PROGRAM = """
import json
import pymlxc as mlx
from pymlxc import distributed as d

mlx.set_default_device("cpu")
rank = d.init(True, "ring").rank()
x = mlx.array([[1.0, 5.0], [4.0, 2.0]][rank])
found = {f.__name__: f(x).tolist() for f in (d.all_sum, d.all_max, d.all_min, d.all_gather)}
found["gradient"] = mlx.grad(lambda x: (d.all_gather(x) * mlx.arange(4)).sum())(x).tolist()
found["passed"] = (d.recv_like(x, 0) if rank else d.send(x, 1)).tolist()
found["returned"] = (d.send(x, 0) if rank else d.recv([2], x.dtype, 1)).tolist()
found["refused"] = 0
for mistake in (
    lambda: d.send(x, rank), lambda: d.recv_like(x, 2), lambda: d.sum_scatter(x).tolist(),
    lambda: d.init().split(0),
):
    try:
        mistake()
    except (ValueError, RuntimeError):
        found["refused"] += 1
print(json.dumps(found))
"""


@pytest.mark.cpu_only
def test_two_ranks(tmp_path):
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", PROGRAM],
            env=os.environ | each,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        for each in ring(tmp_path, 2)
    ]
    for rank, (out, errors) in enumerate(finish(*processes)):
        assert out, errors
        assert json.loads(out) == {
            "all_sum": [5, 7],
            "all_max": [4, 5],
            "all_min": [1, 2],
            "all_gather": [1, 5, 4, 2],
            "gradient": [2 * rank, 2 * rank + 1],
            "passed": [1, 5],
            "returned": [4, 2],
            "refused": 4,
        }


def test_without_a_launcher_a_process_is_alone_and_the_rarer_ops_load_on_first_use():
    program = """
        import sys
        import pymlxc as mlx
        print([m for m in ("extra", "linalg", "fft") if f"pymlxc.core.{m}" in sys.modules])
        d = mlx.distributed
        print(d.is_available("ring"), d.init().size(), d.sum_scatter(mlx.ones(2)).tolist())
    """
    assert output_of(program).splitlines() == ["[]", "True 1 [1.0, 1.0]"]
