"""One step of a run: from a window of batches to new weights, or to a skip."""

import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Generic

from pymlxc import core as mx
from pymlxc.common.errors import MLXError
from pymlxc.core import Array
from pymlxc.core.kernels.cpu import watch_kernels
from pymlxc.nn.adamw import Moments
from pymlxc.nn.joined import Masters, join, part
from pymlxc.train.loop.gradients import Gradients
from pymlxc.train.loop.objective import Item, MicroBatch, Objective
from pymlxc.train.loop.randomness import DROPOUT, PREPARE, VALIDATE, derive_key
from pymlxc.train.loop.ranks import Ranks
from pymlxc.train.loop.report import RunReport, Totals
from pymlxc.train.loop.settings import RunSettings
from pymlxc.train.loop.windows import Window
from pymlxc.tuning.step import Step
from pymlxc.tuning.trainable import Trainable

_UPDATE_PART = 2**24  # elements
_Keys = Callable[[], Array]
#: A step's totals, its gradient norm, and whether it was skipped.
_Outcome = tuple[Totals, float, bool]


class NonFiniteError(RuntimeError):
    """Training cannot go on, because its loss, gradient or weights are NaN or infinite."""


class Updater(Generic[Item]):
    """Holds the master weights and AdamW's moments, and counts its updates in `report`.

    It takes `params`, `m` and `v` out of `arrays`, so that they are never in memory twice.
    """

    def __init__(
        self,
        trainable: Trainable,
        objective: Objective[Item],
        settings: RunSettings,
        ranks: Ranks,
        report: RunReport,
        arrays: dict[str, list[Array]],
    ) -> None:
        self._trainable, self._objective = trainable, objective
        self._settings, self._ranks, self._report = settings, ranks, report
        on_gpu = trainable.model.device == mx.DEVICE_GPU
        self.gradients = Gradients(trainable, objective, compiled=on_gpu)
        shapes = [param.shape for param in trainable.values()]
        self._apply = Step(
            settings.adamw,
            settings.max_grad_norm,
            trainable.penalty(),
            shapes,
            settings.bias_correction,
        )
        runs, m, v = (_joined_now(arrays.pop(name, [])) for name in ("params", "m", "v"))
        masters, params = Masters.parted(runs, trainable.values())
        self._take(masters, params, Moments.of(runs, report.updates, m, v))
        self._begun: dict[int, Iterable[MicroBatch]] = {}  # a coming step's batches, by step
        self._late_faults: list[BaseException] = []

    def arrays(self) -> dict[str, list[Array]]:
        """What a checkpoint needs to make this again."""
        groups = {"params": self.gradients.weights(), "m": self._state.m, "v": self._state.v}
        return {name: part(runs, self._apply.shapes) for name, runs in groups.items()}

    def train(
        self, window: Window[Item], step: int, rate: float, following: Window[Item] | None = None
    ) -> _Outcome:
        """Make the update of `step`, counted from 0, once for each of the objective's passes.

        The first batch of the `following` step may be prepared while this one is computed.
        """
        repeats = self._objective.passes > 1
        prepared = self._begun.pop(step, None) or self._batches_of(window, step)
        self._begun.clear()
        if repeats:
            prepared = list(prepared)
        next_key = self._keys(DROPOUT, step, rank=self._ranks.rank)
        with self._undone_on_error() if repeats else nullcontext():
            totals, norm, skipped = self._update(
                prepared, next_key, rate, lambda: self._begin(following, step + 1)
            )
            if skipped:
                self._tolerate_skip(step, totals, norm)
            else:
                self._repeat_updates(step, prepared, totals, next_key, rate)
        return totals, norm, skipped

    def raise_late_fault(self) -> None:
        """Raise what came once the old weights were gone. Their step must be counted first."""
        if self._late_faults:
            raise self._late_faults.pop()

    def measure(self, batches: Iterable[Sequence[Item]]) -> Totals:
        """This rank's sums over validation batches."""
        return self.gradients.measure(self._prepare(batches, self._keys(VALIDATE), False))

    def rehearse(self, batches: Iterable[Sequence[Item]], training: bool) -> Iterator[MicroBatch]:
        """Micro-batches for a trial, with random draws that belong to no step."""
        return self._prepare(batches, self._keys(PREPARE), training)

    def _keys(self, *path: int, rank: int = 0) -> _Keys:
        counter = itertools.count()
        return lambda: derive_key(self._settings.seed, *path, rank, next(counter))

    def _batches_of(self, window: Window[Item], step: int) -> Iterator[MicroBatch]:
        return self._prepare(window, self._keys(PREPARE, step), True)

    def _begin(self, window: Window[Item] | None, step: int) -> None:
        if window is not None and self._objective.is_independent:
            try:
                batches = self._batches_of(window, step)
                first = next(batches)
                mx.eval_async(*(first.batch or ()))
            except (MemoryError, MLXError):
                raise  # It may be that of the running step, which MLX reports only once.
            except Exception:
                return  # Its own step prepares it again, and raises then.
            self._begun[step] = itertools.chain([first], batches)

    def _prepare(
        self, batches: Iterable[Sequence[Item]], next_key: _Keys, training: bool
    ) -> Iterator[MicroBatch]:
        for items in batches:
            with mx.random_stream(next_key()):
                share = self._objective.share(items, training, self._ranks)
                parts = self._objective.micro_batches(share, training) if len(share) else ()
            yield from parts

    def _held(self) -> tuple[Masters, list[Array], Moments]:
        return self.gradients.masters, self._trainable.values(), self._state

    def _take(self, masters: Masters, params: list[Array], state: Moments) -> None:
        self.gradients.masters, self._state = masters, state
        self._trainable.assign(params)

    @contextmanager
    def _undone_on_error(self) -> Iterator[None]:
        """A step that raises is tried again on resuming, so its earlier passes must not stand."""
        before, updates = self._held(), self._report.updates
        try:
            yield
        except BaseException:
            if self._report.updates != updates:
                self._take(*before)
                self._report.updates = updates
            raise

    def _update(
        self,
        prepared: Iterable[MicroBatch],
        next_key: _Keys,
        rate: float,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> _Outcome:
        check_kernels = watch_kernels()
        totals, grads, wait = self.gradients.accumulate(prepared, next_key)
        if self._ranks.size > 1:
            wait()
            check_kernels()  # before the others are given a wrong gradient
            totals, grads = self._ranks.sum_totals(totals), self._ranks.sum_arrays(grads)
        # The update is built while the gradient is computed, so that no core or GPU idles.
        runs, state, length, penalty = self._apply(
            self.gradients.weights(), self._state, grads, rate, mx.array(totals.weight)
        )
        if not self.gradients.puts_off:
            mx.eval_async(length, penalty)
        before, stands = self._held(), False
        try:
            self._take(*Masters.parted(runs, before[1]), state)
            meanwhile()
            wait()
            mx.eval(length, penalty)
            check_kernels()
            norm = length.float()
            totals.add("loss", penalty.float() * totals.weight, 0.0)
            stands = math.isfinite(norm) and math.isfinite(totals.sums["loss"])
        finally:
            if not stands:
                self._take(*before)
        if not stands:
            return totals, norm, True
        del before  # The update runs once nothing holds the old values, and so overwrites them.
        self._report.updates += 1
        try:
            _start_update(runs, state)
        except BaseException as fault:
            if self._objective.passes > 1:
                raise  # The step is undone.
            self._late_faults.append(fault)
        return totals, norm, False

    def _repeat_updates(
        self,
        step: int,
        prepared: Iterable[MicroBatch],
        totals: Totals,
        next_key: _Keys,
        rate: float,
    ) -> None:
        """Make the objective's further passes. The step reports the last that was finite."""
        for _ in range(self._objective.passes - 1):
            later, _, skipped = self._update(prepared, next_key, rate)
            if skipped:
                notice = f"a repeated update in step {step + 1} was not finite, so was skipped"
                warnings.warn(notice, RuntimeWarning, stacklevel=2)
                return
            totals.sums = later.sums

    def _tolerate_skip(self, step: int, totals: Totals, norm: float) -> None:
        what = f"step {step + 1} has loss {totals.means()['loss']} and gradient norm {norm}"
        in_a_row = self._report.skipped_in_a_row + 1
        if in_a_row > self._settings.max_skipped_steps:
            raise NonFiniteError(
                f"{what}, and {in_a_row} steps in a row were not finite; lower the learning "
                "rate, or use bfloat16 or float32 weights in place of float16"
            )
        warnings.warn(f"{what}, so it was skipped", RuntimeWarning, stacklevel=2)


def _start_update(runs: list[Array], state: Moments) -> None:
    """A GPU holds old values, and the step's own memory, until its queue has passed them.

    So there a large update goes a part at a time, and its peak does not depend on timing.
    """
    total, queued = sum(run.size for run in runs), math.inf
    if total <= _UPDATE_PART or mx.default_device() != mx.DEVICE_GPU:
        mx.eval_async(*runs, *state.m, *state.v)
        return
    for arrays in zip(runs, state.m, state.v, strict=True):
        if queued >= max(_UPDATE_PART, total // 8):
            mx.synchronize()
            queued = 0
        mx.eval_async(*arrays)
        queued += arrays[0].size


def _joined_now(arrays: list[Array]) -> list[Array]:
    """`join`, a run at a time. It empties the list, so that each run's parts can be freed."""
    runs = join(arrays)
    arrays.clear()
    for run in runs:
        mx.eval(run)
    return runs
