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
from pymlxc.train.methods.preference.scoring import (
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
        for item in items:
            item.label.of_batch = max(float(kl), 0.0)
        return ranks.share_of(items)

    def prepare(self, items: Sequence[Example], training: bool) -> MicroBatch:
        micro = micro_batch(self._decoder, items, self._pack_length)
        good = np.array([item.label.good for item in items])
        lengths = np.array([reply_length(item.rows[0]) for item in items])
        reference = np.array([item.label.reference[0] for item in items])
        micro.weight, micro.tokens = len(items), micro.tokens + len(items)
        micro.extras = [
            mx.array(v, mx.DTYPE_FLOAT32) for v in (reference, good, items[0].label.of_batch)
        ]
        counts = {"entropy": lengths.sum(), "rewards/margins": 0 < good.mean() < 1}
        for side, own in (("chosen", good), ("rejected", ~good)):
            counts |= dict.fromkeys((f"rewards/{side}", f"logps/{side}"), own.sum())
            counts[f"logits/{side}"] = lengths[own].sum()
        micro.counts = {name: float(count) for name, count in counts.items()}
        return micro

    def loss(self, batch: TokenBatch, extras: list[Array]) -> list[Array]:
        (reference, good, kl), settings = extras, self._settings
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
        margin = figures["rewards/chosen"] / good.sum() - figures["rewards/rejected"] / bad.sum()
        figures["rewards/margins"] = mx.where(good.sum() * bad.sum() > 0, margin, 0.0)
        return [loss, *(mx.stop_gradient(figures[name]) for name in self.metrics)]


def _mismatched(row: TokenRow, other: TokenRow, limit: int) -> TokenRow:
    """The prompt of `row` with the reply of `other`."""
    prompt, reply = slice(reply_start(row)), slice(reply_start(other), None)
    kept = slice(limit + 1 if limit else None)
    return TokenRow(
        np.concatenate([row.ids[prompt], other.ids[reply]])[kept],
        np.concatenate([row.weights[prompt], other.weights[reply]])[kept],
    )
