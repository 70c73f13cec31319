"""go-mlx's config for GRPO, and its request for a group."""

from dataclasses import dataclass, field

from pymlxc.api.config import RunConfig, lora_shortcuts
from pymlxc.common.settings import zero_defaults
from pymlxc.train.methods.grpo.settings import GRPOSettings
from pymlxc.train.methods.grpo.types import GRPOSample


@lora_shortcuts
@dataclass(kw_only=True)
class GRPOConfig(GRPOSettings, RunConfig):
    """The settings of a run, with how completions are sampled, rewarded and learnt from."""

    command = "grpo"

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self).update(zero_defaults(self))


@dataclass
class GRPORolloutRequest:
    """Asks a sampler for `group_size` completions of `sample`. Steps and epochs count from 1."""

    step: int = 0
    epoch: int = 0
    group_size: int = 0
    sample: GRPOSample = field(default_factory=GRPOSample)
    config: GRPOConfig = field(default_factory=GRPOConfig)
