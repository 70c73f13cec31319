"""Dry runs' estimates beside the peaks and times of the real runs, on the default device.

    python benchmarks/estimates.py            three models, as a Markdown table
    python benchmarks/estimates.py --costs    what each setting costs in memory and time
    python benchmarks/estimates.py --limits   how near a run comes to its --memory-limit

Every command runs in a fresh process. Rows are generated token ids, and models are random ones of
real shapes. With `--real`, the first is SmolLM2-135M itself, which has to be downloaded.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import workloads

import pymlxc as mlx

ON_GPU = mlx.default_device() == mlx.DEVICE_GPU
# A GPU takes longer rows and more steps, or the time would be that of compiling alone.
LENGTH, STEPS = (1024, 60) if ON_GPU else (128, 3)
VOCABULARY = 49152
SMOL, GEMMA = "SmolLM2-135M", "Gemma 3 270M"
QUANTISED = "Llama 3.2 1B, 4-bit" if ON_GPU else "SmolLM2-360M, 4-bit"


class Table(NamedTuple):
    """Each case is a model's name and flags, of which `measure` makes a row."""

    heads: list[str]
    cases: list[tuple[str, str]]
    measure: Callable[[Path, str, str], list[str]]


def make_files(folder: Path, real: bool) -> None:
    smol = workloads.smol() if real else workloads.smol_shape(folder)
    larger = workloads.llama_1b_shape if ON_GPU else workloads.smol_360m_shape
    (folder / SMOL).symlink_to(smol)
    (folder / GEMMA).symlink_to(workloads.gemma_270m_shape(folder))
    for name, dense in ((QUANTISED, larger(folder)), (f"{SMOL}, 4-bit", smol)):
        mlx.quantize_model_pack(model_path=dense, output_path=folder / name, bits=4)
    rng = np.random.default_rng(0)
    files = {
        "train": rng.integers(LENGTH // 4, LENGTH + 1, 4 * STEPS).tolist(),
        "valid": rng.integers(LENGTH // 4, LENGTH + 1, 16 if ON_GPU else 2).tolist(),
        "long": [2 * LENGTH] * 8,
    }
    for name, lengths in files.items():
        prompts = [0 if name == "long" else length // 2 for length in lengths]
        rows = workloads.random_rows(lengths, [max(n, 1) for n in prompts], VOCABULARY)
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def train(folder: Path, model: str, flags: str) -> dict[str, Any]:
    """The command's report, with its time and the most that its process held."""
    shutil.rmtree(folder / "out", ignore_errors=True)
    command = [sys.executable, __file__, "--run", "train", "--model", str(folder / model)]
    command += ["--out", "out", "--json", "--quiet", *flags.split()]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"pymlxc train {flags} failed on {model}")
    report, seconds = map(json.loads, printed.splitlines())
    resident = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {**report, "run_seconds": seconds, "resident": resident}


def run_timed(arguments: list[str]) -> int:
    """Run a command, and print the seconds of its steps and validations."""
    from pymlxc.cli.main import main
    from pymlxc.train.loop.trainer import Trainer

    spent, run_epochs = [], Trainer._run_epochs

    def timed(trainer: Trainer[Any]) -> bool:
        began = time.perf_counter()
        finished = run_epochs(trainer)
        spent.append(time.perf_counter() - began)
        return finished

    Trainer._run_epochs = timed  # type: ignore[method-assign, assignment]
    status = main(arguments)
    print(sum(spent))
    return status


def estimate_row(folder: Path, model: str, flags: str) -> list[str]:
    given = f"--data train.jsonl --valid valid.jsonl --steps {STEPS} {flags}"
    dry, real = (train(folder, model, given + more) for more in (" --dry-run", ""))
    peaks = dry["peak_memory"], real["peak_memory"]
    times = dry["expected_seconds"], real["run_seconds"]
    seconds = [f"{each:.1f} s" for each in times]
    return [model, f"`{flags}`", *map(size, peaks), error(*peaks), *seconds, error(*times)]


def cost_row(folder: Path, model: str, flags: str) -> list[str]:
    steps = 20 if ON_GPU else 10  # A first step alone would mostly time fresh memory.
    usual = f"--data long.jsonl --steps {steps} --batch-size 4 --max-seq-len {LENGTH}"
    report = train(folder, model, f"{usual} {flags}")
    change = f"`{flags}`" if flags else "None" if model == SMOL else "A 4-bit base"
    return [change, size(report["peak_memory"]), f"{report['tokens_per_second']:,.0f}"]


def limit_row(folder: Path, model: str, limit: str) -> list[str]:
    flags = f"--data long.jsonl --steps {2 * STEPS // 3} --batch-size 4 --memory-limit {limit or 0}"
    report = train(folder, model, flags)
    tokens = str(report.get("micro_batch_tokens") or "all")
    checkpoints = "yes" if report.get("gradient_checkpointing") else "no"
    return [limit or "None", tokens, checkpoints, *map(size, map(report.get, _PEAKS))]


_PEAKS = ("peak_memory", "resident")
_CHANGES = (
    *("", "--batch-size 8", "--batch-size 1 --grad-accum 4", f"--max-seq-len {2 * LENGTH}"),
    *("--grad-checkpoint", "--rank 64", "--targets all-linear", "--targets all-linear --rank 64"),
    *("--method dora", "--method full"),
)
TABLES = {
    "estimates": Table(
        [
            *("Model", "Flags", "Estimated peak", "Measured peak", "Error"),
            *("Estimated time", "Measured time", "Error"),
        ],
        [
            (SMOL, "--batch-size 4"),
            (SMOL, "--batch-size 4 --grad-checkpoint"),
            (SMOL, "--batch-size 2 --method full"),
            (GEMMA, "--batch-size 2 --grad-accum 2"),
            (QUANTISED, "--batch-size 2"),
        ],
        estimate_row,
    ),
    "costs": Table(
        [f"Change from 4 rows of {LENGTH} tokens", "Peak memory", "Tokens a second"],
        [*((SMOL, flags) for flags in _CHANGES), (f"{SMOL}, 4-bit", "")],
        cost_row,
    ),
    "limits": Table(
        ["Limit", "Micro-batch tokens", "Checkpointing", "Peak memory", "The process's peak"],
        [(SMOL, limit) for limit in (("", "2GB", "1GB") if ON_GPU else ("", "1.2GB", "800MB"))],
        limit_row,
    ),
}


def size(count: Any) -> str:
    return f"{count / 1e9:.2f} GB"


def error(estimated: float, measured: float) -> str:
    return f"{estimated / measured - 1:+.0%}"


def print_table(table: Table, folder: Path, rows: list[int] | None) -> None:
    print(f"On {mlx.get_device_info().name or mlx.default_device()}:\n")
    print(f"| {' | '.join(table.heads)} |\n{'|---' * len(table.heads)}|")
    for case in [table.cases[row - 1] for row in rows] if rows else table.cases:
        print(f"| {' | '.join(table.measure(folder, *case))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in ("costs", "limits"):
        parser.add_argument(f"--{name}", dest="table", action="store_const", const=name)
    parser.add_argument("--real", action="store_true", help="use SmolLM2-135M's own weights")
    parser.add_argument("--rows", type=int, nargs="+", help="only these rows, counted from 1")
    parser.add_argument("--folder", type=Path, help="keep the models here, for the next time")
    parser.add_argument("--make", action="store_true", help="only make the models in --folder")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = (args.folder or Path(temporary)).absolute()
        folder.mkdir(exist_ok=True)
        if args.make:
            make_files(folder, args.real)
            return
        if not (folder / "long.jsonl").exists():
            # In a process of its own, since a child's peak counts what its parent held.
            making = [sys.executable, __file__, "--make", "--folder", str(folder)]
            subprocess.run(making + ["--real"] * args.real, check=True)
        print_table(TABLES[args.table or "estimates"], folder, args.rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--run"]:
        sys.exit(run_timed(sys.argv[2:]))
    main()
