"""The one trainer: any objective, for any `Trainable`."""

import itertools
import math
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Generic

from pymlxc import core as mx
from pymlxc.common.cancel import check_cancel
from pymlxc.common.changes import check_same_run
from pymlxc.common.moved import forwarder
from pymlxc.common.progress import ProgressBar
from pymlxc.common.records import from_json
from pymlxc.common.settings import without_zeros
from pymlxc.core import Array
from pymlxc.models.identity import model_identity
from pymlxc.nn.adamw import Moments
from pymlxc.nn.joined import Masters, join, part
from pymlxc.nn.optim import global_norm
from pymlxc.train.loop.display import RunDisplay
from pymlxc.train.loop.events import RUN_EVENTS
from pymlxc.train.loop.gradients import Gradients
from pymlxc.train.loop.memory import bounded_cache
from pymlxc.train.loop.objective import Item, MicroBatch, Objective, TrainingData
from pymlxc.train.loop.outputs import RunOutputs
from pymlxc.train.loop.precision import precision_for
from pymlxc.train.loop.process import Hooks, Position, Process, StepResult
from pymlxc.train.loop.randomness import DROPOUT, PREPARE, VALIDATE, derive_key
from pymlxc.train.loop.ranks import Ranks
from pymlxc.train.loop.report import RunReport, StepRecord, Totals, Validation
from pymlxc.train.loop.reporting import Reporting
from pymlxc.train.loop.resume import find_start, run_identity
from pymlxc.train.loop.schedule import learning_rate_at
from pymlxc.train.loop.settings import RunSettings
from pymlxc.train.loop.sizing.room import held_to
from pymlxc.train.loop.sizing.run import Run
from pymlxc.train.loop.sizing.start import size_up
from pymlxc.train.loop.sizing.survey import Remaining
from pymlxc.train.loop.sizing.weights import check_state_fits
from pymlxc.train.loop.statefile import SavedState
from pymlxc.train.loop.validation import Validator
from pymlxc.tuning.step import Step
from pymlxc.tuning.trainable import Trainable

__getattr__ = forwarder(__name__)
Keys = Callable[[], Array]


class NonFiniteError(RuntimeError):
    """Training cannot go on, because its loss, gradient or weights are NaN or infinite."""


def fit(
    trainable: Trainable,
    objective: Objective[Item],
    data: TrainingData[Item],
    settings: RunSettings,
    hooks: Hooks | None = None,
) -> RunReport:
    """Train until the end or a stop."""
    return Trainer(trainable, objective, data, settings, hooks or Hooks()).run().report


class Trainer(Process[Sequence[Sequence[Item]]], Generic[Item]):
    """A run, as its handlers see it. A step is one window of accumulated micro-batches."""

    _event_names = RUN_EVENTS

    def __init__(
        self,
        trainable: Trainable,
        objective: Objective[Item],
        data: TrainingData[Item],
        settings: RunSettings,
        hooks: Hooks,
    ) -> None:
        settings.check()
        settings = without_zeros(settings)
        if (settings.keep_best or settings.patience) and not data.validation:
            raise ValueError("keep_best and patience need validation data")
        if settings.final_lr_ratio and settings.schedule == "constant":
            notice = "final_lr_ratio has no effect on a constant schedule; choose linear or cosine"
            warnings.warn(notice, stacklevel=2)
        self._ranks = Ranks(settings.distributed, settings.distributed_timeout)
        self.is_leader = self._ranks.rank == 0
        super().__init__(settings.epochs, settings.max_steps, hooks)
        self.trainable, self.settings, self.report = trainable, settings, RunReport()
        self.adapter = trainable  # its released name
        self._objective, self._data = objective, data
        self._device = trainable.model.device
        self._on_gpu = self._device == mx.DEVICE_GPU
        self._gradients = Gradients(trainable, objective, compiled=self._on_gpu)
        shapes = [param.shape for param in trainable.values()]
        self._apply = Step(
            settings.adamw,
            settings.max_grad_norm,
            trainable.penalty(),
            shapes,
            settings.bias_correction,
        )
        self._best_params: list[Array] = []
        self._steps_in_epoch = 0
        self._saved_step: int | None = None
        self.total_steps = settings.max_steps or self._count_steps(settings.epochs)
        curves = list(dict.fromkeys([objective.monitor, "loss"]))
        folder = settings.checkpoint_dir if self.is_leader else ""
        self._display = RunDisplay(hooks.progress and self.is_leader, curves, self._on_gpu)
        reporting = Reporting(settings, self.is_leader, self._display.say, self._facts)
        self._outputs = RunOutputs(folder, curves, hooks.on_checkpoint, reporting)
        self._validator = Validator(
            data.validation, objective, settings, self._ranks, self._display
        )
        with mx.using_device(self._device):
            check_state_fits(trainable, settings.memory_limit)
            self._start()
        with self._on_device():
            self._size_up()
        self.finished = settings.dry_run

    def validate(self) -> dict[str, float]:
        """The objective's means over the validation data, with the weights as they are now."""
        with mx.using_device(self._device), mx.cpu_precision(self.report.precision):
            return self._validator.means(self._measure)

    def _start(self) -> None:
        self._identity = {
            "method": self._objective.method,
            **run_identity(self.trainable, self.settings, self.total_steps),
            **self._data.identity,
        }
        if self.settings.checkpoint_dir or self.settings.resume_path or self._ranks.size > 1:
            self._identity |= model_identity(self.trainable.model, "the model")
        self.resumed_from, saved = find_start(
            self.settings, self._identity, self.trainable, self._ranks, self._data.migrations
        )
        values, arrays = saved.values, saved.arrays
        if self.settings.dry_run:  # It goes on from the saved place, with the model's own weights.
            own = self.trainable.values()
            origin = self.trainable.origin_for(self._objective.reference)
            arrays = {"params": own, "best": [], "origin": origin}
        if values:
            self.report = from_json(RunReport, values["report"])
            self._seek(at := from_json(Position, values["position"]))
            self._steps_in_epoch = len(self._windows(self.epoch))
            if not self.settings.max_steps and at.epoch < self.settings.epochs:
                # Epochs had another length if an earlier release made other rows of the data.
                counted = self._count_steps(at.epoch) + min(at.batch, self._steps_in_epoch)
                self.total_steps += at.step - counted
            if self.report.steps > self.total_steps:
                raise ValueError(
                    f"cannot resume from {self.resumed_from}: it is at step {self.report.steps}, "
                    f"past this run's last step, {self.total_steps}"
                )
            self._best_params = arrays["best"]
            self._count_epochs()
            self.trainable.origin = arrays.get("origin", [])
        else:
            if self.resumed_from:
                self.trainable.assign(arrays["params"])
            self.trainable.origin = self.trainable.origin_for(self._objective.reference)
        report = self.report
        report.precision = self._ranks.leader_value(lambda: self._precision(resumes=bool(values)))
        report.rank, report.peak_memory = self._ranks.rank, mx.get_peak_memory()
        runs, m, v = (_joined_now(arrays.pop(name, [])) for name in ("params", "m", "v"))
        masters, params = Masters.parted(runs, self.trainable.values())
        self._take(masters, params, Moments.of(runs, report.updates, m, v))

    def _size_up(self) -> None:
        settings, steps = self.settings, self.total_steps - self.step
        run = Run(
            self.trainable,
            self._objective,
            self._data,
            settings,
            self._ranks,
            self._gradients,
            Remaining(self._data, self.position, steps, settings.gradient_accumulation_steps),
            is_loaded=self.step > 0 and not settings.dry_run,
            prepare=lambda batches, training: self._prepare(batches, self._keys(PREPARE), training),
            check_cancel=lambda: check_cancel(self._cancel),
        )
        size_up(run, self.report, self._count_validations, self._display.say)

    def _count_validations(self) -> int:
        left = self._validator.count_left(self.step + 1, self.total_steps, len(self._windows(0)))
        return left + self._validator.wants_baseline(self.report)

    def _facts(self) -> dict[str, object]:
        """What trackers list beside the settings."""
        return self.trainable.facts() | {
            "method": self._objective.method,
            "precision": self.report.precision,
            "total_steps": self.total_steps,
            "ranks": self._ranks.size,
        }

    def _precision(self, resumes: bool) -> str:
        saved = self.report.precision if resumes else None
        chosen = precision_for(self.settings.precision, self.trainable.model, saved)
        check_same_run({"precision": saved or chosen}, {"precision": chosen}, self.resumed_from)
        return chosen

    def _take(self, masters: Masters, params: list[Array], state: Moments) -> None:
        self._gradients.masters, self._state = masters, state
        self.trainable.assign(params)

    # The loop's parts

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        with (
            mx.using_device(self._device),
            mx.cpu_precision(self.report.precision),
            bounded_cache(self.settings.cache_limit, self._on_gpu),
            held_to(self.settings.memory_limit),
        ):
            yield

    @contextmanager
    def _session(self) -> Iterator[None]:
        self.report.stopped = False
        with (
            self._on_device(),
            self._outputs.opened(self.step),
        ):
            yield
            mx.eval(*self.trainable.values())  # Lazy roundings would keep their masters alive.

    def _open_bar(self) -> AbstractContextManager[ProgressBar]:
        return self._display.opened(self.step, self.total_steps, lambda: self.interrupted)

    def _run_epochs(self) -> bool:
        report = self.report
        if self._validator.wants_baseline(report):
            self._announce(self._validator.take_baseline(report, self._measure, self._should_stop))
        if report.owes_validation and self._data.validation:
            if not self._record_validation():
                return False
            self._save()
        if not super()._run_epochs():
            return False
        if report.updates == 0:
            raise NonFiniteError("every step had a non-finite loss or gradient")
        is_validated = self.step in (each.step for each in report.validations)
        return is_validated or not self._data.validation or self._record_validation()

    def _windows(self, epoch: int) -> list[Sequence[Sequence[Item]]]:
        micro_batches = self._data.epoch(epoch)
        size = self.settings.gradient_accumulation_steps
        return [micro_batches[at : at + size] for at in range(0, len(micro_batches), size)]

    def _count_steps(self, epochs: int) -> int:
        # With early stopping, `epochs` may be far more than will ever be trained.
        if self._data.epochs_alike:
            return epochs * len(self._windows(0))
        return sum(len(self._windows(epoch)) for epoch in range(epochs))

    def _batches(self, epoch: int, start: int) -> Iterable[Sequence[Sequence[Item]]]:
        windows = self._windows(epoch)
        self._steps_in_epoch = len(windows)
        return windows[start:]

    def _count_epochs(self) -> None:
        whole, rest = divmod(self.position.batch, self._steps_in_epoch)
        share = rest / self._steps_in_epoch if rest else 0
        self.report.epochs_trained = self.position.epoch + whole + share

    def _should_stop(self) -> bool:
        return self._ranks.any(super()._should_stop())

    def _is_complete(self) -> bool:
        patience = self.settings.patience
        return super()._is_complete() or 0 < patience <= self.report.validations_since_best()

    def _train(self, batch: Sequence[Sequence[Item]]) -> StepResult:
        began = time.perf_counter()
        self._display.begin_step()
        rate = learning_rate_at(self.settings, self.step - self.report.skipped, self.total_steps)
        prepared: Iterable[MicroBatch] = self._prepare(
            batch, self._keys(PREPARE, self.step), training=True
        )
        if self._objective.passes > 1:
            prepared = list(prepared)
        next_key = self._keys(DROPOUT, self.step, rank=self._ranks.rank)
        with self._undone_on_error() if self._objective.passes > 1 else nullcontext():
            totals, norm, skipped = self._update(prepared, next_key, rate)
            if skipped:
                self._tolerate_skip(totals, norm)
            else:
                self._repeat_updates(prepared, totals, next_key, rate)
        metrics = totals.means()
        record = StepRecord(
            step=self.step + 1,
            epoch=self.epoch + 1,
            loss=metrics.pop("loss"),
            learning_rate=rate,
            grad_norm=norm,
            skipped=skipped,
            weight=totals.weight,
            tokens=totals.tokens,
            seconds=time.perf_counter() - began,
            metrics=metrics,
        )
        self.report.add_step(record, totals)
        extra = {"learning_rate": rate, "grad_norm": norm, "skipped": skipped}
        return StepResult(record.loss, metrics | extra)

    def _after_step(self, result: StepResult) -> None:
        settings, record = self.settings, self.report.history[-1]
        self._count_epochs()
        self._outputs.log_step(record, self.report)
        if self._validator.is_due(self.step, self.position.batch == self._steps_in_epoch):
            self._record_validation()
        if settings.checkpoint_every and self.step % settings.checkpoint_every == 0:
            self._save()
            if self.report.last_checkpoint is not None:
                self.report.checkpoints.append(self.report.last_checkpoint)
                self._display.say(f"saved {self.report.last_checkpoint}")

    def _show_step(self, result: StepResult) -> None:
        validations = self._validator.count_left(self.step, self.total_steps, self._steps_in_epoch)
        self._display.end_step(self.report.history[-1], self.total_steps - self.step, validations)

    def _on_pause(self) -> None:
        self.report.stopped = True
        if self.step:
            self._save()

    def _on_finish(self) -> None:
        self.report.stopped_early = self.step < self.total_steps
        self._save()
        self.report.peak_memory = mx.get_peak_memory()  # with the last validation and save
        if self._best_params:
            self.trainable.assign(self._best_params)
            if (best := self.report.best) is not None:
                self._display.say(f"keeping the weights of step {best.step}, which validated best")

    # One update

    def _keys(self, *path: int, rank: int = 0) -> Keys:
        counter = itertools.count()
        return lambda: derive_key(self.settings.seed, *path, rank, next(counter))

    def _prepare(
        self, micro_batches: Iterable[Sequence[Item]], next_key: Keys, training: bool
    ) -> Iterator[MicroBatch]:
        for items in micro_batches:
            with mx.random_stream(next_key()):
                share = self._objective.share(items, training, self._ranks)
                parts = self._objective.micro_batches(share, training) if len(share) else ()
            yield from parts

    @contextmanager
    def _undone_on_error(self) -> Iterator[None]:
        """A step that raises is tried again on resuming, so its earlier passes must not stand."""
        before = self._gradients.masters, self.trainable.values(), self._state
        updates = self.report.updates
        try:
            yield
        except BaseException:
            if self.report.updates != updates:
                self._take(*before)
                self.report.updates = updates
            raise

    def _update(
        self, prepared: Iterable[MicroBatch], next_key: Keys, rate: float
    ) -> tuple[Totals, float, bool]:
        """Make one optimiser step. Return its totals, its gradient norm and whether it skipped."""
        totals, grads, wait = self._gradients.accumulate(prepared, next_key)
        if self._ranks.size > 1:
            wait()
            totals, grads = self._ranks.sum_totals(totals), self._ranks.sum_arrays(grads)
        # The update is built while the gradient is computed, so that a GPU does not idle.
        runs, state, length, penalty = self._apply(
            self._gradients.weights(), self._state, grads, rate, mx.array(totals.weight)
        )
        masters, params = Masters.parted(runs, self.trainable.values())
        mx.eval_async(length, penalty)
        wait()
        norm = length.float()
        totals.add("loss", penalty.float() * totals.weight, 0.0)
        if not (math.isfinite(norm) and math.isfinite(totals.sums["loss"])):
            return totals, norm, True
        # It runs only once nothing holds the old values, and so overwrites them in place.
        self._take(masters, params, state)
        mx.eval_async(*runs, *state.m, *state.v)
        self.report.updates += 1
        return totals, norm, False

    def _repeat_updates(
        self, prepared: Iterable[MicroBatch], totals: Totals, next_key: Keys, rate: float
    ) -> None:
        """Make the objective's further passes. The step reports the last that was finite."""
        for _ in range(self._objective.passes - 1):
            later, _, skipped = self._update(prepared, next_key, rate)
            if skipped:
                notice = f"a repeated update in step {self.step + 1} was not finite, so was skipped"
                warnings.warn(notice, RuntimeWarning, stacklevel=2)
                return
            totals.sums = later.sums

    def _tolerate_skip(self, totals: Totals, norm: float) -> None:
        what = f"step {self.step + 1} has loss {totals.means()['loss']} and gradient norm {norm}"
        in_a_row = self.report.skipped_in_a_row + 1
        if in_a_row > self.settings.max_skipped_steps:
            raise NonFiniteError(
                f"{what}, and {in_a_row} steps in a row were not finite; lower the learning "
                "rate, or use bfloat16 or float32 weights in place of float16"
            )
        warnings.warn(f"{what}, so it was skipped", RuntimeWarning, stacklevel=2)

    # Validation and saving

    def _measure(self, batches: Iterable[Sequence[Item]]) -> Totals:
        return self._gradients.measure(self._prepare(batches, self._keys(VALIDATE), training=False))

    def _record_validation(self) -> bool:
        """Return False if a signal or `cancel` cut it short."""
        validation = self._validator.take(
            self.report, self._measure, lambda: self._ranks.any(self.interrupted)
        )
        self._saved_step = None
        if self.settings.keep_best and validation and self.report.best is validation:
            self._best_params = self.trainable.values()
            mx.eval(*self._best_params)
        self._announce(validation)
        return validation is not None

    def _announce(self, validation: Validation | None) -> None:
        if validation is not None:
            self._outputs.log_validation(validation)
            metrics = dict(validation.metrics)
            place = {"epoch": self.epoch, "step": self.step}
            self._emit("validation", **place, loss=metrics.pop("loss", None), metrics=metrics)

    def _save(self) -> None:
        if self._outputs.folder is None or self._saved_step == self.step:
            return
        params = self.trainable.values()
        if not math.isfinite(float(global_norm(params).item())):
            raise NonFiniteError(f"the weights are not finite after step {self.step}; not saved")
        groups = {"params": self._gradients.weights(), "m": self._state.m, "v": self._state.v}
        arrays = {name: part(runs, self._apply.shapes) for name, runs in groups.items()}
        state = SavedState(
            {"identity": self._identity, "position": self.position, "report": self.report},
            arrays | {"best": self._best_params, "origin": list(self.trainable.origin)},
        )
        self.report.last_checkpoint = self._outputs.write_checkpoint(
            self.step, self.trainable, state, self.settings.keep_checkpoints
        )
        self._outputs.write_results(self.trainable, self._best_params or params)
        self._saved_step = self.step


def _joined_now(arrays: list[Array]) -> list[Array]:
    """`join`, a run at a time. It empties the list, so that each run's parts can be freed."""
    runs = join(arrays)
    arrays.clear()
    for run in runs:
        mx.eval(run)
    return runs
