import os
from pathlib import Path

import pytest

# CUDA rounds float32 products to TF32 unless told not to, which no parity test would survive.
os.environ.setdefault("MLX_ENABLE_TF32", "0")

SHARED = Path(os.environ.get("PYMLXC_SHARED", Path(__file__).resolve().parents[2] / "shared"))


@pytest.fixture(scope="session")
def shared():
    """Reference data that is kept beside the checkout, not in it."""
    if not (SHARED / "go-mlx").is_dir():
        pytest.skip(f"the reference data is not at {SHARED}; set PYMLXC_SHARED")
    return SHARED


@pytest.fixture(scope="session")
def golden(shared):
    return shared / "go-mlx" / "golden"


def pytest_runtest_setup(item):
    if item.get_closest_marker("cpu_only") or item.get_closest_marker("bundled_only"):
        from pymlxc import core

        info = core.provider_info()
        if item.get_closest_marker("cpu_only") and info["device"] != "cpu":
            pytest.skip("holds on a CPU only")
        if item.get_closest_marker("bundled_only") and info["provider"] != "bundled":
            pytest.skip("needs the bundled provider")
