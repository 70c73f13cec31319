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
from pymlxc.common.settings import setting


def _split(text: str) -> list[str]:
    if not (names := [name.strip() for name in text.split(",") if name.strip()]):
        raise ValueError
    return names


NAMES = list_of("names", lambda name: isinstance(name, str), parse=_split, metavar="NAME,...")


@dataclass(kw_only=True)
class LoRASettings:
    """Which layers are adapted, and how."""

    rank: int = setting(8, "the rank of each update", POSITIVE_COUNT, flag="--rank")
    alpha: float = setting(
        16.0, "updates are scaled by `alpha / rank`", POSITIVE_AMOUNT, flag="--alpha"
    )
    target_keys: list[str] = setting(
        ["q_proj", "v_proj"],
        "the layers to adapt, by the ends of their names, such as `layers.3.mlp.up_proj`",
        NAMES,
        flag="--targets",
    )
    dropout: float = setting(
        0.0,
        "dropout on the adapter's input, in training only",
        BELOW_ONE,
        flag="--dropout",
        cli_kind=FRACTION,
    )
    dtype: str = setting(
        "float32", "of A and B, on a base of any dtype", one_of("float32", "bfloat16", "float16")
    )
    lambda_: float = setting(0.0, "the loss gains this times each matrix's mean square")
