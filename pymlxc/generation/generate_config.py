"""The settings of generation."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from pymlxc.common.checks import COUNT, FRACTION, POSITIVE_AMOUNT, POSITIVE_COUNT, Kind
from pymlxc.common.options import apply_options
from pymlxc.common.settings import Setting, check_settings


@dataclass
class GenerateConfig:
    """How tokens are chosen. Temperature 0 is greedy, whatever the filters say.

    A config is also an option that sets every field, so it can be passed wherever options can.
    """

    max_tokens: int = Setting(256, flag="--max-tokens", cli_kind=POSITIVE_COUNT).means(
        "the longest reply"
    )
    temperature: float = Setting(0.0, flag="--temperature").means(
        "divides the logits; 0 always takes the likeliest token"
    )
    top_k: int = Setting(0, flag="--top-k").means("sample from this many tokens; 0 for all")
    top_p: float = Setting(0.0, FRACTION, flag="--top-p").means(
        "keep a token while the likelier ones have at most this probability; 0 keeps all"
    )
    min_p: float = Setting(0.0, FRACTION, flag="--min-p").means(
        "keep tokens at least this share as likely as the likeliest"
    )
    return_logits: bool = Setting(False).means("make `classify` return each prompt's logits")
    stop_tokens: list[int] = Setting([], Kind("a list of token ids", Iterable)).means(
        "ids that end the reply, besides the model's own"
    )
    repeat_penalty: float = Setting(1.0, flag="--repeat-penalty", cli_kind=POSITIVE_AMOUNT).means(
        "above 1, divides the positive logits of generated tokens and multiplies the negative ones"
    )
    seed: int | None = Setting(None, COUNT, flag="--seed").means(
        "makes the draws repeatable; without it they follow `pymlxc.seed`"
    )

    def __post_init__(self) -> None:
        check_settings(self)
        self.stop_tokens = list(self.stop_tokens)
        for token in self.stop_tokens:
            COUNT.check("a stop token", token)

    def __call__(self, config: "GenerateConfig") -> None:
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
