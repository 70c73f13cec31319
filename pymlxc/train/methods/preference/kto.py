"""Kahneman-Tversky optimisation (Ethayarajh and others, 2024), on replies marked good or bad."""

from collections.abc import Sequence

import numpy as np

from pymlxc import core as mx
from pymlxc.core import Array
from pymlxc.models.batch import TokenBatch, TokenRow
from pymlxc.train.data.examples import Example, micro_batch
from pymlxc.train.data.feed import length_limit
from pymlxc.train.loop.objective import MicroBatch, TrainingData
from pymlxc.train.loop.ranks import Ranks
from pymlxc.train.loop.splitting import Group
from pymlxc.train.methods.preference.scoring import (
    Label,
    PreferenceObjective,
    first_batches,
    reply_length,
    reply_start,
)
from pymlxc.train.methods.preference.settings import KTOSettings
from pymlxc.tuning.trainable import Trainable


class KTOObjective(PreferenceObjective):
    """The sum of the rows' losses, measured from an estimate of the KL from the reference.

    That estimate is made on each prompt with another's reply: that of the example before it in its
    first batch. The partners stay, so that the reference scores them only once.
    """

    method = "KTO"
    metrics = (
        *("rewards/chosen", "rewards/rejected", "rewards/margins"),
        *("logps/chosen", "logps/rejected", "logits/chosen", "logits/rejected"),
        *("kl", "entropy"),
    )

    def __init__(
        self, trainable: Trainable, settings: KTOSettings, data: TrainingData[Example]
    ) -> None:
        super().__init__(trainable, settings)
        self._settings = settings
        limit = length_limit([self._decoder], settings.batch)
        for batch in first_batches(data):
            for example, before in zip(batch, [batch[-1], *batch], strict=False):
                (row,), (other,) = example.rows, before.rows
                example.label.compared = (row, _mismatched(row, other, limit))

    def share(self, items: Sequence[Example], training: bool, ranks: Ranks) -> Sequence[Example]:
        self._look_up_reference(items, ranks)
        now = self._log_probs([item.label.compared[1:] for item in items], ranks)[:, 0]
        kl = np.mean(now - [item.label.reference[1] for item in items])
        good = sum(item.label.good for item in items)
        for item in items:
            item.label.of_batch, item.label.sides = max(float(kl), 0.0), (good, len(items) - good)
        return ranks.share_of(items)

    def groups(self, item: Example, training: bool) -> Sequence[Group]:
        return [item.rows]

    def stand_in(self, groups: Sequence[Group], training: bool) -> MicroBatch:
        # The reference scores twice the rows at once, which may outweigh checkpointed training.
        rows = [row for (row,) in groups]
        pairs = zip(rows, [rows[-1], *rows], strict=False)
        self._scored([(row, _mismatched(row, other, 0)) for row, other in pairs], range(len(rows)))
        label = Label(reference=np.zeros(2, np.float32))
        return self.prepare([Example(own, label) for own in groups], training)

    def prepare(self, items: Sequence[Example], training: bool) -> MicroBatch:
        micro = micro_batch(self._decoder, items, self.pack_length)
        good = np.array([item.label.good for item in items])
        lengths = np.array([reply_length(item.rows[0]) for item in items])
        reference = np.array([item.label.reference[0] for item in items])
        micro.weight, micro.tokens = len(items), self.tokens_in(items)
        kl, sides = items[0].label.of_batch, items[0].label.sides
        micro.extras = [mx.array(v, mx.DTYPE_FLOAT32) for v in (reference, good, kl, sides)]
        # The margin is that of the whole batch, to which each of its parts adds a share.
        counts = {"entropy": lengths.sum(), "rewards/margins": all(sides) * len(items) / sum(sides)}
        for side, own in (("chosen", good), ("rejected", ~good)):
            counts |= dict.fromkeys((f"rewards/{side}", f"logps/{side}"), own.sum())
            counts[f"logits/{side}"] = lengths[own].sum()
        micro.counts = {name: float(count) for name, count in counts.items()}
        return micro

    def loss(self, batch: TokenBatch, extras: list[Array]) -> list[Array]:
        (reference, good, kl, sides), settings = extras, self._settings
        sums, bad = self._row_sums(batch, good.size), 1 - good
        rewards = settings.beta * (sums.log_probs - reference)
        weights = good * settings.desirable_weight + bad * settings.undesirable_weight
        loss = (weights * mx.sigmoid((bad - good) * (rewards - settings.beta * kl))).sum()
        figures = {"kl": kl * good.size, "entropy": sums.entropy.sum()}
        for name, values in (
            ("rewards", rewards),
            ("logps", sums.log_probs),
            ("logits", sums.logits),
        ):
            figures[f"{name}/chosen"] = (values * good).sum()
            figures[f"{name}/rejected"] = (values * bad).sum()
        margin = figures["rewards/chosen"] / sides[0] - figures["rewards/rejected"] / sides[1]
        figures["rewards/margins"] = mx.where(sides[0] * sides[1] > 0, margin, 0.0)
        return [loss, *(mx.stop_gradient(figures[name]) for name in self.metrics)]


def _mismatched(row: TokenRow, other: TokenRow, limit: int) -> TokenRow:
    """The prompt of `row` with the reply of `other`."""
    prompt, reply = slice(reply_start(row)), slice(reply_start(other), None)
    kept = slice(limit + 1 if limit else None)
    return TokenRow(
        np.concatenate([row.ids[prompt], other.ids[reply]])[kept],
        np.concatenate([row.weights[prompt], other.weights[reply]])[kept],
    )
