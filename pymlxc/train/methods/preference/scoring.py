"""What DPO and KTO share: each row's figures, and the reference's log-probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pymlxc import core as mx
from pymlxc.core import Array
from pymlxc.models.batch import TokenBatch, TokenRow
from pymlxc.nn.loss import linear_token_figures
from pymlxc.train.data.examples import Example
from pymlxc.train.loop.objective import Objective, TrainingData
from pymlxc.train.loop.ranks import Ranks
from pymlxc.train.methods.preference.settings import PreferenceSettings
from pymlxc.tuning.trainable import Reference, Trainable


@dataclass(eq=False)
class Label:
    """What is known of an example beside its rows."""

    good: bool = True  # in KTO
    compared: Sequence[TokenRow] = ()  # the rows that the reference scores
    first_batch: Sequence[Example] = ()
    reference: NDArray[np.float32] | None = None  # for each of `compared`
    #: A figure of the whole batch that it is now in, of which a micro-batch may be only a part.
    of_batch: float = 0.0
    sides: tuple[int, int] = (1, 0)  # in KTO, the good and the bad replies in that batch


class RowSums(NamedTuple):
    """Sums over each row's targets, each [rows]. Only the first has a gradient."""

    log_probs: Array
    logits: Array
    entropy: Array
    correct: Array


def first_batches(data: TrainingData[Example]) -> list[Sequence[Example]]:
    """The batches in which the examples are first met. Each example is told its own."""
    batches = [*data.epoch(0), *data.validation]
    for batch in batches:
        for example in batch:
            example.label.first_batch = batch
    return batches


class PreferenceObjective(Objective[Example]):
    """A loss on the log-probabilities of whole replies."""

    reference: Reference = "start"
    remembers = True

    def __init__(self, trainable: Trainable, settings: PreferenceSettings) -> None:
        self._trainable, self._decoder = trainable, trainable.model
        self.checkpoint = settings.gradient_checkpointing
        self.pack_length = settings.batch.pack_length()

    def tokens_in(self, items: Sequence[Example]) -> int:
        return sum(len(row.ids) for item in items for row in item.rows)

    def _row_sums(self, batch: TokenBatch, count: int) -> RowSums:
        decoder = self._decoder
        hidden = decoder.hidden_states(batch, self.checkpoint)
        losses, *figures = linear_token_figures(
            hidden, decoder.head, batch.targets, decoder.logit_softcap
        )
        return RowSums(*(batch.row_sums(values, count) for values in (-losses, *figures)))

    def _look_up_reference(self, items: Sequence[Example], ranks: Ranks) -> None:
        """Have the reference score the items that it has not scored yet.

        A row's last bits depend on its neighbours. Scored in its first batch, it gets the same
        ones in a run that resumes later with nothing remembered.
        """
        for item in items:
            if item.label.reference is None:
                labels = [example.label for example in item.label.first_batch]
                with self._trainable.reference():
                    values = self._log_probs([label.compared for label in labels], ranks)
                for label, own in zip(labels, values, strict=True):
                    label.reference = own

    def _log_probs(self, rows: Sequence[Sequence[TokenRow]], ranks: Ranks) -> NDArray[np.float32]:
        """[examples, rows of each], with no gradient. Each rank computes its share."""
        values = self._scored(rows, list(ranks.share_of(range(len(rows)))))
        return np.array(ranks.sum_arrays([mx.from_numpy(values)])[0].numpy(), np.float32)

    def _scored(
        self, rows: Sequence[Sequence[TokenRow]], mine: Sequence[int]
    ) -> NDArray[np.float32]:
        values = np.zeros((len(rows), len(rows[0])), np.float32)
        for part in self.splitter.parts(mine, lambda at: [rows[at]]):
            flat = [row for at in part for row in rows[at]]
            if any(row.weights.any() for row in flat):
                batch = self._decoder.make_batch(flat, self.pack_length, by_row=True)
                found = self._decoder.row_log_probs(batch, len(flat)).numpy()
                values[list(part)] = found.reshape(len(part), -1)
        return values


def reply_length(row: TokenRow) -> float:
    return float(row.weights.sum())


def reply_start(row: TokenRow) -> int:
    """The place of the row's first target."""
    return int(np.flatnonzero(row.weights)[0])
