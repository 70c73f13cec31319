"""An epoch's batches, grouped into the windows that each make one step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic

from pymlxc.train.loop.objective import Item, TrainingData

Window = Sequence[Sequence[Item]]


@dataclass(frozen=True)
class Windows(Generic[Item]):
    """`size` batches to a step. An epoch's last step may have fewer."""

    data: TrainingData[Item]
    size: int

    def of(self, epoch: int) -> list[Window[Item]]:
        """The steps of one epoch."""
        batches = self.data.epoch(epoch)
        return [batches[at : at + self.size] for at in range(0, len(batches), self.size)]

    def count(self, epochs: int) -> int:
        """How many steps the first `epochs` epochs have."""
        # With early stopping, `epochs` may be far more than will ever be trained.
        if self.data.epochs_alike:
            return epochs * len(self.of(0))
        return sum(len(self.of(epoch)) for epoch in range(epochs))
