"""The distillation loss as an objective."""

from collections.abc import Sequence

from pymlxc import core as mx
from pymlxc.core import Array
from pymlxc.models.batch import TokenBatch, TokenRow
from pymlxc.models.decoder import Decoder
from pymlxc.nn.chunked import chunked_rows
from pymlxc.nn.loss import token_cross_entropy
from pymlxc.train.data.examples import micro_batch
from pymlxc.train.loop.objective import MicroBatch, Objective
from pymlxc.train.loop.splitting import Group
from pymlxc.train.methods.distill.settings import DistillLossKind, DistillSettings
from pymlxc.train.methods.distill.soft_loss import kl_and_entropy, log_probabilities, lumped
from pymlxc.train.methods.distill.teacher import Teacher

CACHE_HITS = "teacher_cache_hit_rate"


class DistillObjective(Objective[TokenRow]):
    """`(1 - w) * T^2 * soft loss + w * cross-entropy`, summed over the rows' targets.

    Logits exist for one chunk of target positions at a time. Validation uses the teacher's whole
    distribution even when training keeps only its top k.
    """

    method = "distillation"
    metrics = ("kl", "soft_cross_entropy", "teacher_entropy")
    tallies = (CACHE_HITS,)
    remembers = True

    def __init__(self, teacher: Teacher, student: Decoder, config: DistillSettings) -> None:
        self._teacher, self._student, self._config = teacher, student, config
        self.checkpoint = config.gradient_checkpointing
        self.pack_length = config.batch.pack_length()

    def groups(self, item: TokenRow, training: bool) -> Sequence[Group]:
        return [[item]]

    def stand_in(self, groups: Sequence[Group], training: bool) -> MicroBatch:
        return self.prepare([row for (row,) in groups], training, cached=False)

    def host_memory(self, targets: int, validation_targets: int) -> int:
        return self._teacher.cache_size(targets, validation_targets)

    def prepare(self, items: Sequence[TokenRow], training: bool, cached: bool = True) -> MicroBatch:
        micro = micro_batch(self._student, items, self.pack_length)
        assert micro.batch is not None
        size = micro.batch.positions.shape[0]
        micro.extras, hits = self._teacher.targets(items, size, not training, cached)
        if training:
            micro.tallies[CACHE_HITS] = (hits, len(items))
        return micro

    def loss(self, batch: TokenBatch, extras: list[Array]) -> list[Array]:
        hidden = self._student.hidden_states(batch, self.checkpoint)
        terms = chunked_rows(
            self._terms, [hidden, batch.targets, *extras], self._teacher.chunk_rows
        )
        sums = mx.sum(terms * mx.reshape(batch.weights, -1, 1), 0)
        loss, kl, entropy = sums[0], sums[1], sums[2]
        return [loss, kl, kl + entropy, entropy]

    def _terms(self, chunk: list[Array]) -> Array:
        """For each position of a chunk, [its loss, its KL, the teacher's entropy]."""
        hidden, labels, said, *top_ids = chunk
        config = self._config
        logits = self._student.logits(hidden)
        student = log_probabilities(logits, self._teacher.vocab, config.temperature)
        if top_ids:
            teacher, student = said, lumped(student, mx.stop_gradient(top_ids[0]))
        else:
            teacher = self._teacher.log_probabilities(said)
        kl, entropy = kl_and_entropy(mx.stop_gradient(teacher), student)
        soft = kl if config.loss == DistillLossKind.KL else kl + entropy
        loss = soft * ((1 - config.hard_label_weight) * config.temperature**2)
        if config.hard_label_weight:
            loss = loss + token_cross_entropy(logits, labels) * config.hard_label_weight
        return mx.stack([loss, kl, entropy], 1)
