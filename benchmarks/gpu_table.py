"""LoRA on a GPU: pymlxc beside mlx-lm, Unsloth and torch.compile, on the works of gpu_works.py.

The contenders in a group of works warm up side by side, since each compiles for minutes.
Then each is timed while the others wait. A contender that fails is named, and the rest go on.
The card must hold a whole group. If MLX's managed memory overfills it, it can hang.
"""

import argparse
import dataclasses
import json
import math
import os
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import gpu_works
import report
from contest import OURS, Result, Worker, python

import pymlxc as mlx
from pymlxc.core.kernels.table import Choices

_ROUNDS, _LOSS_TOLERANCE = 3, 0.02


class Contender(NamedTuple):
    worker: str
    adapter_format: str = ""  # Without one, it makes its own adapter.
    task: str = "train"
    settings: str = ""  # As `--set` takes them.


CONTENDERS = {
    OURS: Contender("with_pymlxc", "go-mlx"),
    "mlx-lm": Contender("with_mlx", "mlx-lm"),
    "unsloth": Contender("with_fused_torch", task="unsloth"),
    "torch.compile": Contender("with_fused_torch", "peft", "compiled"),
}


@dataclasses.dataclass
class Entry:
    """One contender in one work."""

    work: str
    name: str
    worker: Worker
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)

    def run(self, rounds: int, patience: float) -> None:
        """A failure, or a wait of more than `patience` seconds, ends the entry."""
        if "error" in self.notes:
            return
        timer = threading.Timer(patience, self.worker.process.kill)
        timer.start()
        try:
            self.notes = self.notes or self.worker.reply()
            began = time.perf_counter()
            for _ in range(rounds):
                self.worker.run_round()
            self.notes.setdefault("first_epoch_s", round(time.perf_counter() - began, 1))
        except (RuntimeError, BrokenPipeError) as error:
            self.notes["error"] = str(error) if timer.is_alive() else f"over {patience} s"
        finally:
            timer.cancel()


def parsed(settings: str) -> tuple[dict[str, str], dict[str, int]]:
    """The environment variables and the choices in `NAME=VALUE,name=value`."""
    pairs = dict(pair.split("=", 1) for pair in settings.split(",") if pair)
    choices = {name: int(value) for name, value in pairs.items() if not name.isupper()}
    if unknown := choices.keys() - set(Choices._fields):
        raise SystemExit(f"--set: {', '.join(unknown)} is not one of {', '.join(Choices._fields)}")
    return {name: value for name, value in pairs.items() if name.isupper()}, choices


def start(name: str, entrant: str, contender: Contender, args: Any, scratch: Path) -> Entry:
    work, is_torch = gpu_works.WORKS[name], contender.worker == "with_fused_torch"
    dense, format = work.pack(args.models, args.tiny), contender.adapter_format
    environment, choices = parsed(contender.settings)
    if is_torch and args.peers_path:
        environment["PYTHONPATH"] = args.peers_path
    described = work._asdict() | {
        "task": contender.task,
        "device": "cpu" if args.tiny else "gpu",
        # The PyTorch contenders quantise as they load.
        "model": str(work.pack(args.models, args.tiny, work.four_bit and not is_torch)),
        "adapter": format and str(gpu_works.adapter(dense, format, scratch)),
        "rows": work.rows(args.tiny),
        "sort": True,
        "crowded": True,
        "rank": gpu_works.RANK,
        "lr": 1e-4,
        "precision": "auto",
        "compiled": not args.tiny,
        "choices": choices,
    }
    mlx.clear_cache()
    file = scratch / f"{name}-{len(os.listdir(scratch))}.json"
    file.write_text(json.dumps(described))
    return Entry(name, entrant, Worker(python(contender.worker), file, environment))


def race(entries: list[Entry], patience: float) -> list[Result]:
    """Time the entries, and print a line for each as it ends."""
    with ThreadPoolExecutor(len(entries)) as pool:
        list(pool.map(lambda entry: entry.run(1, patience), entries))
    results, losses = list[Result](), dict[str, float]()
    # mlx-lm is fastest with the whole card for its cache, so it waits until the others have left.
    for entry in sorted(entries, key=lambda entry: entry.name == "mlx-lm"):
        entry.run(_ROUNDS, patience)
        entry.worker.process.kill()
        entry.worker.process.wait()
        if "error" not in entry.notes:
            (loss,), speed = entry.notes["check"], median(entry.worker.speeds[-_ROUNDS:])
            entry.notes |= {"tokens_per_s": round(speed), "memory": entry.worker.memory}
            if math.isclose(loss, losses.setdefault(entry.work, loss), rel_tol=_LOSS_TOLERANCE):
                ours = (
                    r.per_second for r in results if (r.work, r.contender) == (entry.work, OURS)
                )
                figures = speed, entry.worker.memory, next(ours, None)
                results.append(Result(entry.work, entry.name, "tokens", *figures))
            else:
                entry.notes["error"] = f"its first loss is not {losses[entry.work]}"
        print(json.dumps({"work": entry.work, "contender": entry.name, **entry.notes}), flush=True)
    return results


def against_the_best(results: list[Result]) -> str:
    lines = ["| Work | pymlxc | Fastest peer | Speed ratio | Peak | Leanest peer | Memory ratio |"]
    lines.append("|---|--:|---|--:|--:|---|--:|")
    for ours in (result for result in results if result.contender == OURS):
        peers = [r for r in results if r.work == ours.work and not r.contender.startswith(OURS)]
        if peers:
            fast, lean = max(peers, key=lambda r: r.per_second), min(peers, key=lambda r: r.memory)
            lines.append(
                f"| `{ours.work}` | {ours.per_second:,.0f} tokens/s "
                f"| {fast.contender}, {fast.per_second:,.0f} | {fast.ratio:.2f} x "
                f"| {ours.memory / 1e9:.2f} GB | {lean.contender}, {lean.memory / 1e9:.2f} "
                f"| {ours.memory / lean.memory:.2f} x |"
            )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, works = parser.add_argument, list(gpu_works.WORKS)
    add("groups", nargs="*", default=works, help="works; those joined by commas warm up together")
    add("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), help="contenders")
    add("--set", action="append", default=[], help="pymlxc again, with VARIABLE=x,choice=number")
    add("--models", type=Path, help="a folder that keeps the random models (23 GB) for later runs")
    add("--peers-path", help="the PYTHONPATH of the PyTorch contenders, for Unsloth and Liger")
    add("--patience", type=float, default=600, help="seconds that a warm-up or a timing may take")
    add("--tiny", action="store_true", help="rehearse on the CPU, with tiny models")
    args = parser.parse_args()
    if unknown := {name for group in args.groups for name in group.split(",")} - set(works):
        parser.error(f"{', '.join(unknown)} is not one of {', '.join(works)}")
    if not (args.tiny or mlx.gpu_available()):
        parser.error("there is no GPU; --tiny rehearses on the CPU")
    contenders = {name: each for name, each in CONTENDERS.items() if name in args.only}
    for settings in args.set:
        parsed(settings)
        contenders[f"{OURS}, {settings}"] = CONTENDERS[OURS]._replace(settings=settings)
    results = []
    with tempfile.TemporaryDirectory() as folder:
        args.models = args.models or Path(folder)
        for group in args.groups:
            pairs = ((work, *each) for work in group.split(",") for each in contenders.items())
            results += race([start(*pair, args, Path(folder)) for pair in pairs], args.patience)
    print(report.table(results), against_the_best(results), sep="\n\n")


if __name__ == "__main__":
    main()
