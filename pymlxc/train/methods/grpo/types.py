"""What passes between the sampler, the rewards and the update."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pymlxc.common.records import OMITEMPTY, SKIP


@dataclass
class GRPOSample:
    """A prompt and what is known about its answer. `meta` holds a row's other columns.

    The model reads `ids` if they are set, else `messages` in its chat template, else `prompt`.
    `template` names a fixed chat template to use in place of the model's own, and `origin` is the
    sample's place in its file, for error messages.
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
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict, metadata=OMITEMPTY)
    template: str = field(default="", metadata=OMITEMPTY)
    # The row that it was read from, by which an earlier release's checkpoint recognises it.
    _fields: dict[str, Any] | None = field(default=None, compare=False, repr=False, metadata=SKIP)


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

    The log-probabilities and `kl` are sums over the completion's tokens. `reply` is the text after
    any thought; the built-in sampler fills it in.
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
    reply: str | None = field(default=None, compare=False, metadata=SKIP)


@dataclass
class GRPORewardContext:
    """What a reward function judges: a rollout, its sample, and its index in the group."""

    sample: GRPOSample = field(default_factory=GRPOSample)
    rollout: GRPORollout = field(default_factory=GRPORollout)
    index: int = 0


GRPORewardFunc = Callable[[GRPORewardContext], GRPOReward | float]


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
