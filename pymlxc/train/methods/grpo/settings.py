"""The settings of GRPO."""

import math
from dataclasses import dataclass

from pymlxc.common.checks import NUMBER, POSITIVE_AMOUNT, POSITIVE_COUNT, list_of
from pymlxc.common.records import OMITEMPTY, SKIP
from pymlxc.common.settings import Setting
from pymlxc.train.loop.settings import RunSettings
from pymlxc.train.methods.grpo.types import GRPORewardFunc

_GROUP_SIZE = POSITIVE_COUNT._replace(
    expected="a whole number from 1 to 4,096",
    accepts=lambda size: 0 < size <= 4096,
    bound="positive and at most 4,096",
)


@dataclass(kw_only=True)
class GRPOSettings(RunSettings):
    """How completions are sampled, rewarded and learnt from. docs/grpo.md describes each field."""

    reward_funcs: list[GRPORewardFunc] = Setting(
        [], list_of("functions", callable), tags=SKIP
    ).means("the functions whose scores are added up; with none, `contains_answer`")
    reward_weights: list[float] = Setting(
        [],
        list_of("finite numbers", math.isfinite, item=NUMBER, bound="finite"),
        tags=OMITEMPTY,
        flag="--reward-weight",
    ).means("a factor for each reward, in the same order; with none, 1 for each")
    group_size: int = Setting(
        4, _GROUP_SIZE, flag="--group-size", zero_is_default=True, resume=True
    ).means("completions for each prompt, from 2 to 4,096")
    batch_size: int = Setting(
        1, POSITIVE_COUNT, flag="--batch-size", cli_default=4, resume=True
    ).means("prompts whose groups are decoded together")
    chat: bool = Setting(False, flag="--as-chat", resume=True).means(
        "write plain prompts as a user's turn in the chat template"
    )
    max_tokens: int = Setting(64, POSITIVE_COUNT, flag="--max-tokens", resume=True).means(
        "the longest completion"
    )
    temperature: float = Setting(1.0, POSITIVE_AMOUNT, flag="--temperature", resume=True).means(
        "for sampling and for the probabilities in the loss; no top-k or top-p is applied"
    )
    kl_coefficient: float = Setting(0.0, flag="--kl", resume=True).means(
        "the penalty for leaving the reference model"
    )
    clip_epsilon: float = Setting(0.2, flag="--clip", resume=True).means(
        "how far a probability ratio may move from 1"
    )
    updates_per_step: int = Setting(
        1, POSITIVE_COUNT, flag="--updates-per-step", resume=True
    ).means("optimiser updates from each step's groups; clipping acts from the second")
    advantage_epsilon: float = Setting(1e-8, zero_is_default=True, resume=True).means(
        "a group whose rewards spread less than this is tied"
    )
    max_samples: int = Setting(0).means("use only this many of the first rows; 0 uses all")

    def check(self) -> None:
        """Raise if a setting is out of range."""
        super().check()
        functions, weights = self.reward_funcs, self.reward_weights
        if weights and len(weights) != max(len(functions), 1):
            raise ValueError(f"{len(weights)} reward_weights for {len(functions)} reward_funcs")
