"""The settings of generation."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from pymlxc.common.checks import COUNT, FRACTION, POSITIVE_AMOUNT, POSITIVE_COUNT, Kind
from pymlxc.common.options import apply_options
from pymlxc.common.settings import check_settings, setting


@dataclass
class GenerateConfig:
    """How tokens are chosen. Temperature 0 is greedy, whatever the filters say.

    A config is also an option that sets every field, so it can be passed wherever options can.
    """

    max_tokens: int = setting(
        256, "the longest reply", flag="--max-tokens", cli_kind=POSITIVE_COUNT
    )
    temperature: float = setting(
        0.0, "divides the logits; 0 always takes the likeliest token", flag="--temperature"
    )
    top_k: int = setting(0, "sample from this many tokens; 0 for all", flag="--top-k")
    top_p: float = setting(
        0.0,
        "keep a token while the likelier ones have at most this probability; 0 keeps all",
        FRACTION,
        flag="--top-p",
    )
    min_p: float = setting(
        0.0, "keep tokens at least this share as likely as the likeliest", FRACTION, flag="--min-p"
    )
    return_logits: bool = setting(False, "make `classify` return each prompt's logits")
    stop_tokens: list[int] = setting(
        [], "ids that end the reply, besides the model's own", Kind("a list of token ids", Iterable)
    )
    repeat_penalty: float = setting(
        1.0,
        "above 1, divides the positive logits of generated tokens and multiplies the negative ones",
        flag="--repeat-penalty",
        cli_kind=POSITIVE_AMOUNT,
    )
    seed: int | None = setting(
        None,
        "makes the draws repeatable; without it they follow `pymlxc.seed`",
        COUNT,
        flag="--seed",
    )

    def __post_init__(self) -> None:
        check_settings(self)
        self.stop_tokens = list(self.stop_tokens)
        for token in self.stop_tokens:
            COUNT.check("a stop token", token)

    def __call__(self, config: GenerateConfig) -> None:
        vars(config).update(vars(self))


GenerateOption = Callable[[GenerateConfig], None]


def default_generate_config() -> GenerateConfig:
    """256 greedy tokens."""
    return GenerateConfig()


def apply_generate_opts(
    opts: Iterable[GenerateOption | None], keywords: Mapping[str, Any] | None = None
) -> GenerateConfig:
    """The defaults, changed by each option in turn and then by `keywords`."""
    return apply_options(GenerateConfig(), opts, keywords)
