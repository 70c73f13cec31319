"""Copies a run's log to the trackers that its settings name."""

import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from pymlxc.common.records import plain
from pymlxc.common.settings import declared
from pymlxc.train.loop.objective import function_name
from pymlxc.train.loop.settings import RunSettings
from pymlxc.train.loop.trackers.courier import Courier
from pymlxc.train.loop.trackers.event_files import EventFiles
from pymlxc.train.loop.trackers.names import tracker_names
from pymlxc.train.loop.trackers.tracker import Plain, Point, TrackedRun, Tracker
from pymlxc.train.loop.trackers.wandb_runs import WandbRun

_KINDS: dict[str, Callable[[], Tracker]] = {"tensorboard": EventFiles, "wandb": WandbRun}
_CLOSING_SECONDS = 30.0
_UNNOTICED_SECONDS = 3.0


class Reporting:
    """The trackers of one rank. Only the leader has any.

    `say` prints a line of progress. What `facts` returns goes along with the settings.
    """

    def __init__(
        self,
        settings: RunSettings,
        is_leader: bool,
        say: Callable[[str], None],
        facts: Callable[[], Mapping[str, object]],
    ) -> None:
        names = tracker_names(settings.report_to) if is_leader else []
        self._trackers = {name: _KINDS[name]() for name in names}
        self._settings, self._say, self._facts = settings, say, facts
        self._couriers: list[Courier] = []

    @contextmanager
    def opened(self, step: int, log: Iterable[Mapping[str, Any]] = ()) -> Iterator[None]:
        """Report a run that goes on after `step`, whose `log` has the lines up to there."""
        if not self._trackers:
            yield
            return
        settings = self._settings
        values = {name: getattr(holder, name) for holder, name, _ in declared(settings)}
        values |= {"learning_rate": settings.peak_learning_rate(), **self._facts()}
        run = TrackedRun(
            Path(settings.checkpoint_dir) if settings.checkpoint_dir else None,
            step,
            {name: _flat(value) for name, value in values.items() if value is not None},
            settings.project_name,
            settings.run_name,
            self._say,
            warnings.warn,
        )
        earlier = list(map(_point, log))
        self._couriers = [Courier(name, it, run, earlier) for name, it in self._trackers.items()]
        failed, patience = True, _CLOSING_SECONDS
        try:
            yield
            failed = False
        except KeyboardInterrupt:  # the second, from someone who will not wait
            patience = _UNNOTICED_SECONDS
            raise
        finally:
            self._close(failed, patience)

    def log(self, kind: str, values: Mapping[str, Any]) -> None:
        """Report what is one line of `metrics.jsonl`."""
        for courier in self._couriers:
            courier.send(_point({"kind": kind, **plain(values)}))

    def _close(self, failed: bool, patience: float) -> None:
        couriers, self._couriers, began = self._couriers, [], time.monotonic()
        with ExitStack() as stack:
            for courier in couriers:
                stack.callback(courier.leave)
                courier.close(failed)
            for courier in couriers:
                noticed = began + min(_UNNOTICED_SECONDS, patience)
                if not courier.has_finished(noticed) and patience > _UNNOTICED_SECONDS:
                    self._say(f"waiting for {courier.name} to finish, for up to {patience:g} s")
                    courier.has_finished(began + patience)


def _point(line: Mapping[str, Any]) -> Point:
    figures = {name: value for name, value in line.items() if isinstance(value, int | float)}
    if figures.get("seconds") and "tokens" in figures:
        figures["tokens_per_second"] = figures["tokens"] / figures["seconds"]
    step = int(figures.pop("step"))
    if line["kind"] == "validation":
        figures.pop("epoch", None)
    return step, {f"{line['kind']}/{name}": float(value) for name, value in figures.items()}


def _flat(value: object) -> Plain:
    """A setting as one value that both trackers can sort and filter by."""
    if isinstance(value, list | tuple | set | frozenset):
        return ",".join(str(_flat(item)) for item in value)
    if callable(value):
        return function_name(value)
    simple = plain(value)
    return simple if isinstance(simple, bool | int | float | str) else str(value)
