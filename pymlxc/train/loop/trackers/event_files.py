"""TensorBoard's event files."""

import importlib
import time
from collections.abc import Sequence
from typing import Any

from pymlxc.train.loop.trackers.tracker import Point, TrackedRun, Tracker

FOLDER = "tensorboard"


class EventFiles(Tracker):
    """One more file in the run's folder for each start.

    It writes records itself, as `SummaryWriter` has a thread whose failure blocks its caller.
    """

    def start(self, run: TrackedRun) -> bool:
        assert run.folder is not None
        self._events, self._summaries, records = (
            importlib.import_module(f"tensorboardX.{name}")
            for name in ("proto.event_pb2", "summary", "record_writer")
        )
        folder = run.folder.absolute() / FOLDER
        folder.mkdir(parents=True, exist_ok=True)
        goes_on = run.step > 0 and any(folder.glob("events.out.tfevents.*"))
        # TensorBoard reads the files in the order of their names.
        seconds, rest = divmod(time.time_ns(), 10**9)
        self._file = records.RecordWriter(str(folder / f"events.out.tfevents.{seconds}.{rest:09}"))
        self._add(0, file_version="brain.Event:2")
        # A start hides what earlier files have from its step on, which is trained again. The
        # reader takes the first start that it meets for the run's own, so every file has one.
        log = self._events.SessionLog
        self._add(run.step + 1 if goes_on else 0, session_log=log(status=log.START))
        _, settings, _ = self._summaries.hparams(run.settings, {})
        self._add(run.step + 1 if goes_on else 0, summary=settings)
        self._file.flush()
        run.say(f"tensorboard: writing to {run.folder / FOLDER}")
        return goes_on

    def write(self, points: Sequence[Point]) -> None:
        summary = self._summaries.Summary
        for step, figures in points:
            values = [summary.Value(tag=tag, simple_value=value) for tag, value in figures.items()]
            self._add(step, summary=summary(value=values))
        self._file.flush()

    def finish(self, failed: bool) -> None:
        self._file.close()

    def _add(self, step: int, **content: Any) -> None:
        event = self._events.Event(wall_time=time.time(), step=step, **content)
        self._file.write(event.SerializeToString())
