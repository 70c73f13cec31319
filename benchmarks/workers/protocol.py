"""How a contender talks to the benchmark, a JSON object a line.

It first reports a value that all contenders must agree on, then does one round for each line that
it reads. Its argument is a JSON file that describes the work.
"""

import json
import resource
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

Work = dict[str, Any]
Row = dict[str, list[int]]  # input_ids, and a loss_mask that marks the targets


def read_work() -> Work:
    return dict(json.loads(Path(sys.argv[1]).read_bytes()))


def announce(check: list[float], **notes: int) -> None:
    print(json.dumps({"check": check, **notes}), flush=True)


def await_round() -> None:
    if not sys.stdin.readline():
        sys.exit()


def report_round(units: int, device_peak: int = 0) -> None:
    """The round did `units` tokens or calls. Memory is the GPU's peak, or else the peak RSS."""
    print(json.dumps({"units": units, "memory": device_peak or peak_rss()}), flush=True)


def peak_rss(process: int | str = "self") -> int:
    status = Path(f"/proc/{process}/status")
    if not status.exists():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, ru_maxrss starts from the size of the parent process.
    return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024


def serve(run: Callable[[], int], device_peak: Callable[[], int] = int) -> None:
    while True:
        await_round()
        report_round(run(), device_peak())


def repeat(call: Callable[[], object], times: int) -> None:
    """Serve rounds of `times` calls."""

    def run() -> int:
        for _ in range(times):
            call()
        return times

    serve(run)


def real_tokens(rows: list[Row]) -> int:
    """The tokens that a model reads: not padding, and not each row's last."""
    return sum(len(row["input_ids"]) - 1 for row in rows)


def batches(work: Work) -> list[list[Row]]:
    rows, size = work["rows"], work["batch_size"]
    if work.get("sort"):
        rows = sorted(rows, key=lambda row: len(row["input_ids"]))
    return [rows[start : start + size] for start in range(0, len(rows), size)]
