"""A job: model parameters, the plans that train them, and a client config."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pymlxc import core as mx
from pymlxc.common.checks import AMOUNT, check_count, check_type
from pymlxc.common.records import StrPath, from_json
from pymlxc.common.settings import check_settings
from pymlxc.core import Array
from pymlxc.train.job.calling import PlanCall, PythonPlan
from pymlxc.train.job.data import as_array, is_array, open_data
from pymlxc.train.job.download import download_job
from pymlxc.train.job.exported import ExportedPlan
from pymlxc.train.job.process import CHECKPOINT_KIND, BoundPlan, DataOrder, TrainingProcess
from pymlxc.train.job.publish import write_job
from pymlxc.train.job.specs import InputSpecs, OutputSpecs, parse_inputs, parse_outputs
from pymlxc.train.job.transport import Rejected, open_source
from pymlxc.train.loop.events import Emitter, Handler, Handlers, match_name
from pymlxc.train.loop.process import Position
from pymlxc.train.loop.statefile import SavedState, read_state

Plan = Callable[..., Any]

_JOB_EVENTS = ("accepted", "rejected", "error")


@dataclass(frozen=True)
class JobModel:
    """A job's model. Training never changes it."""

    parameters: list[Array]


@dataclass(frozen=True)
class JobEvent:
    """What a handler of `accepted`, `rejected` or `error` receives. The rest is None."""

    name: str
    job: "Job"
    model: JobModel | None = None
    client_config: dict[str, Any] | None = None
    timeout: float | None = None
    error: BaseException | None = None


class Job:
    """Parameters, and the plans that train them. A plan is a function that computes one step.

    Args:
        source: The URL or folder of a published job, in place of `params` and `plans`.
        auth_token: A bearer token for that URL.
        params: The arrays to train, ours or NumPy's.
        plans: By name, each a callable or the path of a `.mlxfn` file.
        client_config: Values that a plan may ask for, and the defaults `batch_size`,
            `max_epochs` and `max_updates`. For a published job they override the published ones.

    Example:
        >>> def step(x, w):  # moves w halfway to the batch's mean
        ...     return mlx.square(x - w).mean(), (w + x.mean()) / 2
        >>> job = mlx.Job(params=[mlx.array(0.0)], plans={"train": step})
        >>> w = {"type": "modelParameter", "index": 0}
        >>> specs = {"plan_inputs": [{"type": "data"}, w], "plan_outputs": [{"type": "loss"}, w]}
        >>> process = job.train("train", data=mlx.array([6.0, 10.0]), epochs=2, **specs)
        >>> process.model_parameters[0].item()
        6.0
    """

    def __init__(
        self,
        source: StrPath | None = None,
        *,
        auth_token: str | None = None,
        params: Iterable[Any] | None = None,
        plans: Mapping[str, Plan | StrPath] | None = None,
        client_config: Mapping[str, Any] | None = None,
    ) -> None:
        if source is None and (params is None or not plans):
            raise ValueError("a job needs a URL or a folder, or both params and plans")
        if source is not None and (params is not None or plans is not None):
            raise ValueError("give a job a URL or a folder, or params and plans, but not both")
        if is_array(params) or isinstance(params, Mapping):
            raise TypeError("params must be a list of arrays")
        self.source = source
        self.plans = {name: _open_plan(name, plan) for name, plan in (plans or {}).items()}
        self.client_config = dict(client_config or {})
        self.process: TrainingProcess | None = None
        self._overrides = dict(self.client_config)
        self._token = auth_token
        self._emitter = Emitter(_JOB_EVENTS)
        self._model = None
        self._why_no_model = "the job has not been accepted yet; call request() first"
        if params is not None:
            self._model = JobModel([as_array(array).clone() for array in params])
            mx.eval(*self._model.parameters)

    @property
    def model(self) -> JobModel:
        """The model as it was given or downloaded."""
        if self._model is None:
            raise RuntimeError(self._why_no_model)
        return self._model

    def on(self, event: str, handler: Handler) -> "Job":
        """Call `handler(JobEvent)` when a request is `accepted` or `rejected`, or on `error`."""
        self._emitter.add(event, handler)
        return self

    def request(
        self,
        *,
        timeout: float = 60.0,
        max_bytes: int = 2 << 30,
        cancel: threading.Event | None = None,
        progress: bool = False,
    ) -> "Job":
        """Download and check the job, within `timeout` seconds and `max_bytes` in all.

        Fires `accepted` or `rejected`. A failure fires `error` and is then raised.
        """
        AMOUNT.check("timeout", timeout)
        check_count("max_bytes", max_bytes)
        try:
            if self.source is not None:
                source = open_source(self.source, self._token, timeout)
                parameters, plans, config = download_job(source, max_bytes, cancel, progress)
                self._model, self.plans = JobModel(parameters), dict(plans)
                self.client_config = config | self._overrides
            event = JobEvent("accepted", self, self.model, self.client_config)
        except Rejected as rejection:
            event = JobEvent("rejected", self, timeout=rejection.timeout)
            wait = "later" if rejection.timeout is None else f"in {rejection.timeout:.0f} s"
            self._why_no_model = f"the server rejected the request; call request() again {wait}"
        except Exception as error:
            self._emitter.emit_error(error, JobEvent("error", self, error=error))
            raise
        self._emitter.emit(event.name, event)
        return self

    start = request

    def train(
        self,
        plan: str,
        parameters: Mapping[str, Any] | None = None,
        *,
        plan_inputs: InputSpecs | None = None,
        plan_outputs: OutputSpecs | None = None,
        data: Any = None,
        target: Any = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        steps_per_epoch: int | None = None,
        shuffle: bool | None = None,
        seed: int | None = None,
        events: Handlers | None = None,
        checkpoint: StrPath | None = None,
        cancel: threading.Event | None = None,
        progress: bool = False,
    ) -> TrainingProcess:
        """Train with the plan called `plan`, until the end or a stop, and return the process.

        What is left out comes from the checkpoint, then from the client config's `max_epochs`,
        `batch_size` and `max_updates`; specs come from the published job. `Job` has an example.

        Args:
            plan: A name in `job.plans`.
            parameters: The keywords below as one dict, in camelCase or snake_case.
            plan_inputs: For each of the plan's arguments, a spec of what to pass.
            plan_outputs: For each of its results, a spec of what it is.
            data, target: Arrays [rows, ...], cut into batches; or `data` is a list of batches.
            epochs, batch_size, steps_per_epoch: The run's length, and the rows in a batch.
            shuffle, seed: Whether each epoch has a new order of rows, and its seed.
            events: Handlers by the event's name, such as `{"batchEnd": print}`.
            checkpoint: A file from `save_checkpoint` to go on from.
            cancel: Setting it ends the run after the current batch, and raises `Cancelled`.
            progress: Whether to show progress on stderr.
        """
        if parameters is not None:
            check_type("parameters", parameters, Mapping, "a model's go to Job(params=...)")
            keywords = list(Job.train.__kwdefaults__ or ())
            given = {name: value for name, value in locals().items() if name in keywords}
            for name, value in parameters.items():
                given[match_name(name, keywords, "training parameter")] = value
            return self.train(plan, **given)
        bound = self._bind(plan, plan_inputs, plan_outputs)
        if not bound.outputs:
            raise ValueError("plan_outputs is needed, to say what the plan returns")
        saved = read_state(Path(checkpoint).expanduser(), CHECKPOINT_KIND) if checkpoint else None
        order, default_epochs = self._defaults(saved)
        chosen: dict[str, Any] = {
            "batch_size": batch_size,
            "steps_per_epoch": steps_per_epoch,
            "shuffle": shuffle,
            "seed": seed,
        }
        order = replace(order, **{name: v for name, v in chosen.items() if v is not None})
        epochs = default_epochs if epochs is None else epochs
        check_count("epochs", epochs, 1)
        check_settings(order)
        process = TrainingProcess(
            bound,
            self.model.parameters,
            open_data(data, target, order.batch_size, order.seed if order.shuffle else None),
            order,
            epochs=epochs,
            events=events,
            cancel=cancel,
            progress=progress,
        )
        if checkpoint and saved:
            process._restore(saved, checkpoint)
        self.process = process
        return process.run()

    def publish(
        self,
        folder: StrPath,
        *,
        plan_inputs: InputSpecs | Mapping[str, InputSpecs] | None = None,
        plan_outputs: OutputSpecs | Mapping[str, OutputSpecs] | None = None,
        data: Any = None,
        target: Any = None,
        batch_size: int | None = None,
    ) -> Path:
        """Write the job to `folder`, tracing each Python plan for every batch size up to the job's.

        Args:
            folder: Where to write. Any static web server can serve it to workers.
            plan_inputs, plan_outputs: One list of specs for all plans, or a dict of lists by plan.
                They become the workers' defaults.
            data, target: Examples [rows, ...], of which only the shapes and dtypes are published.
            batch_size: The largest batch that a worker may use, if the client config has none.
        """
        config = self.client_config | ({} if batch_size is None else {"batch_size": batch_size})
        plans: dict[str, tuple[BoundPlan, PlanCall] | ExportedPlan] = {}
        for name, function in self.plans.items():
            if isinstance(function, ExportedPlan):
                plans[name] = function
                continue
            bound = self._bind(name, _for_plan(plan_inputs, name), _for_plan(plan_outputs, name))
            if "batch_size" not in config:
                raise ValueError("publish needs batch_size, as a keyword or in the client config")
            check_count("batch_size", config["batch_size"], 1)
            example = next(open_data(data, target, config["batch_size"], None).batches(0, 0), None)
            if example is None:
                raise ValueError("publish needs at least one example batch in data")
            call = PlanCall.of(example, self.model.parameters, Position(), mx.random_key(0), config)
            plans[name] = bound, call
        folder = Path(folder).expanduser()
        write_job(folder, self.model.parameters, plans, config)
        return folder

    def _bind(self, name: str, inputs: InputSpecs | None, outputs: OutputSpecs | None) -> BoundPlan:
        count = len(self.model.parameters)
        if name not in self.plans:
            raise ValueError(f"unknown plan {name!r}; choose from {', '.join(self.plans)}")
        function = self.plans[name]
        if isinstance(function, ExportedPlan):
            inputs = (function.inputs or None) if inputs is None else inputs
            outputs = function.outputs if outputs is None else outputs
        if inputs is None:
            raise ValueError(f"plan_inputs is needed, to say what the plan {name!r} takes")
        return BoundPlan(
            name,
            function,
            parse_inputs(inputs, count, self.client_config),
            parse_outputs(outputs or [], count),
            self.client_config,
        )

    def _defaults(self, saved: SavedState | None) -> tuple[DataOrder, int]:
        if saved is not None:
            return from_json(DataOrder, saved.values["order"]), saved.values["epochs"]
        config = self.client_config
        order = DataOrder(config.get("batch_size"), config.get("max_updates") or None)
        return order, config.get("max_epochs") or 1


def _open_plan(name: str, plan: Plan | StrPath) -> PythonPlan | ExportedPlan:
    if isinstance(plan, PythonPlan | ExportedPlan):
        return plan
    if isinstance(plan, str | os.PathLike):
        return ExportedPlan(Path(plan))
    if not callable(plan):
        raise TypeError(f"the plan {name!r} must be a callable or a .mlxfn file, got {plan!r:.60}")
    return PythonPlan(plan)


def _for_plan(specs: Any, name: str) -> Any:
    return specs.get(name) if isinstance(specs, Mapping) else specs
