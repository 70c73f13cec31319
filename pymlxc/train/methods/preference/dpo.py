"""Direct preference optimisation and its kin, as an objective over pairs of replies."""

from collections.abc import Sequence

import numpy as np

from pymlxc import core as mx
from pymlxc.core import Array
from pymlxc.models.batch import TokenBatch, TokenRow
from pymlxc.nn.loss import checked_losses
from pymlxc.train.data.examples import Example, micro_batch
from pymlxc.train.loop.objective import MicroBatch, TrainingData, function_name
from pymlxc.train.loop.ranks import Ranks
from pymlxc.train.loop.splitting import Group
from pymlxc.train.methods.preference.losses import (
    LOSSES,
    Replies,
    log_odds,
    log_ratio,
    log_sigmoid,
    mean_log_prob,
)
from pymlxc.train.methods.preference.scoring import (
    Label,
    PreferenceObjective,
    first_batches,
    reply_length,
    reply_start,
)
from pymlxc.train.methods.preference.settings import DPOSettings
from pymlxc.tuning.trainable import Trainable

_METRICS = (
    *("rewards/chosen", "rewards/rejected", "rewards/accuracies", "rewards/margins"),
    *("logps/chosen", "logps/rejected", "logits/chosen", "logits/rejected"),
    *("entropy", "mean_token_accuracy"),
)
_MORE_METRICS = {"orpo": ("nll_loss", "log_odds_ratio", "log_odds_chosen"), "simpo": ("nll_loss",)}


class DPOObjective(PreferenceObjective):
    """The sum of the pairs' losses. An example's rows are its chosen and its rejected one."""

    method = "DPO"
    shown = ("rewards/accuracies",)

    def __init__(
        self, trainable: Trainable, settings: DPOSettings, data: TrainingData[Example]
    ) -> None:
        super().__init__(trainable, settings)
        self._settings = settings
        self._name = settings.loss if isinstance(settings.loss, str) else ""
        self.metrics = _METRICS + _MORE_METRICS.get(self._name, ())
        if self._name and not LOSSES[self._name].has_reference:
            self.reference = ""
        self.calls_user = callable(settings.loss)
        data.identity["loss"] = self._name or function_name(settings.loss)
        for batch in first_batches(data):
            for example in batch:
                example.label.compared = example.rows

    def share(self, items: Sequence[Example], training: bool, ranks: Ranks) -> Sequence[Example]:
        if self.reference:
            self._look_up_reference(items, ranks)
        # The cross-entropy is a mean over the tokens of the whole micro-batch's chosen rows.
        rows = [row for item in items for row in (item.rows[0], *self._prompt(item))]
        for item in items:
            item.label.of_batch = sum(map(reply_length, rows)) / len(items)
        return ranks.share_of(items)

    def groups(self, item: Example, training: bool) -> Sequence[Group]:
        return [[*item.rows, *self._prompt(item)]]

    def stand_in(self, groups: Sequence[Group], training: bool) -> MicroBatch:
        label = Label(reference=np.zeros(2, np.float32), of_batch=1.0)
        return self._prepared([Example(rows[:2], label) for rows in groups], groups)

    def prepare(self, items: Sequence[Example], training: bool) -> MicroBatch:
        return self._prepared(
            items, [rows for item in items for rows in self.groups(item, training)]
        )

    def _prepared(self, items: Sequence[Example], groups: Sequence[Group]) -> MicroBatch:
        micro = micro_batch(self._decoder, list(map(Example, groups)), self.pack_length)
        lengths = np.array([list(map(reply_length, item.rows)) for item in items], np.float32)
        reference = [item.label.reference for item in items] if self.reference else 0 * lengths
        micro.weight, micro.tokens = len(items), self.tokens_in(items)
        micro.extras = [
            mx.array(values, mx.DTYPE_FLOAT32)
            for values in (np.array(reference), lengths, items[0].label.of_batch)
        ]
        chosen, rejected = lengths.sum(0).tolist()
        micro.counts = {
            "logits/chosen": chosen,
            "logits/rejected": rejected,
            "entropy": chosen + rejected,
            "mean_token_accuracy": chosen,
        }
        return micro

    def loss(self, batch: TokenBatch, extras: list[Array]) -> list[Array]:
        reference, lengths, tokens_a_pair = extras
        pairs, is_orpo = lengths.dim(0), self._name == "orpo"
        sums = self._row_sums(batch, pairs * (2 + is_orpo))
        log_probs, logits, entropy, correct = (values.reshape(pairs, -1) for values in sums)
        chosen, rejected = sides = [
            Replies(log_probs[:, side], reference[:, side], lengths[:, side]) for side in (0, 1)
        ]
        cross_entropy = -log_probs[:, ::2].sum(1) / tokens_a_pair
        losses = self._pair_losses(chosen, rejected)
        # Without a reference, TRL's rewards and log-probabilities are means over tokens.
        scores = [log_ratio(side) if self.reference else mean_log_prob(side) for side in sides]
        shown = [side.log_probs for side in sides] if self.reference else scores
        better, worse = (self._settings.beta * score for score in scores)
        odds = log_odds(chosen) - log_odds(rejected)
        figures = {
            "loss": losses + cross_entropy if is_orpo else losses,
            "rewards/chosen": better,
            "rewards/rejected": worse,
            "rewards/accuracies": (better > worse).astype(mx.DTYPE_FLOAT32),
            "rewards/margins": better - worse,
            "logps/chosen": shown[0],
            "logps/rejected": shown[1],
            "logits/chosen": logits[:, 0],
            "logits/rejected": logits[:, 1],
            "entropy": entropy[:, :2],
            "mean_token_accuracy": correct[:, 0],
            "nll_loss": cross_entropy,
            "log_odds_ratio": log_sigmoid(odds),
            "log_odds_chosen": odds,
        }
        return [
            figures["loss"].sum(),
            *(mx.stop_gradient(figures[name]).sum() for name in self.metrics),
        ]

    def _pair_losses(self, chosen: Replies, rejected: Replies) -> Array:
        loss = self._settings.loss
        if callable(loss):
            return checked_losses(loss(chosen, rejected), chosen.lengths.size, "pair")
        score, of_gap, _ = LOSSES[loss]
        return of_gap(score(chosen) - score(rejected), self._settings)

    def _prompt(self, item: Example) -> list[TokenRow]:
        """ORPO's cross-entropy covers the prompt too, which is then a third row."""
        if self._name != "orpo":
            return []
        ids = item.rows[0].ids[: reply_start(item.rows[0])]
        return [TokenRow(ids, (np.arange(len(ids)) > 0).astype(np.float32))]
