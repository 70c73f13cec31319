"""The settings of DPO and KTO."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pymlxc.common.checks import AMOUNT, POSITIVE_AMOUNT, check_type, one_of
from pymlxc.common.settings import Setting
from pymlxc.train.data.settings import DatasetBatchConfig
from pymlxc.train.loop.settings import RunSettings

_NAMED_LOSS = one_of("sigmoid", "ipo", "hinge", "robust", "orpo", "simpo")
_LOSS = _NAMED_LOSS._replace(accepts=lambda loss: callable(loss) or _NAMED_LOSS.accepts(loss))
_BELOW_HALF = AMOUNT._replace(
    expected="a number from 0 to below 0.5",
    bound="from 0 to below 0.5",
    accepts=lambda x: 0 <= x < 0.5,
)
# The commands' rate. Fine-tuning's would take the model far from its reference within a few steps.
COMMAND_RATE = 2e-5
# The settings that only some losses read.
_READERS = {"label_smoothing": ("robust", "simpo"), "simpo_gamma": ("simpo",)}


@dataclass(kw_only=True)
class PreferenceSettings(RunSettings):
    """What DPO and KTO share."""

    batch: DatasetBatchConfig = field(default_factory=DatasetBatchConfig)
    beta: float = Setting(0.1, POSITIVE_AMOUNT, flag="--beta", resume=True).means(
        "the scale of the rewards; a larger one keeps the model nearer to its reference"
    )

    def check(self) -> None:
        """Raise if a setting is out of range."""
        check_type("batch", self.batch, DatasetBatchConfig)
        super().check()


@dataclass(kw_only=True)
class DPOSettings(PreferenceSettings):
    """The loss of a pair. docs/preferences.md has the formulas."""

    loss: str | Callable[[Any, Any], Any] = Setting("sigmoid", _LOSS, flag="--loss").means(
        "the loss of a pair"
    )
    label_smoothing: float = Setting(0.0, _BELOW_HALF, flag="--label-smoothing", resume=True).means(
        "for `robust` and `simpo`, the share of pairs that are taken to be the wrong way round"
    )
    simpo_gamma: float = Setting(0.5, flag="--simpo-gamma", resume=True).means(
        "for `simpo`, the margin that the rewards should reach"
    )

    def check(self) -> None:
        """Raise if a setting is out of range, or would have no effect."""
        super().check()
        for name, losses in _READERS.items():
            if getattr(self, name) != getattr(DPOSettings, name) and self.loss not in losses:
                raise ValueError(f"{name} has an effect only with the loss {' or '.join(losses)}")


@dataclass(kw_only=True)
class KTOSettings(PreferenceSettings):
    """The weights of good and bad replies."""

    desirable_weight: float = Setting(1.0, flag="--desirable-weight", resume=True).means(
        "multiplies the loss of each good reply"
    )
    undesirable_weight: float = Setting(1.0, flag="--undesirable-weight", resume=True).means(
        "multiplies the loss of each bad reply"
    )

    def check(self) -> None:
        """Raise if a setting is out of range."""
        super().check()
        if self.batch.batch_size in (0, 1):
            raise ValueError(
                "KTO needs a batch_size of at least 2: it pairs each prompt with another's reply"
            )
