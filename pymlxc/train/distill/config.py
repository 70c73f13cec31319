"""The settings of a distillation run."""

from dataclasses import dataclass, field
from enum import Enum

from pymlxc.common.checks import check_amount, check_count, check_type
from pymlxc.common.options import choice
from pymlxc.common.probe import ProbeSink
from pymlxc.common.records import OMITEMPTY, SKIP, StrPath
from pymlxc.train.data.batches import DatasetBatchConfig
from pymlxc.train.loop.settings import RunSettings

DEFAULT_CACHE_BYTES = 1 << 30


class DistillLossKind(str, Enum):
    """The two soft losses. They differ by the teacher's entropy, so their gradients are equal."""

    KL = "kl"
    SOFT_CROSS_ENTROPY = "soft_cross_entropy"

    def __str__(self) -> str:
        return self.value


DISTILL_LOSS_KL = DistillLossKind.KL
DISTILL_LOSS_SOFT_CROSS_ENTROPY = DistillLossKind.SOFT_CROSS_ENTROPY


@dataclass(kw_only=True)
class DistillConfig(RunSettings):
    """`RunSettings`, with the loss and the teacher's cache.

    The model runner minimises `(1 - w) * T^2 * soft loss + w * cross-entropy`, where `w` is
    `hard_label_weight` and `T` the temperature. `teacher_top_k` above 0 keeps that many of the
    teacher's probabilities for each position and lumps the rest together.
    """

    batch: DatasetBatchConfig = field(default_factory=DatasetBatchConfig)
    epochs: int = field(default=1, metadata=OMITEMPTY)
    temperature: float = field(default=1.0, metadata=OMITEMPTY)
    loss: DistillLossKind = field(default=DISTILL_LOSS_KL, metadata=OMITEMPTY)
    learning_rate: float = field(default=0.0, metadata=OMITEMPTY)
    checkpoint_dir: StrPath = field(default="", metadata=OMITEMPTY)
    checkpoint_every: int = field(default=0, metadata=OMITEMPTY)
    eval_every: int = field(default=0, metadata=OMITEMPTY)
    resume_path: StrPath = field(default="", metadata=OMITEMPTY)
    max_samples: int = field(default=0, metadata=OMITEMPTY)  # in each epoch; 0 takes them all
    probe_sink: ProbeSink | None = field(default=None, metadata=SKIP)
    hard_label_weight: float = 0.0
    teacher_top_k: int = 0
    teacher_cache_bytes: int = DEFAULT_CACHE_BYTES  # 0 keeps nothing

    def __post_init__(self) -> None:
        super().__post_init__()
        # Go's zero values stand for its defaults.
        self.temperature = self.temperature or 1.0
        self.loss = choice(DistillLossKind, self.loss or DISTILL_LOSS_KL, "loss")

    def check(self) -> None:
        """Raise if a setting is out of range."""
        super().check()
        for name in ("max_samples", "teacher_top_k", "teacher_cache_bytes"):
            check_count(name, getattr(self, name))
        check_amount("temperature", self.temperature)
        check_amount("hard_label_weight", self.hard_label_weight, maximum=1)
        check_type("batch", self.batch, DatasetBatchConfig)
