"""Several pymlxc contenders at once, which show what the CPUs can do if they share no work."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from subprocess import PIPE
from typing import Any

import protocol


def reply_of(copy: "subprocess.Popen[str]") -> dict[str, Any]:
    return dict(json.loads(next(line for line in copy.stdout or () if line.startswith("{"))))


def one_round(copy: "subprocess.Popen[str]") -> tuple[float, int]:
    """Its speed and its peak memory."""
    began = time.perf_counter()
    print(file=copy.stdin, flush=True)
    done = reply_of(copy)
    return done["units"] / (time.perf_counter() - began), done["memory"]


def main() -> None:
    count = protocol.read_work()["copies"]
    command = [sys.executable, str(Path(__file__).with_name("with_pymlxc.py")), sys.argv[1]]
    with ExitStack() as stack, ThreadPoolExecutor(count) as threads:
        copies = [
            stack.enter_context(subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True))
            for _ in range(count)
        ]
        checks = [reply_of(copy)["check"] for copy in copies]
        protocol.announce(checks[0])
        while True:
            protocol.await_round()
            began = time.perf_counter()
            speeds, peaks = zip(*threads.map(one_round, copies), strict=True)
            # Their own speeds are summed, as if none had to wait for the slowest.
            protocol.report_round(round(sum(speeds) * (time.perf_counter() - began)), sum(peaks))


if __name__ == "__main__":
    main()
