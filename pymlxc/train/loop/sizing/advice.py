"""What to change when a run does not fit."""

from typing import Any

from pymlxc.common.sizes import size_text
from pymlxc.train.loop.sizing.ladder import Ladder
from pymlxc.train.loop.sizing.room import Room
from pymlxc.train.loop.sizing.run import Run
from pymlxc.tuning.full import FullTuning

QUANTISE = "train on a 4-bit base from `pymlxc quantize`"
ADAPT = "use --method lora, or --layers or --freeze to train fewer weights"
IF_WRONG = ". To start the run all the same, add --no-memory-check"
ANOTHER_RANK = "the run does not fit in another rank's memory"
WHOLE_BATCHES = (
    "dropout on experts or on the head draws for a whole batch at once, so splitting batches "
    "would change the result"
)


def too_large(run: Run[Any], room: Room, peak: int, ladder: Ladder | None, chosen: bool) -> str:
    """The message for a run that needs `peak`. `chosen` says that a limit has tried what it can."""
    needed = size_text(room.needed(peak))
    if ladder is None:
        cause = f"the model and what is trained need more than {needed} before any batch"
    elif chosen:
        whole = "whole batches" if run.model.draws_by_batch() else "the smallest micro-batches"
        cause = f"even with checkpointing and {whole}, the run needs about {needed} or more"
    else:
        cause = f"the run's worst batch needs about {needed}"
    return f"{cause}, and {room}. To fit, {remedies(run, room, ladder, chosen)}"


def remedies(run: Run[Any], room: Room, ladder: Ladder | None, chosen: bool) -> str:
    """Those that would help this run, the ones that keep its result first."""
    found = ["raise --memory-limit"] if room.limit else []
    if ladder is not None:
        is_whole = run.model.draws_by_batch()
        if not chosen:
            limit = size_text(0.9 * room.available).replace(" ", "")
            found.append(f"add --memory-limit {limit}, which splits batches and keeps the result")
        if not (chosen or run.objective.checkpoint):
            found.append("add --grad-checkpoint")
        if (is_whole or not chosen or run.sampling(True)) and ladder.top > ladder.least:
            why = f" ({WHOLE_BATCHES})" if is_whole and chosen else ""
            found.append(f"lower --batch-size and raise --grad-accum{why}")
        longest = f"the longest row has {ladder.longest_row:,} tokens"
        found.append(f"lower {run.objective.length_flags} ({longest})")
    if isinstance(run.trainable, FullTuning):
        found.append(ADAPT)
    else:
        if 16 * run.parameters > 0.1 * room.available:
            found.append("lower --rank or --layers")
        if all(site.scales is None for site in run.model.sites().values()):
            found.append(QUANTISE)
    return "; or ".join(found or ["use a smaller model"])
