"""What a method of training supplies to the trainer: a loss, and the data to take it over."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from pymlxc.core import Array
from pymlxc.models.batch import TokenBatch
from pymlxc.train.loop.ranks import Ranks
from pymlxc.train.loop.splitting import Group, Splitter
from pymlxc.tuning.trainable import Reference

Item = TypeVar("Item")
#: From a saved identity and the current one, the saved entries that are now written otherwise.
Migration = Callable[[Mapping[str, Any], Mapping[str, Any]], dict[str, Any]]


@dataclass
class MicroBatch:
    """The input of one gradient call, and its counts.

    `weight` is what the loss sum is divided by, usually the number of tokens in the loss.
    `tokens` counts every real token, for the speed figure. `tallies` holds a (sum, count) pair
    for each of the objective's `tallies`. With `batch=None` only the counts are taken.
    `counts` has the divisor of each of the objective's `metrics` that is not over the weight.
    `observe` receives any arrays that `loss` returns after its sums, once they are evaluated.
    A later part of a split batch `continues` it, and under dropout each part has its `places`.
    """

    batch: TokenBatch | None
    weight: float
    tokens: int
    samples: int
    extras: list[Array] = field(default_factory=list)
    tallies: dict[str, tuple[float, float]] = field(default_factory=dict)
    observe: Callable[[list[Array]], object] | None = None
    counts: dict[str, float] = field(default_factory=dict)
    continues: bool = False
    places: Array | None = None


class Objective(ABC, Generic[Item]):
    """A loss over items, such as token rows or prompts."""

    #: What checkpoints and messages call this kind of training.
    method: str = "supervised fine-tuning"
    #: Names of the sums that `loss` returns after the loss. Each is reported over the weight.
    metrics: tuple[str, ...] = ()
    #: Names of the means that `prepare` counts on the host.
    tallies: tuple[str, ...] = ()
    #: Optimiser updates made from each prepared step.
    passes: int = 1
    #: The validation figure that keep-best and early stopping follow, and its direction.
    monitor: str = "loss"
    maximise: bool = False
    #: More figures that a validation's line shows, after that one and the loss.
    shown: tuple[str, ...] = ()
    #: What `Trainable.reference()` gives: "base" switches any adapter off, and "start" is the
    #: model as the run began, also after a resume.
    reference: Reference = ""
    #: Whether `loss` recomputes its layers, and how batches are split. A memory limit sets both.
    checkpoint: bool = False
    splitter = Splitter()
    #: The length up to which `prepare` packs rows, and the flags that would shorten them.
    pack_length: int = 0
    length_flags: str = "--max-seq-len"
    #: Whether an item is quicker to prepare the second time.
    remembers: bool = False
    #: Whether `prepare` reads no weight and changes nothing, so that it may run a step early.
    is_independent: bool = False
    #: Whether `loss` calls a function of the user's, which validation must then call each time.
    calls_user: bool = False

    def share(self, items: Sequence[Item], training: bool, ranks: Ranks) -> Sequence[Item]:
        """This rank's part of a micro-batch, for `prepare`.

        Every rank calls it with the same items and random stream, so work on the whole goes here.
        """
        return ranks.share_of(items)

    @abstractmethod
    def prepare(self, items: Sequence[Item], training: bool) -> MicroBatch:
        """Make the arrays for some items. No gradient is taken, and dropout is off.

        Keyless random draws come from a stream that depends on the seed and the step alone.
        """

    @abstractmethod
    def loss(self, batch: TokenBatch, extras: list[Array]) -> list[Array]:
        """The scalar loss sum, one scalar sum for each of `metrics`, and any arrays to observe.

        The trained parameters are already in the model. This is compiled on a GPU, so anything
        that changes between calls has to arrive in `batch` or `extras`.
        """

    # For dry runs and memory limits, which need the first two.

    def groups(self, item: Item, training: bool) -> Sequence[Group]:
        """The rows that `prepare` makes of an item, or the longest that it could make."""
        return ()

    def stand_in(self, groups: Sequence[Group], training: bool) -> MicroBatch:
        """What takes as much memory as `prepare` would for these rows, and leaves no trace."""
        raise NotImplementedError

    def micro_batches(self, items: Sequence[Item], training: bool) -> Iterable[MicroBatch]:
        """`prepare`, in parts if the splitter asks. Only draws made in this call are seeded."""
        groups_of = partial(self.groups, training=training)
        return self.splitter.split(items, groups_of, partial(self.prepare, training=training))

    def tokens_in(self, items: Sequence[Item]) -> int:
        """The `tokens` of these items' micro-batch."""
        groups = (group for item in items for group in self.groups(item, True))
        return sum(len(row.ids) - 1 for group in groups for row in group)

    def device_memory(self, items: Sequence[Item], training: bool) -> int:
        """The bytes of arrays that preparing a batch takes, beyond those of `stand_in`."""
        return 0

    def host_memory(self, targets: int, validation_targets: int) -> int:
        """The bytes that it comes to keep outside MLX for so many targets."""
        return 0


class Extent(NamedTuple):
    """No batch is larger than so many sequences of this length. Zeros say that it is not known."""

    rows: int = 0
    length: int = 0


@dataclass
class TrainingData(Generic[Item]):
    """The items of a run, grouped into micro-batches.

    `epoch(i)` must give the same micro-batches whenever it is asked for epoch `i` (from 0).
    `identity` holds JSON values for all else that shapes the run, such as a hash of the rows and
    the objective's settings. A resume is refused, naming the key, if one of them has changed.
    `epochs_alike` says that every epoch has as many micro-batches as the first.
    `chat_formats` names the fixed templates that its chats are in, with "" for the tokenizer's own.
    """

    epoch: Callable[[int], Sequence[Sequence[Item]]]
    identity: dict[str, object]
    validation: Sequence[Sequence[Item]] = ()
    epochs_alike: bool = False
    chat_formats: Sequence[str] = ()
    migrations: list[Migration] = field(default_factory=list)
    extent: Extent = field(default_factory=Extent)


def function_name(function: object) -> str:
    """What messages and checkpoints call a function of the user's."""
    return getattr(function, "__name__", type(function).__name__)
