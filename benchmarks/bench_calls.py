"""The cost of single calls, against mlx.core and against our Go twin (twin/)."""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest
from contest import Contest, python

import pymlxc as mlx
from pymlxc.core.loader import find_blas

ROOT = Path(__file__).resolve().parents[1]
SIZES = {"width": 576, "rank": 8, "params": 120, "tokens": 128, "lr": 1e-3}
WORKS = {
    "op": ("One op built and freed", 200_000),
    "gradient": ("One gradient call, evaluated", 2_000),
    "adamw": ("One AdamW step, 120 arrays", 40),
    "lora_step": ("One LoRALinear training step", 200),
}
ENTRIES = [
    (task, contender)
    for task in WORKS
    for contender in ("pymlxc", "our Go twin", "mlx.core")
    if contender != "mlx.core" or task in ("op", "gradient")
]


@functools.cache
def go_twin(folder: Path) -> Path:
    """Build the twin against the very library that pymlxc has loaded."""
    if not shutil.which("go"):
        pytest.skip("Go is not installed, so the twin's rows are left out")
    if sys.platform != "linux" or mlx.provider_info()["provider"] != "bundled":
        pytest.skip("the twin links the bundled provider, on Linux")
    sys.path.insert(0, str(ROOT / "buildlib"))
    import emit_provider
    import interface
    import target

    declared = interface.read_interface(*sorted(ROOT.glob("vendor/*/interface.txt")))
    (folder / "mlx/c").mkdir(parents=True)
    (folder / "mlx/c/mlx.h").write_text(emit_provider.header(declared))
    libraries = [Path(mlx.core.__file__).parent, target.mlx_folder() / "lib"]
    search = " ".join(f"-L{path} -Wl,-rpath,{path}" for path in libraries)
    settings = {
        "CC": "cc",
        "CGO_ENABLED": "1",
        "CGO_CFLAGS": f"-O2 -I{folder} -I{ROOT / 'vendor'}",
        "CGO_LDFLAGS": f"{search} -Wl,--no-as-needed -lmlxc -lmlx",
    }
    command = ["go", "build", "-buildvcs=false", "-o", str(folder / "twin")]
    subprocess.run(command, cwd=ROOT / "benchmarks/twin", env=os.environ | settings, check=True)
    return folder / "twin"


@pytest.mark.parametrize(("task", "contender"), ENTRIES)
def bench_call(benchmark: Any, contest: Contest, task: str, contender: str) -> None:
    if mlx.gpu_available():
        pytest.skip("call overhead is measured with the CPU build")
    workers = {"pymlxc": "with_pymlxc", "mlx.core": "with_mlx"}
    command = python(workers[contender]) if contender in workers else [str(go_twin(contest.folder))]
    name, calls = WORKS[task]
    work = {"name": name, "task": task, "calls": calls, "blas": str(find_blas()), **SIZES}
    contest.enter(benchmark, contender, command, work, 1e-3, rounds=25)
