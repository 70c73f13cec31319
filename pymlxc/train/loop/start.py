"""The state in which a run begins, whether it is new or resumed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pymlxc import core as mx
from pymlxc.common.changes import check_same_run
from pymlxc.common.records import from_json
from pymlxc.common.settings import resume_identity
from pymlxc.core import Array
from pymlxc.models.identity import model_identity
from pymlxc.train.loop.objective import Item, Objective
from pymlxc.train.loop.precision import precision_for
from pymlxc.train.loop.process import Position
from pymlxc.train.loop.ranks import Ranks
from pymlxc.train.loop.report import RunReport
from pymlxc.train.loop.resume import find_start
from pymlxc.train.loop.settings import RunSettings
from pymlxc.train.loop.shares import steps_of
from pymlxc.train.loop.windows import Windows
from pymlxc.tuning.trainable import Trainable


@dataclass
class Start:
    """`identity` is what a later resume must match. `source` is what this run resumes, if any."""

    identity: dict[str, Any]
    source: Path | None
    position: Position
    total_steps: int
    report: RunReport
    arrays: dict[str, list[Array]]


def begin(
    trainable: Trainable,
    objective: Objective[Item],
    windows: Windows[Item],
    settings: RunSettings,
    ranks: Ranks,
) -> Start:
    """Find where the run starts, and give `trainable` its reference weights."""
    total_steps = settings.max_steps or windows.count(settings.epochs)
    identity = {
        "method": objective.method,
        **_run_identity(trainable, settings, total_steps),
        **windows.data.identity,
    }
    if settings.checkpoint_dir or settings.resume_path or ranks.size > 1:
        identity |= model_identity(trainable.model, "the model")
    source, saved = find_start(settings, identity, trainable, ranks, windows.data.migrations)
    arrays = saved.arrays
    if settings.dry_run:  # It goes on from the saved place, with the model's own weights.
        arrays = {"params": trainable.values(), "origin": trainable.origin_for(objective.reference)}
    if saved.values:
        report = from_json(RunReport, saved.values["report"])
        at = from_json(Position, saved.values["position"])
        if not settings.max_steps and at.epoch < settings.epochs:
            # Epochs had another length if an earlier release made other rows of the data.
            counted = windows.count(at.epoch) + min(at.batch, len(windows.of(at.epoch)))
            total_steps += at.step - counted
        if report.steps > total_steps:
            raise ValueError(
                f"cannot resume from {source}: it is at step {report.steps}, "
                f"past this run's last step, {total_steps}"
            )
        trainable.origin = arrays.get("origin", [])
    else:
        report, at = RunReport(), Position()
        if source:
            trainable.assign(arrays["params"])
        trainable.origin = trainable.origin_for(objective.reference)

    def precision() -> str:
        before = report.precision if saved.values else None
        chosen = precision_for(settings.precision, trainable.model, before)
        check_same_run({"precision": before or chosen}, {"precision": chosen}, source)
        return chosen

    report.precision = ranks.leader_value(precision)
    report.rank, report.peak_memory = ranks.rank, mx.get_peak_memory()
    return Start(identity, source, at, total_steps, report, arrays)


def _run_identity(trainable: Trainable, settings: RunSettings, total_steps: int) -> dict[str, Any]:
    """Everything but the data and the objective that decides what the next step does."""
    identity = trainable.identity() | resume_identity(settings)
    identity["learning_rate"] = settings.peak_learning_rate()
    identity["warmup_steps"] = steps_of(settings.warmup_steps, total_steps)
    if settings.follows_length():  # Any other run may be extended.
        identity["the schedule's length"] = total_steps
    if settings.schedule != "constant":
        identity["final_lr_ratio"] = settings.final_lr_ratio
    return identity
