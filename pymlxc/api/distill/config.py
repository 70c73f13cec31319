"""go-mlx's config for distillation."""

from dataclasses import dataclass

from pymlxc.api.config import RunConfig, batch_shortcuts, lora_shortcuts
from pymlxc.common.options import choice
from pymlxc.common.settings import zero_defaults
from pymlxc.train.methods.distill.settings import DistillLossKind, DistillSettings

DISTILL_LOSS_KL = DistillLossKind.KL
DISTILL_LOSS_SOFT_CROSS_ENTROPY = DistillLossKind.SOFT_CROSS_ENTROPY


@batch_shortcuts
@lora_shortcuts
@dataclass(kw_only=True)
class DistillConfig(DistillSettings, RunConfig):
    """The settings of a run and of its batches, the loss, and the teacher's cache.

    The model runner minimises `(1 - w) * T^2 * soft loss + w * cross-entropy`, where `w` is
    `hard_label_weight` and `T` the temperature.
    """

    command = "distill"

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self).update(zero_defaults(self))
        self.loss = choice(DistillLossKind, self.loss or DISTILL_LOSS_KL, "loss")
