"""Runs each contender in a process of its own, so that none gets another's BLAS or threads."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE
from typing import Any

import pytest

WORKERS = Path(__file__).with_name("workers")


@dataclasses.dataclass(frozen=True)
class Result:
    work: str
    contender: str
    unit: str  # "tokens" or "calls"
    per_second: float
    memory: int


def python(worker: str) -> list[str]:
    return [sys.executable, str(WORKERS / f"{worker}.py")]


@dataclasses.dataclass
class Contest:
    """The results of one run, and the values that the contenders in each work agreed on."""

    folder: Path
    results: list[Result] = dataclasses.field(default_factory=list)
    checks: dict[str, list[float]] = dataclasses.field(default_factory=dict)

    def enter(
        self,
        benchmark: Any,
        contender: str,
        command: list[str],
        work: dict[str, Any],
        tolerance: float | None,
        rounds: int = 3,
    ) -> None:
        """Time a contender, once its check value is within `tolerance` of the first one's.

        A single round is not warmed up.
        """
        described = self.folder / "work.json"
        described.write_text(json.dumps(work))
        # Naming the environment leaves out the MLX defaults that importing pymlxc has set.
        worker = subprocess.Popen(
            [*command, described], stdin=PIPE, stdout=PIPE, text=True, env=os.environ
        )
        with worker:
            check = _reply(worker)["check"]
            if tolerance is not None:
                assert check == pytest.approx(
                    self.checks.setdefault(work["name"], check), tolerance
                )
            benchmark.group = work["name"]
            warm_up = int(rounds > 1)
            last = benchmark.pedantic(_round, (worker,), rounds=rounds, warmup_rounds=warm_up)
        unit = "calls" if "calls" in work else "tokens"
        speed = last["units"] / benchmark.stats.stats.median
        self.results.append(Result(work["name"], contender, unit, speed, last["memory"]))
        benchmark.extra_info.update(dataclasses.asdict(self.results[-1]), check=check[:4])


def _round(worker: "subprocess.Popen[str]") -> dict[str, Any]:
    print(file=worker.stdin, flush=True)
    return _reply(worker)


def _reply(worker: "subprocess.Popen[str]") -> dict[str, Any]:
    for line in worker.stdout or ():
        if line.startswith("{"):  # Libraries print other things.
            return dict(json.loads(line))
    raise RuntimeError(f"{worker.args!r} ended with status {worker.wait()}")
