"""Each method gives on two ranks what it gives in one process."""

import json
import os
import subprocess
import sys

import numpy as np

from support.methods import RUNS
from support.runs import TESTS, finish, ring


def test_two_ranks_equal_one_process(model, tmp_path):
    # First, because a new GPU machine takes minutes to compile kernels, which the ranks then load.
    expected = {name: run(model) for name, run in RUNS.items()}
    path = os.pathsep.join([str(TESTS), *sys.path])
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "support.methods", str(model)],
            env={**os.environ, "PYTHONPATH": path, **place},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for place in ring(tmp_path)
    ]
    outputs = finish(*processes, timeout=240)
    assert [process.returncode for process in processes] == [0, 0], outputs
    first, second = (json.loads(stdout) for stdout, _ in outputs)
    assert first == second
    for name, figures in expected.items():
        for figure, alone in figures.items():
            np.testing.assert_allclose(first[name][figure], alone, atol=2e-5, err_msg=name)
