"""What `Job.train` runs and returns."""

import itertools
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pymlxc import core as mx
from pymlxc.common.changes import check_same_run
from pymlxc.common.checks import POSITIVE_COUNT
from pymlxc.common.records import StrPath, from_json
from pymlxc.common.settings import Setting
from pymlxc.core import Array
from pymlxc.nn.optim import USE_PURE_ADAMW, watching_optimisers
from pymlxc.train.job.calling import PlanCall, read_outputs
from pymlxc.train.job.data import ArrayData, BatchData, JobBatch
from pymlxc.train.job.exported import ExportedPlan
from pymlxc.train.job.specs import PlanInputSpec, PlanOutputSpec
from pymlxc.train.loop.events import Handlers
from pymlxc.train.loop.process import Hooks, Position, Process, StepResult
from pymlxc.train.loop.randomness import derive_key
from pymlxc.train.loop.statefile import SavedState, write_state

CHECKPOINT_KIND = "pymlxc job"


@dataclass
class BoundPlan:
    """A plan with its name and checked specs."""

    name: str
    function: Callable[..., Any]
    inputs: list[PlanInputSpec]
    outputs: list[PlanOutputSpec]
    client_config: Mapping[str, Any]


@dataclass
class DataOrder:
    """What decides which rows each step gets. A checkpoint keeps it."""

    batch_size: int | None = Setting(None, POSITIVE_COUNT).means("rows in a step; with none, all")
    steps_per_epoch: int | None = Setting(None, POSITIVE_COUNT).means("the most steps in an epoch")
    shuffle: bool = Setting(False).means("shuffle the rows for each epoch")
    seed: int = Setting(0).means("decides that order, and the plan's random draws")


class TrainingProcess(Process[JobBatch]):
    """A job in training: where it is, its parameters, and `stop()` and `resume()`."""

    def __init__(
        self,
        plan: BoundPlan,
        parameters: list[Array],
        data: ArrayData | BatchData,
        order: DataOrder,
        *,
        epochs: int,
        events: Handlers | None,
        cancel: threading.Event | None,
        progress: bool,
    ) -> None:
        super().__init__(epochs, 0, Hooks([events], cancel, progress))
        self._plan = plan
        self._data = data
        self._order = order
        self._original = list(parameters)
        self._restored_step = 0
        self._keeps_optimiser = False
        # One value, so that another thread never sees one step's parameters at another's place.
        self._latest = (self.position, [array.clone() for array in parameters])
        if isinstance(data, ArrayData):
            self._arguments(self._call(next(data.batches(0, 0))))
            self.total_steps = epochs * min(len(data), order.steps_per_epoch or len(data))

    @property
    def model_parameters(self) -> list[Array]:
        """The parameters after the last batch that was trained."""
        return list(self._latest[1])

    def diff(self) -> list[Array]:
        """Original minus trained, for each parameter."""
        return [old - new for old, new in zip(self._original, self.model_parameters, strict=True)]

    def save_checkpoint(self, path: StrPath) -> None:
        """Write one file, atomically, from which `train(..., checkpoint=path)` goes on."""
        after_step, parameters = self._latest
        position = self.position
        values = {
            "position": position if position.step == after_step.step else after_step,
            "epochs": self.epochs,
            "order": self._order,
            "identity": self._identity(),
        }
        arrays = {"parameters": parameters, "original": self._original}
        write_state(Path(path).expanduser(), CHECKPOINT_KIND, SavedState(values, arrays))
        if self._keeps_optimiser:
            _warn_of_optimiser(f"{path} does not hold its state")

    def _restore(self, state: SavedState, path: StrPath) -> None:
        saved = state.values
        check_same_run(
            saved["identity"] | saved["order"], self._identity() | vars(self._order), path
        )
        self._seek(from_json(Position, saved["position"]))
        self._latest = (self.position, state.arrays["parameters"])
        self._original, self._restored_step = state.arrays["original"], self.step

    def _identity(self) -> dict[str, Any]:
        return {
            "plan": self._plan.name,
            "data": self._data.fingerprint,
            "parameter shapes": [array.shape for array in self._original],
        }

    def _call(self, batch: JobBatch) -> PlanCall:
        key = derive_key(self._order.seed, self.step)
        return PlanCall.of(batch, self._latest[1], self.position, key, self._plan.client_config)

    def _arguments(self, call: PlanCall) -> list[Any]:
        arguments = call.arguments(self._plan.inputs)
        if isinstance(self._plan.function, ExportedPlan):
            self._plan.function.check_specs(self._plan.inputs, arguments)
        return arguments

    def _note_optimiser(self, steps: int) -> None:
        self._keeps_optimiser = True
        if steps == 0 < self._restored_step == self.step:
            _warn_of_optimiser("it starts afresh, as the checkpoint does not hold its state")

    def _batches(self, epoch: int, start: int) -> Iterable[JobBatch]:
        limit = self._order.steps_per_epoch
        return itertools.islice(self._data.batches(epoch, start), limit and limit - start)

    def _train(self, batch: JobBatch) -> StepResult:
        call = self._call(batch)
        arguments = self._arguments(call)
        with mx.random_stream(call.key), watching_optimisers(self._note_optimiser):
            returned = self._plan.function(*arguments)
        parameters, result = read_outputs(self._plan.outputs, returned, call.parameters)
        self._latest = (self.position.advanced(), parameters)
        return result


def _warn_of_optimiser(loss: str) -> None:
    message = f"the plan keeps an AdamW in Python, and {loss}; {USE_PURE_ADAMW}"
    warnings.warn(message, RuntimeWarning, stacklevel=3)
