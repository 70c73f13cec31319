"""Everything that a run writes: the log, checkpoints, the curve, and what its trackers get."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pymlxc.common.atomic import atomic_file, atomic_folder
from pymlxc.common.records import StrPath
from pymlxc.core import Array
from pymlxc.train.loop import folder as run_folder
from pymlxc.train.loop.curve import draw_curves
from pymlxc.train.loop.journal import BASELINE, Journal, open_journal, with_baseline_apart
from pymlxc.train.loop.memory import memory_figures
from pymlxc.train.loop.process import CheckpointHook
from pymlxc.train.loop.report import RunReport, StepRecord, Validation
from pymlxc.train.loop.reporting import Reporting
from pymlxc.train.loop.resume import STATE_KIND
from pymlxc.train.loop.statefile import SavedState, write_state
from pymlxc.tuning.trainable import Trainable


class RunOutputs:
    """The outputs of one rank. With an empty `folder` nothing is written."""

    def __init__(
        self,
        folder: StrPath,
        curves: Sequence[str],
        hook: CheckpointHook | None,
        reporting: Reporting,
    ) -> None:
        self.folder = Path(folder) if folder else None
        self._curves, self._hook, self._reporting = curves, hook, reporting
        self._before_steps: list[dict[str, Any]] = []  # the baseline, until a line holds it
        self._journal: Journal | None = None
        self._known = self._checkpoints()
        self._failed: set[str] = set()

    @contextmanager
    def opened(self, step: int) -> Iterator[None]:
        """Lock the folder and hold the log open, for a run that goes on after `step`."""
        if self.folder is None:
            with self._reporting.opened(step, [] if step else self._before_steps):
                yield
            return
        with open_journal(self.folder) as self._journal:
            # The folder was checked without the lock, and a stopped run does not hold it.
            if self._checkpoints() - self._known:
                raise FileExistsError(f"another run has written to {self.folder} meanwhile")
            try:
                self._journal.rewind(step)
                run_folder.remove_leftovers(self.folder)
                log = with_baseline_apart(self._journal.entries) if step else self._before_steps
                with self._reporting.opened(step, log):
                    yield
            finally:
                self._known = self._checkpoints()

    def log_step(self, record: StepRecord, report: RunReport) -> None:
        """Log one step, with the memory in use."""
        memory = memory_figures()
        report.peak_memory = memory["peak_memory"]
        values: dict[str, Any] = {**vars(record), **record.metrics, **memory}
        del values["metrics"]
        self._reporting.log("train", values)
        if record.step == 1 and report.baseline is not None:
            values |= {BASELINE + name: mean for name, mean in report.baseline.metrics.items()}
        self._log("train", values)

    def log_validation(self, validation: Validation) -> None:
        """Log one validation."""
        values = {"step": validation.step, "epoch": validation.epoch, **validation.metrics}
        self._reporting.log("validation", values)
        if validation.step:
            self._log("validation", values)
        else:
            self._before_steps = [{"kind": "validation", **values}]

    def write_checkpoint(
        self, step: int, trainable: Trainable, state: SavedState, keep: int
    ) -> Path:
        """Publish a whole checkpoint, and only then delete those beyond the last `keep`."""
        assert self.folder is not None
        path = run_folder.checkpoint_path(self.folder, step)
        with atomic_folder(path) as staging:
            trainable.save(staging)
            write_state(staging / run_folder.STATE_FILE, STATE_KIND, state)
            if self._hook is not None:
                self._hook(staging, path)
        run_folder.prune_checkpoints(self.folder, keep, path)
        return path

    def write_results(self, trainable: Trainable, params: list[Array]) -> None:
        """Put the result with `params`, and the curves so far, at the top of the folder."""
        assert self.folder is not None and self._journal is not None
        with trainable.using(params):
            trainable.save(self.folder)
        curve = self.folder / run_folder.CURVE_FILE
        with self._dispensable(curve.name), atomic_file(curve) as stream:
            entries = with_baseline_apart(self._journal.entries)
            stream.write(draw_curves(entries, self._curves).encode())

    def _log(self, kind: str, values: dict[str, Any]) -> None:
        if self._journal is not None:
            with self._dispensable(run_folder.METRICS_FILE):
                self._journal.write(kind, values)

    @contextmanager
    def _dispensable(self, name: str) -> Iterator[None]:
        """A record of the run is not worth the run, so a failure to write it is one warning."""
        try:
            yield
        except OSError as error:
            if name not in self._failed:
                self._failed.add(name)
                notice = f"cannot write {name} ({error.strerror or error}); training goes on"
                warnings.warn(notice, RuntimeWarning, stacklevel=2)

    def _checkpoints(self) -> set[tuple[Path, int]]:
        """Each checkpoint's state file, with the time that tells it from a replacement."""
        paths = run_folder.list_checkpoints(self.folder) if self.folder else []
        files = (path / run_folder.STATE_FILE for path in paths)
        return {(file, file.stat().st_mtime_ns) for file in files if file.exists()}
