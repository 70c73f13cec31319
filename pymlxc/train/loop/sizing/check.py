"""Refuses a run that cannot fit before its first step, at no cost to one that plainly does."""

import re
import warnings
from typing import Any

from pymlxc.common.errors import MLXError
from pymlxc.train.loop.sizing.advice import IF_WRONG, too_large
from pymlxc.train.loop.sizing.ladder import Ladder
from pymlxc.train.loop.sizing.room import Room
from pymlxc.train.loop.sizing.run import Run

# From here on, memory that does not grow with the tokens no longer hides that which does.
_TELLING_TOKENS = 256
_REFUSAL = re.compile("out of memory|Unable to allocate")


def check_run(run: Run[Any]) -> None:
    """Raise `MemoryError` if the worst batch is sure not to fit, and warn if it may not."""
    room = run.room()
    if run.floor() > room.most:
        raise MemoryError(too_large(run, room, run.floor(), None, False) + IF_WRONG)
    checked = 0
    for training in (True, False):
        if (ladder := run.ladder(training)) is None:
            continue
        goal = ladder.tokens_under(run.objective.splitter.tokens)
        # Validation takes less than training on as many tokens.
        if goal > checked and not run.bound(ladder.ceiling(goal), room):
            _check(run, room, ladder, goal)
        checked = goal


def is_far_outside(room: Room, ladder: Ladder, goal: int) -> bool:
    """Whether a few small batches show that `goal` cannot fit, which spares the large ones."""
    if room.raises or ladder.climb(room.free, min(goal, _TELLING_TOKENS), True) >= goal:
        return False
    return not ladder.is_far_inside(room.free, goal) and ladder.at_least(goal) > room.most


def is_reached(room: Room, ladder: Ladder, goal: int) -> bool:
    """Whether ever larger batches lead up to `goal`, or else the device grants it."""
    if ladder.climb(room.free, goal, until_sure=True) >= goal:
        return True
    return room.raises and _is_granted(ladder, goal)


def _check(run: Run[Any], room: Room, ladder: Ladder, goal: int) -> None:
    if not is_far_outside(room, ladder, goal):
        if is_reached(room, ladder, goal):
            return
        if not room.raises and ladder.at_least(goal) <= room.most:
            text = too_large(run, room, ladder.expected(goal), ladder, False)
            warnings.warn(f"memory may run out: {text}", RuntimeWarning, stacklevel=2)
            return
    peak = max(ladder.expected(goal), room.free)
    raise MemoryError(too_large(run, room, peak, ladder, False) + IF_WRONG)


def _is_granted(ladder: Ladder, goal: int) -> bool:
    """Try a batch on a device that refuses what it cannot give."""
    try:
        ladder.measure(goal)
    except (MemoryError, MLXError) as error:
        if isinstance(error, MLXError) and not _REFUSAL.search(str(error)):
            raise
        return False
    return True
