"""Chooses the micro-batch and the checkpointing with which a run keeps within its memory limit."""

from typing import Any

from pymlxc.train.loop.sized import MemoryChoice
from pymlxc.train.loop.sizing.advice import too_large
from pymlxc.train.loop.sizing.ladder import Ladder
from pymlxc.train.loop.sizing.room import Room
from pymlxc.train.loop.sizing.run import Run


def choose(run: Run[Any], earlier: MemoryChoice | None) -> MemoryChoice:
    """Split batches if that is enough, since it costs less time than checkpointing.

    A resumed run keeps its `earlier` choice where it can, so that it also keeps its rounding.
    """
    objective, asked = run.objective, run.settings.micro_batch_tokens
    if earlier and _still_holds(run, earlier):
        return earlier
    room = run.room()
    if run.floor() > room.free:
        raise MemoryError(too_large(run, room, run.floor(), None, True))
    for checkpoint in sorted({objective.checkpoint, True}):
        objective.checkpoint = checkpoint
        bound, top, short = asked, 0, None
        for training in (True, False):
            if short is None and (ladder := run.ladder(training)):
                goal = ladder.tokens_under(bound)
                found = _most_tokens(run, room, ladder, goal)
                if found < _fewest(run, ladder):
                    short = ladder
                elif found < goal or not bound:
                    bound = found
                top = max(top, ladder.top)
        if short is None:
            bound = 0 if run.model.draws_by_batch() else bound
            return MemoryChoice(run.limit, bound, checkpoint, 0 < bound < top)
    assert short is not None
    peak = max(short.expected(_fewest(run, short)), room.free)
    raise MemoryError(too_large(run, room, peak, short, True))


def _most_tokens(run: Run[Any], room: Room, ladder: Ladder, goal: int) -> int:
    return goal if run.bound(ladder.ceiling(goal), room) else ladder.climb(room.free, goal)


def _fewest(run: Run[Any], ladder: Ladder) -> int:
    return ladder.top if run.model.draws_by_batch() else ladder.least


def _still_holds(run: Run[Any], earlier: MemoryChoice) -> bool:
    """A run that was made longer may meet a row that is longer than any that was measured."""
    asked, ladder = run.settings.micro_batch_tokens, run.ladder(True)
    return (
        earlier.limit == run.limit
        and earlier.gradient_checkpointing >= run.objective.checkpoint
        and (not asked or earlier.micro_batch_tokens <= asked)
        and (ladder is None or _fewest(run, ladder) <= earlier.micro_batch_tokens)
    )
