"""`metrics.jsonl`: one line for each step and validation. It is also the lock on a run's folder."""

import fcntl
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from pymlxc.common.records import plain
from pymlxc.train.loop.folder import METRICS_FILE

# The baseline is keys of the first step's line, so that the log has the lines that it always had.
BASELINE = "baseline_"


class Journal:
    """The open log of a run."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._unwritten = bytearray()
        self.entries: list[dict[str, Any]] = []

    def write(self, kind: str, values: Mapping[str, Any]) -> None:
        """Append one line. If that fails, as on a full disk, the next call writes it too."""
        self.entries.append({"kind": kind, **plain(values)})
        self._unwritten += json.dumps(self.entries[-1]).encode() + b"\n"
        while self._unwritten:
            del self._unwritten[: self._stream.write(bytes(self._unwritten))]

    def rewind(self, step: int) -> None:
        """Drop the lines after `step`, which are trained again, and any that a kill cut short."""
        self._stream.seek(0)
        end = 0
        for line in self._stream.read().splitlines(keepends=True):
            entry = _parsed(line)
            if not isinstance(entry.get("step"), int) or entry["step"] > step:
                break
            self.entries.append(entry)
            end += len(line)
        self._stream.truncate(end)


def with_baseline_apart(entries: Iterable[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
    """The lines of a log, with the baseline as a validation of step 0."""
    for entry in entries:
        keys = [key for key in entry if key.startswith(BASELINE)]
        if keys:
            baseline = {key.removeprefix(BASELINE): entry[key] for key in keys}
            yield {"kind": "validation", "step": 0, "epoch": 0, **baseline}
        yield {key: value for key, value in entry.items() if key not in keys}


def _parsed(line: bytes) -> dict[str, Any]:
    with suppress(ValueError):
        if line.endswith(b"\n") and isinstance(entry := json.loads(line), dict):
            return entry
    return {}


@contextmanager
def open_journal(folder: Path) -> Iterator[Journal]:
    """Open the log of a run, unless another process has it open."""
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / METRICS_FILE, "a+b", buffering=0) as stream:
        if not _try_lock(stream):
            raise FileExistsError(f"another run is writing to {folder}")
        yield Journal(stream)


def _try_lock(stream: BinaryIO) -> bool:
    # Some network file systems have no locks, which is no reason not to train.
    with suppress(OSError):
        try:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True
