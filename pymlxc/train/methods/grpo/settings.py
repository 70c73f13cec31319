"""The settings of GRPO."""

import math
from dataclasses import dataclass

from pymlxc.common.checks import NUMBER, POSITIVE_AMOUNT, POSITIVE_COUNT, list_of
from pymlxc.common.records import OMITEMPTY, SKIP
from pymlxc.common.settings import setting
from pymlxc.train.loop.settings import RunSettings
from pymlxc.train.methods.grpo.types import GRPORewardFunc


@dataclass(kw_only=True)
class GRPOSettings(RunSettings):
    """How completions are sampled, rewarded and learnt from. docs/grpo.md describes each field."""

    reward_funcs: list[GRPORewardFunc] = setting(
        [],
        "the functions whose scores are added up; with none, `contains_answer`",
        list_of("functions", callable),
        SKIP,
    )
    reward_weights: list[float] = setting(
        [],
        "a factor for each reward, in the same order; with none, 1 for each",
        list_of("finite numbers", math.isfinite, item=NUMBER, bound="finite"),
        OMITEMPTY,
        flag="--reward-weight",
    )
    group_size: int = setting(
        4,
        "completions for each prompt, at least 2",
        POSITIVE_COUNT,
        flag="--group-size",
        zero_is_default=True,
        resume=True,
    )
    batch_size: int = setting(
        1,
        "prompts whose groups are decoded together",
        POSITIVE_COUNT,
        flag="--batch-size",
        cli_default=4,
        resume=True,
    )
    chat: bool = setting(
        False,
        "write plain prompts as a user's turn in the chat template",
        flag="--as-chat",
        resume=True,
    )
    max_tokens: int = setting(
        64, "the longest completion", POSITIVE_COUNT, flag="--max-tokens", resume=True
    )
    temperature: float = setting(
        1.0,
        "for sampling and for the probabilities in the loss; no top-k or top-p is applied",
        POSITIVE_AMOUNT,
        flag="--temperature",
        resume=True,
    )
    kl_coefficient: float = setting(
        0.0, "the penalty for leaving the reference model", flag="--kl", resume=True
    )
    clip_epsilon: float = setting(
        0.2, "how far a probability ratio may move from 1", flag="--clip", resume=True
    )
    updates_per_step: int = setting(
        1,
        "optimiser updates from each step's groups; clipping acts from the second",
        POSITIVE_COUNT,
        flag="--updates-per-step",
        resume=True,
    )
    advantage_epsilon: float = setting(
        1e-8,
        "a group whose rewards spread less than this is tied",
        zero_is_default=True,
        resume=True,
    )
    max_samples: int = setting(0, "use only this many of the first rows; 0 uses all")

    def check(self) -> None:
        """Raise if a setting is out of range."""
        super().check()
        functions, weights = self.reward_funcs, self.reward_weights
        if weights and len(weights) != max(len(functions), 1):
            raise ValueError(f"{len(weights)} reward_weights for {len(functions)} reward_funcs")
