"""The shape of a new LoRA adapter."""

from dataclasses import dataclass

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


ALL_LINEAR = "all-linear"


class FamilyTargets(list[str]):
    """Targets that nobody gave. They read as go-mlx's default, and stand for the family's."""

    def copy(self) -> "FamilyTargets":
        return FamilyTargets(self)


FAMILY_TARGETS = FamilyTargets(["q_proj", "v_proj"])


def are_given(targets: object) -> bool:
    """Whether the caller chose these targets, even if only by changing the list in place."""
    return not (isinstance(targets, FamilyTargets) and targets == FAMILY_TARGETS)


@dataclass(kw_only=True)
class LoRASettings:
    """Which layers are adapted, and how."""

    rank: int = Setting(8, POSITIVE_COUNT, flag="--rank").means("the rank of each update")
    alpha: float = Setting(16.0, POSITIVE_AMOUNT, flag="--alpha").means(
        "updates are scaled by `alpha / rank`"
    )
    target_keys: list[str] = Setting(FAMILY_TARGETS, NAMES, flag="--targets").means(
        "the layers to adapt, by the ends of their names, such as `layers.3.mlp.up_proj`, or "
        "`all-linear`; some families have other defaults"
    )
    dropout: float = Setting(0.0, BELOW_ONE, flag="--dropout", cli_kind=FRACTION).means(
        "dropout on the adapter's input, in training only"
    )
    dtype: str = Setting("float32", one_of("float32", "bfloat16", "float16")).means(
        "of A and B, on a base of any dtype"
    )
    lambda_: float = Setting(0.0).means("the loss gains this times each matrix's mean square")
