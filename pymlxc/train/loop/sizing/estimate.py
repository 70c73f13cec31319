"""The dry run: a run's counts, and its memory and time as measured on a few batches."""

from pymlxc.train.loop.objective import Item
from pymlxc.train.loop.sized import RunEstimate
from pymlxc.train.loop.sizing.advice import ANOTHER_RANK, too_large
from pymlxc.train.loop.sizing.check import is_far_outside, is_reached
from pymlxc.train.loop.sizing.ladder import Ladder
from pymlxc.train.loop.sizing.room import Room
from pymlxc.train.loop.sizing.run import Run
from pymlxc.train.loop.sizing.timing import training_seconds, validation_seconds


def estimate(run: Run[Item], validations: int, chosen: bool) -> RunEstimate:
    """`chosen` says that a memory limit has made the run fit already."""
    found, room = run.training, run.room()
    peak, advice = run.floor(), ""
    if peak > room.free:
        advice = too_large(run, room, peak, None, False)
    for training in (True, False):
        if not advice and (ladder := run.ladder(training)):
            goal = ladder.tokens_under(run.objective.splitter.tokens)
            if chosen or run.bound(ladder.ceiling(goal), room):
                ladder.measure(goal)
            elif not _fits(room, ladder, goal):
                peak = max(ladder.expected(goal), room.free)
                advice = too_large(run, room, peak, ladder, False)
                break
            peak = max(peak, ladder.expected(goal))
    # Timing waits for every rank, and only the first one reports.
    if run.ranks.any(bool(advice)) and not advice:
        advice = ANOTHER_RANK
    scale = run.remaining.steps / max(run.remaining.steps_read, 1)
    result = RunEstimate(
        trainable_parameters=run.parameters,
        steps=run.remaining.steps,
        samples=round(found.samples * scale),
        tokens=round(sum(found.tokens) * scale),
        target_tokens=round(found.targets * scale),
        validations=validations,
        peak_memory=peak,
        needed_memory=room.counted(peak),
        available_memory=room.available,
        fits=not advice,
        advice=advice,
    )
    if result.fits:
        result.validation_seconds = validation_seconds(run, validations)
        result.expected_seconds = training_seconds(run) + result.validation_seconds
    return result


def _fits(room: Room, ladder: Ladder, goal: int) -> bool:
    """Whether the worst batch could be measured, and fitted."""
    if is_far_outside(room, ladder, goal) or not is_reached(room, ladder, goal):
        return False
    return ladder.is_measured(goal) or ladder.measure(goal) <= room.free
