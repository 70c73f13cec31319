"""Runs each contender in a process of its own, so that none gets another's BLAS or threads."""

import dataclasses
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from subprocess import PIPE
from typing import Any

import pytest

WORKERS = Path(__file__).with_name("workers")
OURS = "pymlxc"
_SETTLING_SECONDS = 0.2


@dataclasses.dataclass(frozen=True)
class Result:
    work: str
    contender: str
    unit: str  # "tokens" or "calls"
    per_second: float
    memory: int
    beside: float | None = None  # pymlxc's speed while this contender's was measured

    @property
    def ratio(self) -> float | None:
        return self.beside / self.per_second if self.beside else None


def python(worker: str) -> list[str]:
    return [sys.executable, str(WORKERS / f"{worker}.py")]


class Worker:
    """A contender's process, which speaks workers/protocol.py."""

    def __init__(
        self, command: list[str], work: Path, settings: dict[str, str] | None = None
    ) -> None:
        # Naming the environment leaves out the MLX defaults that importing pymlxc has set.
        self.process = subprocess.Popen(
            [*command, work], stdin=PIPE, stdout=PIPE, text=True, env=os.environ | (settings or {})
        )
        self.speeds: list[float] = []
        self.memory = 0

    def run_round(self) -> None:
        began = time.perf_counter()
        print(file=self.process.stdin, flush=True)
        done = self.reply()
        self.speeds.append(done["units"] / (time.perf_counter() - began))
        self.memory = done["memory"]

    def reply(self) -> dict[str, Any]:
        for line in self.process.stdout or ():
            if line.startswith("{"):  # Libraries print other things.
                return dict(json.loads(line))
        raise RuntimeError(f"{self.process.args!r} ended with status {self.process.wait()}")

    def close(self) -> None:
        self.process.communicate()


@dataclasses.dataclass
class Contest:
    """The results of one run, and the values that the contenders in each work agreed on."""

    folder: Path
    results: list[Result] = dataclasses.field(default_factory=list)
    checks: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    # A shared CPU's speed drifts, so pymlxc's process stays, and takes turns with each other
    # contender in its work. On a GPU it leaves, to give each all the memory.
    pacers: dict[str, Worker] = dataclasses.field(default_factory=dict)

    def enter(
        self,
        benchmark: Any,
        contender: str,
        command: list[str],
        work: dict[str, Any],
        tolerance: float | None,
        rounds: int = 3,
        settings: dict[str, str] | None = None,
    ) -> None:
        """Time a contender, once its check value is within `tolerance` of the first one's."""
        name, described = work["name"], self.folder / "work.json"
        if contender == OURS:
            self.close()
        described.write_text(json.dumps(work))
        worker, pacer = Worker(command, described, settings), self.pacers.get(name)
        try:
            check = worker.reply()["check"]
            if tolerance is not None:
                assert check == pytest.approx(self.checks.setdefault(name, check), tolerance)
            worker.run_round()  # A warm-up.
            benchmark.group = name
            benchmark.pedantic(worker.run_round, setup=lambda: _take_turn(pacer), rounds=rounds)
        finally:
            if contender == OURS and work.get("device") != "gpu":
                self.pacers[name] = worker
            else:
                worker.close()
        unit, speed = "calls" if "calls" in work else "tokens", median(worker.speeds[-rounds:])
        result = Result(name, contender, unit, speed, worker.memory, self._beside(name, rounds))
        self.results.append(result)
        benchmark.extra_info.update(result=dataclasses.asdict(result), check=check[:4])

    def close(self) -> None:
        while self.pacers:
            self.pacers.popitem()[1].close()

    def _beside(self, work: str, rounds: int) -> float | None:
        ours = next((r for r in self.results if (r.work, r.contender) == (work, OURS)), None)
        if ours is None or work not in self.pacers:
            return ours.per_second if ours else None
        # A single round is a very long one, so it is set against all of pymlxc's timed rounds.
        speeds = self.pacers[work].speeds
        return median(speeds[-rounds:] if rounds > 1 else speeds[1:])


def _take_turn(pacer: Worker | None) -> None:
    """Thread pools spin for a while after their work, so each round waits for the last one's."""
    if pacer is not None:
        time.sleep(_SETTLING_SECONDS)
        pacer.run_round()
        time.sleep(_SETTLING_SECONDS)
