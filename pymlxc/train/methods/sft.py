"""Supervised fine-tuning: the cross-entropy of each next token."""

from collections.abc import Sequence

from pymlxc.core import Array
from pymlxc.models.batch import TokenBatch, TokenRow
from pymlxc.models.decoder import Decoder
from pymlxc.nn.loss import TokenLoss, linear_token_loss, weighted_sum
from pymlxc.train.data.examples import micro_batch
from pymlxc.train.data.settings import DatasetBatchConfig
from pymlxc.train.loop.objective import MicroBatch, Objective
from pymlxc.train.loop.settings import RunSettings
from pymlxc.train.loop.splitting import Group


class NextTokenObjective(Objective[TokenRow]):
    """The summed cross-entropy of each row's targets, or their `token_loss`."""

    is_independent = True

    def __init__(
        self,
        decoder: Decoder,
        settings: RunSettings,
        batching: DatasetBatchConfig,
        token_loss: TokenLoss | None = None,
    ) -> None:
        self._decoder, self._token_loss = decoder, token_loss
        self.calls_user = token_loss is not None
        self.checkpoint = settings.gradient_checkpointing
        self.pack_length = batching.pack_length()

    def groups(self, item: TokenRow, training: bool) -> Sequence[Group]:
        return [[item]]

    def stand_in(self, groups: Sequence[Group], training: bool) -> MicroBatch:
        return self.prepare([row for (row,) in groups], training)

    def prepare(self, items: Sequence[TokenRow], training: bool) -> MicroBatch:
        return micro_batch(self._decoder, items, self.pack_length)

    def loss(self, batch: TokenBatch, extras: list[Array]) -> list[Array]:
        decoder = self._decoder
        if self._token_loss is None:
            return [decoder.loss_sum(batch, self.checkpoint)]
        hidden = decoder.hidden_states(batch, self.checkpoint)
        losses = linear_token_loss(
            self._token_loss, hidden, decoder.head, batch.targets, decoder.logit_softcap
        )
        return [weighted_sum(losses, batch.weights)]
