"""Everything that a run writes: the log, checkpoints and the curve."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from pymlxc.common.atomic import atomic_file, atomic_folder
from pymlxc.common.records import StrPath
from pymlxc.core import Array
from pymlxc.train.loop import folder as run_folder
from pymlxc.train.loop.curve import draw_curves
from pymlxc.train.loop.journal import Journal, open_journal
from pymlxc.train.loop.memory import memory_figures
from pymlxc.train.loop.process import CheckpointHook
from pymlxc.train.loop.report import RunReport, StepRecord, Validation
from pymlxc.train.loop.resume import STATE_KIND
from pymlxc.train.loop.statefile import SavedState, write_state
from pymlxc.tuning.trainable import Trainable


class RunOutputs:
    """The outputs of one rank. With an empty `folder` nothing is written."""

    def __init__(self, folder: StrPath, curves: Sequence[str], hook: CheckpointHook | None) -> None:
        self.folder = Path(folder) if folder else None
        self._curves, self._hook = curves, hook
        self._journal: Journal | None = None

    @contextmanager
    def opened(self, step: int) -> Iterator[None]:
        """Hold the log open for a run that goes on after `step`."""
        with ExitStack() as stack:
            if self.folder is not None:
                self._journal = stack.enter_context(open_journal(self.folder, step))
                run_folder.remove_leftovers(self.folder)
            yield

    def log_step(self, record: StepRecord, report: RunReport) -> None:
        """Log one step, with the memory in use."""
        memory = memory_figures()
        report.peak_memory = memory["peak_memory"]
        values: dict[str, Any] = {**vars(record), **record.metrics, **memory}
        del values["metrics"]
        if self._journal is not None:
            self._journal.write("train", values)

    def log_validation(self, validation: Validation) -> None:
        """Log one validation."""
        if self._journal is not None:
            place = {"step": validation.step, "epoch": validation.epoch}
            self._journal.write("validation", place | validation.metrics)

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
        with atomic_file(self.folder / run_folder.CURVE_FILE) as stream:
            stream.write(draw_curves(self._journal.entries(), self._curves).encode())
