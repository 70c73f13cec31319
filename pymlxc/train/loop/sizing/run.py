"""A run that is about to start, as the memory checks and the dry run see it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic

from pymlxc import core as mx
from pymlxc.common.sizes import size_in_bytes
from pymlxc.models.batch import Layout, bucket
from pymlxc.nn.joined import is_narrow
from pymlxc.train.loop.gradients import Gradients
from pymlxc.train.loop.objective import Item, MicroBatch, Objective, TrainingData
from pymlxc.train.loop.ranks import Ranks
from pymlxc.train.loop.settings import RunSettings
from pymlxc.train.loop.sizing.gauge import Gauge, ceiling
from pymlxc.train.loop.sizing.ladder import Ladder
from pymlxc.train.loop.sizing.room import Room, find_room
from pymlxc.train.loop.sizing.survey import Remaining, Survey, groups_of, survey
from pymlxc.tuning.trainable import Trainable


@dataclass
class Run(Generic[Item]):
    """`is_loaded` says that a checkpoint's arrays, AdamW's moments among them, are in memory."""

    trainable: Trainable
    objective: Objective[Item]
    data: TrainingData[Item]
    settings: RunSettings
    ranks: Ranks
    gradients: Gradients
    remaining: Remaining[Item]
    is_loaded: bool
    prepare: Callable[[Iterable[Sequence[Item]], bool], Iterator[MicroBatch]]
    check_cancel: Callable[[], None]

    def __post_init__(self) -> None:
        self.model, self.limit = self.trainable.model, size_in_bytes(self.settings.memory_limit)
        self.parameters = sum(param.size for param in self.trainable.values())

    @cached_property
    def training(self) -> Survey[Item]:
        return survey(self.remaining, self.objective, self.ranks, True)

    @cached_property
    def validation(self) -> Survey[Item]:
        batches = self.data.validation if self.remaining.steps else ()
        places = ((batches, at) for at in range(len(batches)))
        return survey(places, self.objective, self.ranks, False)

    @cached_property
    def gauge(self) -> Gauge:
        if self.data.validation or self.settings.checkpoint_dir:
            mx.eval(
                *self.trainable.values()
            )  # Both make the roundings of masters, which then stay.
        accumulates = self.settings.gradient_accumulation_steps > 1
        return Gauge(
            self.trainable,
            self.objective,
            self.gradients,
            self._coming(),
            accumulates,
            self.check_cancel,
        )

    def room(self) -> Room:
        """What the device and the limit leave for arrays."""
        # Later epochs find their rows in the objective's cache.
        found = self.training
        epochs = max(len(found.batches) / max(len(self.data.epoch(0)), 1), 1)
        cached = self.objective.host_memory(round(found.targets / epochs), self.validation.targets)
        return find_room(self.limit, cached)

    def ladder(self, training: bool) -> Ladder | None:
        """A new one, for the objective as it now checkpoints, or None if there are no rows."""
        heavy = (self.training if training else self.validation).heavy
        batches = [
            groups for items in heavy if (groups := groups_of(self.objective, items, training))
        ]
        return Ladder(self.gauge, batches, training, self.sampling(training)) if batches else None

    def sampling(self, training: bool) -> int:
        """What the objective takes beside its micro-batches. Validation's counts in both."""
        pairs = [(items, False) for items in self.validation.heavy]
        pairs += [(items, True) for items in self.training.heavy if training]
        return max((self.objective.device_memory(*pair) for pair in pairs), default=0)

    def at_rest(self) -> int:
        """The bytes in arrays between steps."""
        return mx.get_active_memory() + self._coming()

    def floor(self) -> int:
        """The peak of an update, which no smaller batch lowers."""
        copies = 3 if self.ranks.size > 1 else 1  # The ranks' sum is made in one message.
        # A GPU's update is plain ops, whose temporaries are of one run at a time.
        on_gpu = self.model.device == mx.DEVICE_GPU
        temporaries = 4 * max(run.size for run in self.gradients.masters.runs) if on_gpu else 0
        return self.at_rest() + 4 * (copies * self.parameters + temporaries)

    def surely_fits(self) -> bool:
        """Whether arithmetic alone shows it, without a look at the batches."""
        rows, length = self.data.extent
        if not rows or (self.objective.pack_length and self.model.layout is Layout.PADDED):
            return False
        on_host = self.objective.host_memory(2**40, 0)
        return self.bound(
            ceiling(self.model, rows * bucket(length), length), find_room(self.limit, on_host)
        )

    def bound(self, activations: int, room: Room) -> bool:
        """Whether these fit, with copies of the gradient, and of weights widened for use."""
        return self.floor() + 8 * self.parameters + self._widened + activations <= room.free

    @cached_property
    def _widened(self) -> int:
        sizes = [
            site.in_features
            * site.out_features
            * (site.weight.dim(0) if site.weight.ndim == 3 else 1)
            for site in self.model.sites().values()
        ]
        return 16 * max(sizes)

    def _coming(self) -> int:
        values = self.trainable.values()
        # Several passes keep the state from before the first, to go back to after an error.
        coming = 12 * self.parameters if self.objective.passes > 1 else 0
        if self.settings.keep_best:
            coming += sum(value.num_bytes() for value in values)
        if not self.is_loaded:
            # Until the first update, a float32 reference may share the parameters' memory.
            shared = (value for value in self.trainable.origin if not is_narrow(value))
            coming += 8 * self.parameters + sum(value.num_bytes() for value in shared)
        return coming
