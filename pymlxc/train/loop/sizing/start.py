"""What the trainer calls before its first step, to see that the run fits or to make it fit."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from pymlxc import core as mx
from pymlxc.common.sizes import size_text
from pymlxc.train.loop.objective import Objective
from pymlxc.train.loop.ranks import Ranks
from pymlxc.train.loop.report import RunReport
from pymlxc.train.loop.sized import MemoryChoice
from pymlxc.train.loop.sizing.advice import ANOTHER_RANK, WHOLE_BATCHES
from pymlxc.train.loop.sizing.check import check_run
from pymlxc.train.loop.sizing.choice import choose
from pymlxc.train.loop.sizing.estimate import estimate
from pymlxc.train.loop.sizing.run import Run
from pymlxc.train.loop.splitting import Splitter


def size_up(
    run: Run[Any], report: RunReport, validations: Callable[[], int], say: Callable[[str], None]
) -> None:
    """Set how the objective splits and checkpoints, and give the report the choice and estimate."""
    objective, settings, model = run.objective, run.settings, run.model
    asked = settings.micro_batch_tokens
    earlier, report.memory_choice = report.memory_choice, None
    if type(objective).groups is Objective.groups:
        if asked or run.limit or settings.dry_run:
            raise ValueError(
                "dry_run, memory_limit and micro_batch_tokens need an objective with `groups` and "
                f"`stand_in`, which {type(objective).__name__} lacks"
            )
        return
    if asked and model.draws_by_batch():
        raise ValueError(f"micro_batch_tokens cannot be used: {WHOLE_BATCHES}; lower batch_size")
    objective.splitter = Splitter(asked, model.layout, objective.pack_length, model.is_random())
    with _refused_together(run.ranks):
        is_plain = not run.remaining.steps or run.surely_fits()
        if run.limit:
            choice = MemoryChoice(run.limit, asked, objective.checkpoint, bool(asked))
            if not is_plain or (earlier and earlier.micro_batch_tokens):
                choice = choose(run, earlier)
            report.memory_choice, objective.checkpoint = choice, choice.gradient_checkpointing
            objective.splitter = replace(objective.splitter, tokens=choice.micro_batch_tokens)
            say(f"to stay within {size_text(run.limit)}: {choice}")
        elif settings.memory_check and not (is_plain or settings.dry_run):
            check_run(run)
    if settings.dry_run:
        report.estimate = estimate(
            run, validations() if run.remaining.steps else 0, bool(run.limit)
        )
    if "gauge" in vars(run):  # The run's own peak is not that of the batches that were tried.
        mx.clear_cache()
        mx.reset_peak_memory()


@contextmanager
def _refused_together(ranks: Ranks) -> Iterator[None]:
    """The other ranks would wait for one that has given up."""
    try:
        yield
    except MemoryError:
        ranks.any(True)
        raise
    if ranks.any(False):
        raise MemoryError(ANOTHER_RANK)
