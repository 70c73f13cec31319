"""AdamW's settings, apart from `nn` so that reading them loads no native code."""

from dataclasses import dataclass

from pymlxc.common.checks import BELOW_ONE, POSITIVE_AMOUNT
from pymlxc.common.settings import Setting


@dataclass
class AdamWConfig:
    """AdamW's settings. Unlike in Go, 0 means 0."""

    learning_rate: float = Setting(
        1e-5, flag="--lr", cli_default=2e-4, cli_kind=POSITIVE_AMOUNT, resume=True
    ).means("AdamW's peak learning rate")
    beta1: float = Setting(0.9, BELOW_ONE, resume=True).means("the decay of the gradients' mean")
    beta2: float = Setting(0.999, BELOW_ONE, resume=True).means("the decay of their squares' mean")
    eps: float = Setting(1e-8, resume=True).means("added to the root of that mean")
    weight_decay: float = Setting(0.01, flag="--weight-decay", resume=True).means(
        "AdamW's decoupled weight decay"
    )
