"""What a run reports about its steps, its validations and itself."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from pymlxc.common.records import OMITEMPTY, SKIP
from pymlxc.train.loop.sized import MemoryChoice, RunEstimate


@dataclass
class Totals:
    """Sums over micro-batches. `sums[name] / counts[name]` is a mean such as the loss."""

    sums: dict[str, float] = field(default_factory=dict)
    counts: dict[str, float] = field(default_factory=dict)
    tokens: int = 0
    samples: int = 0

    def add(self, name: str, total: float, count: float) -> None:
        """Add `count` things whose values sum to `total`."""
        self.sums[name] = self.sums.get(name, 0.0) + total
        self.counts[name] = self.counts.get(name, 0.0) + count

    def merge(self, other: "Totals") -> None:
        """Add everything in `other`."""
        for name, total in other.sums.items():
            self.add(name, total, other.counts[name])
        self.tokens += other.tokens
        self.samples += other.samples

    @property
    def weight(self) -> float:
        """What the loss sum is divided by."""
        return self.counts.get("loss", 0.0)

    def means(self) -> dict[str, float]:
        """Each mean by name. It is NaN where nothing was counted."""
        return {
            name: total / self.counts[name] if self.counts[name] else math.nan
            for name, total in self.sums.items()
        }


@dataclass
class StepRecord:
    """One step. `step` and `epoch` count from 1, and `grad_norm` is taken before clipping."""

    step: int
    epoch: int
    loss: float
    learning_rate: float
    grad_norm: float
    skipped: bool
    weight: float
    tokens: int
    seconds: float
    metrics: dict[str, float]


@dataclass
class Validation:
    """The means over the validation data after `step` steps, in `epoch` (from 1, or 0 before)."""

    step: int
    epoch: int
    metrics: dict[str, float]


@dataclass
class RunReport:
    """A run so far, earlier processes included. `history` and `checkpoints` cover this one."""

    steps: int = 0
    updates: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0
    epochs: int = 0
    seconds: float = 0.0
    last_loss: float = 0.0
    last_metrics: dict[str, float] = field(default_factory=dict)
    totals: Totals = field(default_factory=Totals)
    validations: list[Validation] = field(default_factory=list)
    best: Validation | None = None
    precision: str = "float32"  # of a CPU's products, which earlier releases did not record
    baseline: Validation | None = None  # before the first step; not one of `validations`
    baseline_size: list[int] = field(default_factory=list)  # its samples and its loss's weight
    owes_validation: bool = False  # one was interrupted, so a resume begins with it
    memory_choice: MemoryChoice | None = field(default=None, metadata=OMITEMPTY)
    estimate: RunEstimate | None = field(default=None, metadata=SKIP)  # of a dry run
    stopped: bool = field(default=False, metadata=SKIP)  # by a handler, a signal or `cancel`
    stopped_early: bool = field(default=False, metadata=SKIP)
    rank: int = field(default=0, metadata=SKIP)  # of this process, in a data-parallel run
    epochs_trained: float = field(default=0, metadata=SKIP)  # counts a begun epoch by its share
    peak_memory: int = field(default=0, metadata=SKIP)
    history: list[StepRecord] = field(default_factory=list, metadata=SKIP)
    checkpoints: list[Path] = field(default_factory=list, metadata=SKIP)
    last_checkpoint: Path | None = field(default=None, metadata=SKIP)

    @property
    def samples(self) -> int:
        """Items trained on."""
        return self.totals.samples

    @property
    def tokens(self) -> int:
        """Real tokens trained on, prompts included."""
        return self.totals.tokens

    @property
    def loss_tokens(self) -> int:
        """Tokens that were in the loss."""
        return round(self.totals.weight)

    @property
    def tokens_per_second(self) -> float:
        """Real tokens over the time in training steps, without validation and saving."""
        return self.tokens / self.seconds if self.seconds else 0.0

    @property
    def means(self) -> dict[str, float]:
        """The loss and each metric, as weighted means over the steps that were not skipped."""
        return self.totals.means()

    def add_step(self, record: StepRecord, totals: Totals) -> None:
        """Count one step."""
        self.history.append(record)
        self.steps, self.epochs = record.step, record.epoch
        if record.skipped:
            self.skipped += 1
            self.skipped_in_a_row += 1
            return
        self.skipped_in_a_row = 0
        self.seconds += record.seconds
        self.last_loss, self.last_metrics = record.loss, record.metrics
        self.totals.merge(totals)

    def add_validation(self, validation: Validation, monitor: str, maximise: bool) -> None:
        """Count one validation, which becomes `best` if its `monitor` figure beats the others."""
        self.validations.append(validation)
        sign = 1 if maximise else -1
        record = sign * self.best.metrics[monitor] if self.best else -math.inf
        if sign * validation.metrics[monitor] > record:
            self.best = validation

    def kept_validation(self, keep_best: bool) -> Validation | None:
        """The validation of the weights that a finished run ends with, if there was any."""
        last = self.validations[-1] if self.validations else None
        return self.best if keep_best and self.best else last

    def validations_since_best(self) -> int:
        """How many validations in a row have failed to improve."""
        best_step = self.best.step if self.best else 0
        return sum(validation.step > best_step for validation in self.validations)
