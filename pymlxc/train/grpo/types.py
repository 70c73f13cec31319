"""GRPO's settings, and what passes between the sampler, the rewards and the update."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pymlxc.common.checks import check_amount, check_count
from pymlxc.common.records import OMITEMPTY, SKIP
from pymlxc.train.loop.settings import RunSettings

DEFAULT_GROUP_SIZE = 4
DEFAULT_ADVANTAGE_EPSILON = 1e-8


@dataclass
class GRPOSample:
    """A prompt and what is known about its answer. `meta` holds a row's other columns.

    The model reads `ids` if they are set, else `messages` in its chat template, else `prompt`.
    `origin` is the sample's place in its file, for error messages.
    """

    prompt: str = ""
    reference_answer: str = field(default="", metadata=OMITEMPTY)
    expected_answer: str = field(default="", metadata=OMITEMPTY)
    reasoning: str = field(default="", metadata=OMITEMPTY)
    meta: dict[str, str] = field(default_factory=dict, metadata=OMITEMPTY)
    messages: list[dict[str, Any]] = field(default_factory=list, metadata=OMITEMPTY)
    tools: list[dict[str, Any]] = field(default_factory=list, metadata=OMITEMPTY)
    ids: list[int] = field(default_factory=list, metadata=OMITEMPTY)
    origin: str = field(default="", compare=False, repr=False, metadata=SKIP)


@dataclass
class GRPOReward:
    """One reward function's verdict. `score` is what counts; `weight` is only recorded."""

    name: str = ""
    score: float = 0.0
    weight: float = field(default=0.0, metadata=OMITEMPTY)
    detail: str = field(default="", metadata=OMITEMPTY)


@dataclass
class GRPORollout:
    """One completion. A sampler gives the fields up to `log_prob`, and the run fills the rest.

    The log-probabilities and `kl` are sums over the completion's tokens.
    """

    text: str = field(default="", metadata=OMITEMPTY)
    reasoning: str = field(default="", metadata=OMITEMPTY)
    answer: str = field(default="", metadata=OMITEMPTY)
    token_ids: list[int] = field(default_factory=list, metadata=OMITEMPTY)
    log_prob: float = field(default=0.0, metadata=OMITEMPTY)
    reference_log_prob: float = field(default=0.0, metadata=OMITEMPTY)
    reward: float = field(default=0.0, metadata=OMITEMPTY)
    reward_parts: list[GRPOReward] = field(default_factory=list, metadata=OMITEMPTY)
    advantage: float = field(default=0.0, metadata=OMITEMPTY)
    kl: float = field(default=0.0, metadata=OMITEMPTY)
    loss_contribution: float = field(default=0.0, metadata=OMITEMPTY)


@dataclass
class GRPORewardContext:
    """What a reward function judges: a rollout, its sample, and its index in the group."""

    sample: GRPOSample = field(default_factory=GRPOSample)
    rollout: GRPORollout = field(default_factory=GRPORollout)
    index: int = 0


GRPORewardFunc = Callable[[GRPORewardContext], GRPOReward | float]


@dataclass(kw_only=True)
class GRPOConfig(RunSettings):
    """`RunSettings`, with how completions are sampled, rewarded and learnt from.

    docs/grpo.md describes each field. With no `reward_funcs`, the reward is `contains_answer`.
    """

    group_size: int = DEFAULT_GROUP_SIZE
    kl_coefficient: float = 0.0
    advantage_epsilon: float = DEFAULT_ADVANTAGE_EPSILON
    max_samples: int = 0
    reward_funcs: list[GRPORewardFunc] = field(default_factory=list, metadata=SKIP)
    reward_weights: list[float] = field(default_factory=list, metadata=OMITEMPTY)
    batch_size: int = 1  # prompts, each with its group
    max_tokens: int = 64
    temperature: float = 1.0
    clip_epsilon: float = 0.2
    updates_per_step: int = 1
    chat: bool = False  # write plain prompts as a user's turn in the chat template

    def __post_init__(self) -> None:
        super().__post_init__()
        # Ported code leaves these at Go's zero to mean the default.
        self.group_size = self.group_size or DEFAULT_GROUP_SIZE
        self.advantage_epsilon = self.advantage_epsilon or DEFAULT_ADVANTAGE_EPSILON

    def check(self) -> None:
        """Raise if a setting is out of range."""
        super().check()
        check_count("max_samples", self.max_samples)
        for name in ("group_size", "batch_size", "max_tokens", "updates_per_step"):
            check_count(name, getattr(self, name), 1)
        for name in ("kl_coefficient", "advantage_epsilon", "temperature", "clip_epsilon"):
            check_amount(name, getattr(self, name))
        if self.temperature == 0:
            raise ValueError("temperature must be above 0, or a group's completions are all alike")
        functions, weights = self.reward_funcs, self.reward_weights
        if not isinstance(functions, list | tuple) or not all(map(callable, functions)):
            raise TypeError(f"reward_funcs must be a list of functions, got {functions!r:.60}")
        if weights and len(weights) != max(len(functions), 1):
            raise ValueError(f"{len(weights)} reward_weights for {len(functions)} reward_funcs")
        if not all(map(math.isfinite, weights)):
            raise ValueError(f"reward_weights must be finite, got {weights}")


@dataclass
class GRPORolloutRequest:
    """Asks a sampler for `group_size` completions of `sample`. Steps and epochs count from 1."""

    step: int = 0
    epoch: int = 0
    group_size: int = 0
    sample: GRPOSample = field(default_factory=GRPOSample)
    config: GRPOConfig = field(default_factory=GRPOConfig)


@dataclass
class GRPOUpdate:
    """One sample's scored group. `reward_std` is the population's."""

    step: int = 0
    epoch: int = 0
    sample: GRPOSample = field(default_factory=GRPOSample)
    rollouts: list[GRPORollout] = field(default_factory=list)
    reward_mean: float = 0.0
    reward_std: float = 0.0
    kl_mean: float = field(default=0.0, metadata=OMITEMPTY)
    loss: float = 0.0
    kl_coefficient: float = field(default=0.0, metadata=OMITEMPTY)

    @property
    def tied(self) -> bool:
        """Whether the rewards were all alike, so that the group teaches nothing."""
        return not any(rollout.advantage for rollout in self.rollouts)
