"""Installed size and import time of pymlxc beside NumPy and mlx-lm, each in a new environment."""

import statistics
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MLX_LM = ["mlx-lm==0.32.2", "mlx[cpu]==0.32.5"]
# What is shown, what pip is given, and the statements that are timed.
CONTENDERS = [
    ("numpy", ["numpy"], ["import numpy"]),
    ("pymlxc", [str(ROOT)], ["import pymlxc"]),
    (
        "pymlxc[llm]",
        [f"{ROOT}[llm]"],
        ["from pymlxc import load_model, train_sft; import tokenizers"],
    ),
    ("mlx-lm", MLX_LM, ["import mlx.core", "import mlx_lm"]),
]
TIMER = "import time; start = time.perf_counter(); {}; print(time.perf_counter() - start)"
ROUNDS = 15


def size_of(folder: Path) -> int:
    files = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    return sum(path.stat().st_size for path in files)


def seconds_to_run(statement: str, environment: Path) -> float:
    """The median over new processes, which start outside the checkout."""
    command = [str(environment / "bin/python"), "-I", "-c", TIMER.format(statement)]
    runs = (subprocess.check_output(command, stderr=subprocess.DEVNULL) for _ in range(ROUNDS))
    return statistics.median(map(float, runs))


def measure(name: str, requirements: list[str], statements: list[str], environment: Path) -> None:
    venv.create(environment, symlinks=True, with_pip=True)
    empty, before = size_of(environment), len(list(environment.rglob("*.dist-info")))
    install = [str(environment / "bin/pip"), "install", "--quiet", *requirements]
    subprocess.run(install, check=True, stdout=sys.stderr)
    megabytes = (size_of(environment) - empty) / 1e6
    packages = len(list(environment.rglob("*.dist-info"))) - before
    for statement in statements:
        milliseconds = 1e3 * seconds_to_run(statement, environment)
        cells = [f"`{name}`", str(packages), f"{megabytes:.0f} MB", f"`{statement}`"]
        print(f"| {' | '.join(cells)} | {milliseconds:.0f} ms |")


def main() -> None:
    print("| Installed | Packages | Size | Statement | Time |\n|---|---|---|---|---|")
    for contender in CONTENDERS:
        with tempfile.TemporaryDirectory() as folder:
            measure(*contender, Path(folder))


if __name__ == "__main__":
    main()
