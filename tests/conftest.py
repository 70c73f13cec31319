import os
import subprocess
import sys
from pathlib import Path

import pytest

# CUDA rounds float32 products to TF32 unless told not to, which no parity test would survive.
os.environ.setdefault("MLX_ENABLE_TF32", "0")

TESTS = Path(__file__).resolve().parent
SHARED = Path(os.environ.get("PYMLXC_SHARED", TESTS.parent.parent / "shared"))

# A CPU that is faster in bfloat16 would train in it. test_cpu_levels.py covers those levels.
# This is no hook, since a folder's own conftest.py can import pymlxc before any hook has run.
if "PYMLXC_CPU_LEVEL" not in os.environ:
    script = "import pymlxc; print(pymlxc.provider_info()['fastest_precision'])"
    if subprocess.check_output([sys.executable, "-c", script], text=True) == "bfloat16\n":
        os.environ["PYMLXC_CPU_LEVEL"] = "avx512"


@pytest.fixture(scope="session")
def shared():
    """Datasets that are kept beside the checkout, not in it."""
    if not (SHARED / "data").is_dir():
        pytest.skip(f"the datasets are not at {SHARED}; set PYMLXC_SHARED")
    return SHARED


@pytest.fixture(scope="session")
def golden():
    """The model, adapters and numbers that go-mlx produced."""
    return TESTS / "go_mlx" / "golden"


def pytest_runtest_setup(item):
    if item.get_closest_marker("cpu_only") or item.get_closest_marker("bundled_only"):
        from pymlxc import core

        info = core.provider_info()
        if item.get_closest_marker("cpu_only") and info["device"] != "cpu":
            pytest.skip("holds on a CPU only")
        if item.get_closest_marker("bundled_only") and info["provider"] != "bundled":
            pytest.skip("needs the bundled provider")
