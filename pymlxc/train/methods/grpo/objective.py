"""GRPO as an objective: sample, score, then learn from the advantages."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from numpy.typing import NDArray

from pymlxc import core as mx
from pymlxc.core import Array
from pymlxc.generation.footprint import sampling_memory
from pymlxc.models.batch import TokenBatch, TokenRow
from pymlxc.train.loop.objective import MicroBatch, Objective
from pymlxc.train.loop.ranks import Ranks
from pymlxc.train.loop.splitting import Group, Splitter
from pymlxc.train.methods.grpo.loss import batch_log_probs, token_terms
from pymlxc.train.methods.grpo.rewards import describe, score_group
from pymlxc.train.methods.grpo.sampler import Prompt, Sampler
from pymlxc.train.methods.grpo.settings import GRPOSettings
from pymlxc.train.methods.grpo.types import GRPORollout, GRPOSample, GRPOUpdate
from pymlxc.tuning.trainable import Trainable

TALLIES = ("reward", "reward_std", "completion_length", "tied_share")


@dataclass
class _Completion:
    """A group's rollouts with the same tokens and advantage, which need only one forward pass."""

    prompt: list[int]
    rollouts: list[GRPORollout] = field(default_factory=list)

    @property
    def length(self) -> int:
        return len(self.rollouts[0].token_ids)

    def row(self) -> TokenRow:
        ids = np.array([*self.prompt, *self.rollouts[0].token_ids], np.int32)
        weights = np.zeros(len(ids), np.float32)
        weights[len(self.prompt) :] = len(self.rollouts)
        return TokenRow(ids, weights)


class GRPOObjective(Objective[Prompt]):
    """The clipped surrogate plus the KL penalty, summed over completion tokens.

    In training, `rollouts` may replace the sampler, and `on_groups` sees each batch's groups.
    """

    method = "GRPO"
    metrics = ("kl", "clipped_share")
    tallies = TALLIES
    monitor = "reward"
    maximise = True
    reference = "base"
    length_flags = "--max-tokens or --group-size"

    def __init__(
        self,
        trainable: Trainable,
        config: GRPOSettings,
        rollouts: Callable[[GRPOSample], Sequence[GRPORollout]] | None = None,
        on_groups: Callable[[list[GRPOUpdate]], object] = lambda groups: None,
    ) -> None:
        self.passes, self.checkpoint = config.updates_per_step, config.gradient_checkpointing
        self._trainable, self._decoder, self._config = trainable, trainable.model, config
        self._sampler = Sampler(trainable.model, config)
        self._rollouts, self._on_groups = rollouts, on_groups

    def share(self, items: Sequence[Prompt], training: bool, ranks: Ranks) -> Sequence[Prompt]:
        if training and ranks.size > 1 and self._rollouts is None:
            return self._sampler.share(items, ranks)
        return ranks.share_of(items)

    def groups(self, item: Prompt, training: bool) -> Sequence[Group]:
        """Completions are not known yet, so these have the full length, and all differ."""
        vocab, length = self._decoder.config.vocab_size, self._config.max_tokens
        rollouts = (
            GRPORollout(token_ids=[member % vocab] * length)
            for member in range(self._config.group_size if training else 0)
        )
        return [[_Completion(item.ids, [rollout]).row()] for rollout in rollouts]

    def stand_in(self, groups: Sequence[Group], training: bool) -> MicroBatch:
        batch = self._decoder.make_batch([row for (row,) in groups])
        return MicroBatch(batch, 1.0, 0, 0, self._constants(batch, np.zeros(0)))

    def device_memory(self, items: Sequence[Prompt], training: bool) -> int:
        if training and self._rollouts is not None:
            return 0
        rows = len(items) * (self._config.group_size if training else 1)
        lengths = [len(item.ids) for item in items]
        return sampling_memory(self._decoder, lengths, rows, self._config.max_tokens)

    def prepare(self, items: Sequence[Prompt], training: bool) -> MicroBatch:
        (micro,) = self._sampled(items, training, Splitter())
        return micro

    def micro_batches(self, items: Sequence[Prompt], training: bool) -> Iterable[MicroBatch]:
        return self._sampled(items, training, self.splitter)

    def _sampled(
        self, items: Sequence[Prompt], training: bool, splitter: Splitter
    ) -> Iterable[MicroBatch]:
        """The batch is sampled whole, as its draws depend on that. Its completions may be split."""
        if training and self._rollouts is not None:
            groups = [score_group(p.sample, self._rollouts(p.sample), self._config) for p in items]
        else:
            groups = self._sampler.scored(items, greedy=not training)
        tallies = tally(groups)
        if not training:
            scores = {name: tallies[name] for name in ("reward", "completion_length")}
            return [MicroBatch(None, 0.0, 0, len(items), tallies=scores)]
        self._on_groups(groups)
        completions = [c for pair in zip(items, groups, strict=True) for c in _distinct(*pair)]

        def prepare(part: Sequence[_Completion]) -> MicroBatch:
            batch = self._decoder.make_batch([c.row() for c in part])
            advantages = np.repeat(
                [c.rollouts[0].advantage for c in part], [c.length for c in part]
            )
            extras, is_first = self._constants(batch, advantages), part[0] is completions[0]
            return MicroBatch(
                batch,
                weight=sum(c.length * len(c.rollouts) for c in part),
                tokens=sum((len(c.prompt) + c.length - 1) * len(c.rollouts) for c in part),
                samples=len(items) if is_first else 0,
                extras=extras,
                tallies=tallies if is_first else {},
                observe=partial(_write_back, groups, part, extras[1]),
            )

        return splitter.split(completions, lambda completion: [[completion.row()]], prepare)

    def loss(self, batch: TokenBatch, extras: list[Array]) -> list[Array]:
        config = self._config
        advantages, reference, *at_sampling = extras
        log_probs = batch_log_probs(self._decoder, batch, config.temperature, self.checkpoint)
        # With one update for each step, the policy that sampled is this one: the ratio is 1.
        old = at_sampling[0] if at_sampling else mx.stop_gradient(log_probs)
        terms = token_terms(
            log_probs, old, reference, advantages, config.clip_epsilon, config.kl_coefficient
        )
        sums = [(term * batch.weights).sum() for term in terms]
        return [*sums, log_probs, terms.kl, terms.loss]

    def _constants(self, batch: TokenBatch, filled: NDArray[np.float64]) -> list[Array]:
        """Each [N]: advantages, the reference's log-probabilities, and ours if updates repeat."""
        advantages = np.zeros(batch.targets.shape[0], np.float32)
        advantages[: len(filled)] = filled
        log_probs = partial(batch_log_probs, self._decoder, batch, self._config.temperature)
        with self._trainable.reference():
            constants = [mx.from_numpy(advantages), log_probs()]
            mx.eval(*constants)
        if self.passes > 1:
            constants.append(log_probs())
            mx.eval(*constants)
        return constants


def tally(groups: Sequence[GRPOUpdate]) -> dict[str, tuple[float, float]]:
    """The (sum, count) of each of `TALLIES`."""
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    return {
        "reward": (sum(rollout.reward for rollout in rollouts), len(rollouts)),
        "reward_std": (sum(group.reward_std for group in groups), len(groups)),
        "completion_length": (sum(len(rollout.token_ids) for rollout in rollouts), len(rollouts)),
        "tied_share": (sum(group.tied for group in groups), len(groups)),
    }


def _distinct(prompt: Prompt, group: GRPOUpdate) -> list[_Completion]:
    found: dict[tuple[float, ...], _Completion] = {}
    for rollout in group.rollouts:
        if not len(rollout.token_ids):
            raise ValueError(f"a rollout of {describe(prompt.sample)} has no token_ids to train on")
        key = (rollout.advantage, *rollout.token_ids)
        found.setdefault(key, _Completion(prompt.ids)).rollouts.append(rollout)
    return list(found.values())


def _write_back(
    groups: list[GRPOUpdate],
    completions: Sequence[_Completion],
    reference: Array,
    arrays: list[Array],
) -> None:
    """Give each rollout and group its part of the per-token figures."""
    columns = np.stack([array.numpy() for array in (reference, *arrays)]).astype(np.float64)
    start = 0
    for completion in completions:
        sums = columns[:, start : start + completion.length].sum(axis=1).tolist()
        start += completion.length
        for each in completion.rollouts:
            each.reference_log_prob, each.log_prob, each.kl, each.loss_contribution = sums
    for group in groups:
        tokens = sum(len(rollout.token_ids) for rollout in group.rollouts)
        group.kl_mean = sum(rollout.kl for rollout in group.rollouts) / tokens
        group.loss = sum(rollout.loss_contribution for rollout in group.rollouts) / tokens
