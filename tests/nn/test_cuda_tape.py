"""The order, memory and edges of a recorded step, against brute force (support/tapes.cpp)."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.bundled_only
@pytest.mark.skipif(sys.platform != "linux", reason="vendor/cuda/ is built on Linux alone")
def test_tapes_places_and_precedences(tmp_path):
    (mlx, *_) = (Path(each, "mlx") for each in sys.path if Path(each, "mlx/lib").is_dir())
    includes = [f"-I{ROOT}/vendor", "-isystem", mlx / "include"]
    library = [f"-L{mlx}/lib", "-lmlx", f"-Wl,-rpath,{mlx}/lib", "-Wl,--allow-shlib-undefined"]
    source, program = ROOT / "tests/support/tapes.cpp", tmp_path / "tapes"
    subprocess.run(
        ["g++", "-std=c++20", "-DNDEBUG", *includes, source, *library, "-o", program], check=True
    )
    assert set(subprocess.check_output([program], text=True).splitlines()) == {"done"}
