"""What a run trains: the shape of a new adapter, or the model's own tensors."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral

from pymlxc.common.checks import (
    BELOW_ONE,
    FRACTION,
    POSITIVE_AMOUNT,
    POSITIVE_COUNT,
    list_of,
    one_of,
)
from pymlxc.common.settings import Setting


def _split(text: str) -> list[str]:
    if not (names := [name.strip() for name in text.split(",") if name.strip()]):
        raise ValueError
    return names


NAMES = list_of("names", lambda name: isinstance(name, str), parse=_split, metavar="NAME,...")
TEXTS = NAMES._replace(
    expected="a list of texts", accepts=lambda texts: NAMES.accepts(texts) and all(texts)
)
TOKENS = list_of(
    "tokens or ids",
    lambda token: isinstance(token, str | Integral),
    parse=_split,
    metavar="TOKEN,...",
)
ALL_LINEAR, ALL_TOKENS = "all-linear", "all-tokens"
OF_ANY_METHOD = ("method", "layers", "freeze", "add_tokens")


class FamilyTargets(list[str]):
    """Targets that nobody gave. They read as go-mlx's default, and stand for the family's."""

    def copy(self) -> "FamilyTargets":
        return FamilyTargets(self)


FAMILY_TARGETS = FamilyTargets(["q_proj", "v_proj"])


def are_given(targets: object) -> bool:
    """Whether the caller chose these targets, even if only by changing the list in place."""
    return not (isinstance(targets, FamilyTargets) and targets == FAMILY_TARGETS)


def refuse_adapter_settings(given: Iterable[str]) -> None:
    """Raise for any of these fields of `LoRASettings` that full fine-tuning would ignore."""
    if unused := [name for name in given if name not in OF_ANY_METHOD]:
        raise ValueError(f"full fine-tuning makes no adapter, so {unused[0]} does not apply")


@dataclass(kw_only=True)
class LoRASettings:
    """Which layers are adapted, and how."""

    method: str = Setting("lora", one_of("lora", "dora", "full"), flag="--method").means(
        "train a LoRA adapter, a DoRA adapter, or the model's own weights"
    )
    rank: int = Setting(8, POSITIVE_COUNT, flag="--rank").means("the rank of each update")
    alpha: float = Setting(16.0, POSITIVE_AMOUNT, flag="--alpha").means(
        "updates are scaled by `alpha / rank`"
    )
    target_keys: list[str] = Setting(FAMILY_TARGETS, NAMES, flag="--targets").means(
        "the layers to adapt, by the ends of their names, such as `layers.3.mlp.up_proj`, "
        "`lm_head` or `all-linear`; some families have other defaults"
    )
    layers: int = Setting(0, flag="--layers").means("train only this many last layers; 0 is all")
    freeze: list[str] = Setting([], TEXTS, flag="--freeze").means(
        "leave alone whatever has one of these in its name, such as `embed_tokens` or `*_norm`"
    )
    rslora: bool = Setting(False, flag="--rslora").means(
        "scale updates by `alpha / sqrt(rank)`, as rank-stabilised LoRA does"
    )
    add_tokens: list[str] = Setting([], TEXTS, flag="--add-tokens").means(
        "new tokens for the vocabulary, whose rows in the embedding table and the head are trained"
    )
    train_tokens: list[str | int] = Setting([], TOKENS, flag="--train-tokens").means(
        "tokens whose rows in the embedding table and the head are trained too, or `all-tokens`"
    )
    dropout: float = Setting(0.0, BELOW_ONE, flag="--dropout", cli_kind=FRACTION).means(
        "dropout on the adapter's input, in training only"
    )
    lora_init: str = Setting("normal", one_of("normal", "uniform"), flag="--lora-init").means(
        "how A starts: normal with deviation `1 / sqrt(in)`, or uniform within that, as in "
        "mlx-lm and PEFT"
    )
    dtype: str = Setting("float32", one_of("float32", "bfloat16", "float16")).means(
        "of A and B, on a base of any dtype"
    )
    lambda_: float = Setting(0.0).means("the loss gains this times each matrix's mean square")

    def effective_alpha(self) -> float:
        """The alpha with which plain LoRA has the same scale."""
        return self.alpha * math.sqrt(self.rank) if self.rslora else self.alpha
