"""When a run validates, and what it keeps of the results."""

import random
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic

import numpy as np

from pymlxc.train.loop.display import RunDisplay
from pymlxc.train.loop.objective import Item, Objective
from pymlxc.train.loop.ranks import Ranks
from pymlxc.train.loop.report import RunReport, Totals, Validation
from pymlxc.train.loop.settings import RunSettings

#: This rank's sums over some batches, each of which is finished before the next is drawn.
Measure = Callable[[Iterable[Sequence[Item]]], Totals]


@dataclass
class Validator(Generic[Item]):
    """The validations of one run, on one rank."""

    batches: Sequence[Sequence[Item]]
    objective: Objective[Item]
    settings: RunSettings
    ranks: Ranks
    display: RunDisplay

    def means(self, measure: Measure[Item]) -> dict[str, float]:
        """The objective's means with the weights as they are now. Nothing is recorded."""
        return _means(self.ranks.sum_totals(measure(self.batches)))

    def is_due(self, step: int, ends_epoch: bool) -> bool:
        """Whether the settings ask for a validation after `step` steps."""
        if not self.batches:
            return False
        if self.settings.eval_every:
            return step % self.settings.eval_every == 0
        return self.settings.tracks_best() and ends_epoch

    def count_left(self, step: int, total_steps: int, steps_in_epoch: int) -> int:
        """About how many validations are still to come, once `step` is trained."""
        every = self.settings.eval_every or (self.settings.tracks_best() and steps_in_epoch)
        between = (total_steps - 1) // every - (step - 1) // every if every else 0
        return between + 1 if self.batches else 0

    def wants_baseline(self, report: RunReport) -> bool:
        """Whether the weights are still the first, and are to be validated."""
        is_open = report.steps == 0 and report.baseline is None
        return is_open and self.settings.baseline and bool(self.batches)

    def take_baseline(
        self, report: RunReport, measure: Measure[Item], gives_up: Callable[[], bool]
    ) -> Validation | None:
        """Validate before the first step. It is never the best, and counts for no patience."""
        with _global_draws_undone():
            totals = self._totals(measure, gives_up)
        if totals is None:
            return None
        report.baseline, report.baseline_size = Validation(0, 0, _means(totals)), _size(totals)
        self.display.show_validation(report.baseline, None, self.objective.shown)
        return report.baseline

    def take(
        self, report: RunReport, measure: Measure[Item], gives_up: Callable[[], bool]
    ) -> Validation | None:
        """Validate after a step. If that is given up, the report says that it is still owed."""
        report.owes_validation = True
        if (totals := self._totals(measure, gives_up)) is None:
            return None
        report.owes_validation = False
        validation = Validation(report.steps, report.epochs, _means(totals))
        report.add_validation(validation, self.objective.monitor, self.objective.maximise)
        self.display.show_validation(validation, report.best, self.objective.shown)
        if 0 < self.settings.patience <= report.validations_since_best():
            self.display.say("patience has run out with no new best, so the run ends here")
        if report.baseline is not None and report.baseline_size != _size(totals):
            report.baseline = None
            notice = "the validation data has changed since step 0, so the baseline is left out"
            warnings.warn(notice, stacklevel=2)
        return validation

    def _totals(self, measure: Measure[Item], gives_up: Callable[[], bool]) -> Totals | None:
        """Every rank must get the same answers from `gives_up`, which is asked for each batch."""
        is_whole = True

        def drawn(advance: Callable[[], None]) -> Iterator[Sequence[Item]]:
            nonlocal is_whole
            for batch in self.batches:
                if gives_up():
                    is_whole = False
                    return
                yield batch
                advance()

        with self.display.validating(len(self.batches)) as advance:
            totals = measure(drawn(advance))
        return self.ranks.sum_totals(totals) if is_whole else None


def _means(totals: Totals) -> dict[str, float]:
    return {name: mean for name, mean in totals.means().items() if totals.counts[name]}


def _size(totals: Totals) -> list[int]:
    return [totals.samples, round(totals.weight)]


@contextmanager
def _global_draws_undone() -> Iterator[None]:
    """A reward may draw from Python's or NumPy's generator, which would shift later steps."""
    pythons, numpys = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)
