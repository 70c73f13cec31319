"""The one trainer: any objective, for any `Trainable`."""

import math
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Generic

from pymlxc import core as mx
from pymlxc.common.cancel import check_cancel
from pymlxc.common.moved import forwarder
from pymlxc.common.progress import ProgressBar
from pymlxc.common.settings import without_zeros
from pymlxc.nn.optim import global_norm
from pymlxc.train.loop.display import RunDisplay
from pymlxc.train.loop.events import RUN_EVENTS
from pymlxc.train.loop.memory import bounded_cache
from pymlxc.train.loop.objective import Item, Objective, TrainingData
from pymlxc.train.loop.outputs import RunOutputs
from pymlxc.train.loop.process import Hooks, Position, Process, StepResult
from pymlxc.train.loop.ranks import Ranks
from pymlxc.train.loop.report import RunReport, StepRecord, Validation
from pymlxc.train.loop.reporting import Reporting
from pymlxc.train.loop.schedule import learning_rate_at
from pymlxc.train.loop.settings import RunSettings
from pymlxc.train.loop.sizing.room import held_to
from pymlxc.train.loop.sizing.run import Run
from pymlxc.train.loop.sizing.start import size_up
from pymlxc.train.loop.sizing.survey import Remaining
from pymlxc.train.loop.sizing.weights import check_state_fits
from pymlxc.train.loop.start import begin
from pymlxc.train.loop.statefile import SavedState
from pymlxc.train.loop.updater import NonFiniteError, Updater
from pymlxc.train.loop.validation import Validator
from pymlxc.train.loop.windows import Window, Windows
from pymlxc.tuning.trainable import Trainable

__getattr__ = forwarder(__name__)


def fit(
    trainable: Trainable,
    objective: Objective[Item],
    data: TrainingData[Item],
    settings: RunSettings,
    hooks: Hooks | None = None,
) -> RunReport:
    """Train until the end or a stop."""
    return Trainer(trainable, objective, data, settings, hooks or Hooks()).run().report


class Trainer(Process[Window[Item]], Generic[Item]):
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
        if settings.tracks_best() and not data.validation:
            raise ValueError("keep_best and patience need validation data")
        settings.warn_of_lacks()
        if settings.final_lr_ratio and settings.schedule == "constant":
            notice = "final_lr_ratio has no effect on a constant schedule; choose linear or cosine"
            warnings.warn(notice, stacklevel=2)
        self._ranks = Ranks(settings.distributed, settings.distributed_timeout)
        self.is_leader = self._ranks.rank == 0
        super().__init__(settings.epochs, settings.max_steps, hooks)
        self.trainable, self.settings = trainable, settings
        self.adapter = trainable  # its released name
        self._objective, self._data = objective, data
        self._windows = Windows(data, settings.gradient_accumulation_steps)
        self._device = trainable.model.device
        self._on_gpu = self._device == mx.DEVICE_GPU
        self._steps_in_epoch = 0
        self._epoch_windows: Sequence[Window[Item]] = ()
        self._saved_step: int | None = None
        curves = list(dict.fromkeys([objective.monitor, "loss"]))
        folder = settings.checkpoint_dir if self.is_leader else ""
        self._display = RunDisplay(hooks.progress and self.is_leader, curves, self._on_gpu)
        reporting = Reporting(settings, self.is_leader, self._display.say, self._facts)
        self._outputs = RunOutputs(folder, curves, hooks.on_checkpoint, reporting)
        self._validator = Validator(
            data.validation, objective, settings, self._ranks, self._display
        )
        with mx.using_device(self._device):
            check_state_fits(trainable, settings)
            self._start()
        with self._on_device():
            self._size_up()
        self.finished = settings.dry_run

    def validate(self) -> dict[str, float]:
        """The objective's means over the validation data, with the weights as they are now."""
        with (
            mx.using_device(self._device),
            mx.cpu_precision(self.report.precision),
            self._on_device() if self._owner is None else nullcontext(),
        ):
            return self._validator.means(self._updater.measure)

    def _start(self) -> None:
        start = begin(self.trainable, self._objective, self._windows, self.settings, self._ranks)
        self._identity, self.resumed_from = start.identity, start.source
        self.report, self.total_steps = start.report, start.total_steps
        self._best_params = start.arrays.get("best", [])
        if start.position != Position():
            self._seek(start.position)
            self._steps_in_epoch = len(self._windows.of(self.epoch))
            self._count_epochs()
        self._updater = Updater(
            self.trainable, self._objective, self.settings, self._ranks, self.report, start.arrays
        )

    def _size_up(self) -> None:
        settings, steps = self.settings, self.total_steps - self.step
        run = Run(
            self.trainable,
            self._objective,
            self._data,
            settings,
            self._ranks,
            self._updater.gradients,
            Remaining(self._data, self.position, steps, settings.gradient_accumulation_steps),
            is_loaded=self.step > 0 and not settings.dry_run,
            prepare=self._updater.rehearse,
            check_cancel=lambda: check_cancel(self._cancel),
        )
        size_up(run, self.report, self._count_validations, self._display.say)

    def _count_validations(self) -> int:
        left = self._validator.count_left(self.step + 1, self.total_steps, len(self._windows.of(0)))
        return left + self._validator.wants_baseline(self.report)

    def _facts(self) -> dict[str, object]:
        """What trackers list beside the settings."""
        return self.trainable.facts() | {
            "method": self._objective.method,
            "precision": self.report.precision,
            "total_steps": self.total_steps,
            "ranks": self._ranks.size,
        }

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
            self._announce(
                self._validator.take_baseline(report, self._updater.measure, self._should_stop)
            )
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

    def _batches(self, epoch: int, start: int) -> Iterable[Window[Item]]:
        windows = self._epoch_windows = self._windows.of(epoch)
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

    def _train(self, batch: Window[Item]) -> StepResult:
        began = time.perf_counter()
        self._display.begin_step()
        rate = learning_rate_at(self.settings, self.step - self.report.skipped, self.total_steps)
        after = self.position.batch + 1
        following = self._epoch_windows[after] if after < len(self._epoch_windows) else None
        totals, norm, skipped = self._updater.train(batch, self.step, rate, following)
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
        self._updater.raise_late_fault()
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

    # Validation and saving

    def _record_validation(self) -> bool:
        """Return False if a signal or `cancel` cut it short."""
        validation = self._validator.take(
            self.report, self._updater.measure, lambda: self._ranks.any(self.interrupted)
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
        kept = {"best": self._best_params, "origin": list(self.trainable.origin)}
        state = SavedState(
            {"identity": self._identity, "position": self.position, "report": self.report},
            self._updater.arrays() | kept,
        )
        self.report.last_checkpoint = self._outputs.write_checkpoint(
            self.step, self.trainable, state, self.settings.keep_checkpoints
        )
        self._outputs.write_results(self.trainable, self._best_params or params)
        self._saved_step = self.step
