"""The settings of distillation."""

from dataclasses import dataclass, field
from enum import Enum

from pymlxc.common.checks import FRACTION, POSITIVE_AMOUNT, check_type, one_of
from pymlxc.common.settings import Setting
from pymlxc.train.data.settings import DatasetBatchConfig
from pymlxc.train.loop.settings import RunSettings


class DistillLossKind(str, Enum):
    """The two soft losses. They differ by the teacher's entropy, so their gradients are equal."""

    KL = "kl"
    SOFT_CROSS_ENTROPY = "soft_cross_entropy"

    def __str__(self) -> str:
        return self.value


@dataclass(kw_only=True)
class DistillSettings(RunSettings):
    """The loss is `(1 - w) * T^2 * soft loss + w * cross-entropy`; see docs/distillation.md."""

    batch: DatasetBatchConfig = field(default_factory=DatasetBatchConfig)
    loss: DistillLossKind = Setting(
        DistillLossKind.KL, one_of(*map(str, DistillLossKind)), flag="--loss", resume=True
    ).means("the soft loss")
    temperature: float = Setting(
        1.0, POSITIVE_AMOUNT, flag="--temperature", zero_is_default=True, resume=True
    ).means("`T`, which softens both models' probabilities but not the hard labels' loss")
    hard_label_weight: float = Setting(
        0.0, FRACTION, flag="--hard-label-weight", resume=True
    ).means("`w`, the share of the loss that comes from the data's own tokens")
    teacher_top_k: int = Setting(0, flag="--top-k", resume=True).means(
        "keep this many of the teacher's likeliest tokens and lump the rest; 0 keeps all"
    )
    teacher_cache_bytes: int = Setting(1 << 30, flag="--teacher-cache-mb", unit=1 << 20).means(
        "how much of the teacher's output to keep for later epochs; the flag counts MiB"
    )
    max_samples: int = Setting(0).means("use only this many of the first rows; 0 uses all")

    def check(self) -> None:
        """Raise if a setting is out of range."""
        check_type("batch", self.batch, DatasetBatchConfig)
        super().check()
