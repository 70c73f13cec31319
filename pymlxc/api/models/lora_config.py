"""go-mlx's two LoRA configs, and its settings for a loop of one's own."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace

from pymlxc import core as mx
from pymlxc.common.checks import AMOUNT, POSITIVE_COUNT
from pymlxc.common.probe import ProbeSink
from pymlxc.common.records import SKIP
from pymlxc.common.settings import check_settings
from pymlxc.core import DType
from pymlxc.models.weights import float_dtype
from pymlxc.tuning.settings import NAMES, LoRASettings

_DEFAULT = LoRASettings()


@dataclass
class LoRAConfig:
    """The shape of a new adapter: rank 8 and alpha 16 on `q_proj` and `v_proj` by default.

    The update is scaled by `alpha / rank`. Give `alpha` or `scale`, and the other follows;
    `alpha` wins over `scale`. `target_layers` is another name for `target_keys`. A target is the
    end of a layer's name: `q_proj`, `self_attn.q_proj` or `layers.3.self_attn.q_proj`.
    """

    rank: int = _DEFAULT.rank
    alpha: float = 0.0
    scale: float = 0.0
    target_keys: list[str] = field(default_factory=list)
    target_layers: list[str] = field(default_factory=list)
    lambda_: float = 0.0
    dtype: DType = mx.DTYPE_FLOAT32
    probe_sink: ProbeSink | None = field(default=None, metadata=SKIP)
    dropout: float = 0.0

    def __post_init__(self) -> None:
        for name in ("alpha", "scale"):
            AMOUNT.check(f"lora {name}", getattr(self, name))
        POSITIVE_COUNT.check("lora rank", self.rank)
        self.dtype = float_dtype("lora dtype", self.dtype)
        self.alpha = self.alpha or self.scale * self.rank or _DEFAULT.alpha
        self.scale = self.alpha / self.rank
        self.target_keys = _names(self.target_keys or self.target_layers or _DEFAULT.target_keys)
        self.target_layers = _names(self.target_layers or self.target_keys)
        check_settings(lora_settings(self))


def lora_settings(config: LoRAConfig) -> LoRASettings:
    """The config without its second names."""
    values = {each.name: getattr(config, each.name) for each in fields(LoRASettings)}
    return replace(LoRASettings(**values), dtype=str(config.dtype))


@dataclass
class InferenceLoRAConfig:
    """`inference.LoRAConfig`: the settings that every backend understands."""

    rank: int = _DEFAULT.rank
    alpha: float = _DEFAULT.alpha
    target_keys: list[str] = field(default_factory=_DEFAULT.target_keys.copy)
    bfloat16: bool = False

    def concrete(self) -> LoRAConfig:
        """The same settings as a `LoRAConfig`."""
        check_settings(self)
        dtype = mx.DTYPE_BFLOAT16 if self.bfloat16 else mx.DTYPE_FLOAT32
        return LoRAConfig(self.rank, self.alpha, target_keys=self.target_keys, dtype=dtype)


@dataclass
class TrainConfig:
    """Settings for a caller's own loop around `LoRAAdapter.step`; nothing here reads them."""

    epochs: int = 0
    batch_size: int = 0
    learning_rate: float = 0.0
    eval_interval: int = 0
    save_interval: int = 0
    eval_loss_thresh: float = 0.0
    probe_sink: ProbeSink | None = field(default=None, metadata=SKIP)


def default_lora_config() -> LoRAConfig:
    """Rank 8, alpha 16, float32, on `q_proj` and `v_proj`."""
    return LoRAConfig()


def default_inference_lora_config() -> InferenceLoRAConfig:
    """Rank 8, alpha 16, float32, on `q_proj` and `v_proj`."""
    return InferenceLoRAConfig()


def _names(names: Iterable[str]) -> list[str]:
    listed = names if isinstance(names, str) else list(names)
    NAMES.check("lora targets", listed)
    return list(listed)
