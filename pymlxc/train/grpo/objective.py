"""GRPO as an objective of the LoRA trainer: sample, score, then learn from the advantages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from pymlxc import core as mx
from pymlxc.core import Array
from pymlxc.models.batch import TokenBatch, TokenRow, make_batch
from pymlxc.models.decoder import Decoder
from pymlxc.train.grpo.loss import batch_log_probs, token_terms
from pymlxc.train.grpo.rewards import describe
from pymlxc.train.grpo.sampler import Prompt
from pymlxc.train.grpo.types import GRPOConfig, GRPORollout, GRPOUpdate
from pymlxc.train.loop.objective import MicroBatch, Objective

#: Gives the scored group of each prompt, for training or for validation.
GroupSource = Callable[[Sequence[Prompt], bool], list[GRPOUpdate]]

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
    """The clipped surrogate plus the KL penalty, summed over completion tokens."""

    method = "GRPO"
    metrics = ("kl", "clipped_share")
    tallies = TALLIES
    monitor = "reward"
    maximise = True

    def __init__(self, decoder: Decoder, config: GRPOConfig, groups: GroupSource) -> None:
        self.passes = config.updates_per_step
        self._decoder = decoder
        self._config = config
        self._groups = groups

    def prepare(self, items: Sequence[Prompt], training: bool) -> MicroBatch:
        groups = self._groups(items, training)
        tallies = tally(groups)
        if not training:
            scores = {name: tallies[name] for name in ("reward", "completion_length")}
            return MicroBatch(None, 0.0, 0, len(items), tallies=scores)
        completions = [c for pair in zip(items, groups, strict=True) for c in _distinct(*pair)]
        batch = make_batch([c.row() for c in completions], self._decoder.config.vocab_size)
        extras = self._constants(batch, completions)
        return MicroBatch(
            batch,
            weight=tallies["completion_length"][0],
            tokens=sum((len(c.prompt) + c.length - 1) * len(c.rollouts) for c in completions),
            samples=len(items),
            extras=extras,
            tallies=tallies,
            observe=partial(_write_back, groups, completions, extras[1]),
        )

    def loss(self, batch: TokenBatch, extras: list[Array]) -> list[Array]:
        config = self._config
        advantages, reference, *at_sampling = extras
        log_probs = batch_log_probs(
            self._decoder, batch, config.temperature, config.gradient_checkpointing
        )
        # With one update for each step, the policy that sampled is this one: the ratio is 1.
        old = at_sampling[0] if at_sampling else mx.stop_gradient(log_probs)
        terms = token_terms(
            log_probs, old, reference, advantages, config.clip_epsilon, config.kl_coefficient
        )
        sums = [(term * batch.weights).sum() for term in terms]
        return [*sums, log_probs, terms.kl, terms.loss]

    def _constants(self, batch: TokenBatch, completions: list[_Completion]) -> list[Array]:
        """Each [N]: advantages, the reference's log-probabilities, and ours if updates repeat."""
        advantages = np.zeros(batch.targets.shape[0], np.float32)
        filled = np.repeat(
            [c.rollouts[0].advantage for c in completions], [c.length for c in completions]
        )
        advantages[: len(filled)] = filled
        log_probs = partial(batch_log_probs, self._decoder, batch, self._config.temperature)
        assert self._decoder.adapter is not None
        with self._decoder.adapter.disabled():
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
    groups: list[GRPOUpdate], completions: list[_Completion], reference: Array, arrays: list[Array]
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
