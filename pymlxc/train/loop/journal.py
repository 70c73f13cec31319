"""`metrics.jsonl`: one line for each step and validation. It is also the lock on a run's folder."""

import fcntl
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from pymlxc.common.records import plain
from pymlxc.train.loop.folder import METRICS_FILE


class Journal:
    """The open log of a run."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream

    def write(self, kind: str, values: Mapping[str, Any]) -> None:
        """Append one line, and flush it for whoever is watching."""
        self._stream.write(json.dumps({"kind": kind, **plain(values)}).encode() + b"\n")
        self._stream.flush()

    def entries(self) -> Iterator[dict[str, Any]]:
        """The lines so far, up to one that a kill cut short."""
        self._stream.seek(0)
        for line in self._stream:
            try:
                entry = json.loads(line)
            except ValueError:
                return
            whole = line.endswith(b"\n") and isinstance(entry, dict)
            if not whole or not isinstance(entry.get("step"), int):
                return
            yield entry

    def rewind(self, step: int) -> None:
        """Drop the lines after `step`, since those steps are about to be trained again."""
        end = 0
        for entry in self.entries():
            if entry["step"] > step:
                break
            end = self._stream.tell()
        self._stream.truncate(end)


@contextmanager
def open_journal(folder: Path, step: int) -> Iterator[Journal]:
    """Open the log of a run that goes on after `step`, unless another process has it open."""
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / METRICS_FILE, "a+b") as stream:
        if not _try_lock(stream):
            raise FileExistsError(f"another run is writing to {folder}")
        journal = Journal(stream)
        journal.rewind(step)
        yield journal


def _try_lock(stream: BinaryIO) -> bool:
    # Some network file systems have no locks, which is no reason not to train.
    with suppress(OSError):
        try:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True
