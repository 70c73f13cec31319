"""AdamW's settings, apart from `nn` so that reading them loads no native code."""

from dataclasses import dataclass

from pymlxc.common.checks import BELOW_ONE, POSITIVE_AMOUNT
from pymlxc.common.settings import setting


@dataclass
class AdamWConfig:
    """AdamW's settings. Unlike in Go, 0 means 0."""

    learning_rate: float = setting(
        1e-5,
        "AdamW's peak learning rate",
        flag="--lr",
        cli_default=2e-4,
        cli_kind=POSITIVE_AMOUNT,
        resume=True,
    )
    beta1: float = setting(0.9, "the decay of the gradients' mean", BELOW_ONE, resume=True)
    beta2: float = setting(0.999, "the decay of their squares' mean", BELOW_ONE, resume=True)
    eps: float = setting(1e-8, "added to the root of that mean", resume=True)
    weight_decay: float = setting(
        0.01, "AdamW's decoupled weight decay", flag="--weight-decay", resume=True
    )
