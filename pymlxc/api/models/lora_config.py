"""go-mlx's two LoRA configs, and its settings for a loop of one's own."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Any

from pymlxc import core as mx
from pymlxc.common.checks import AMOUNT, POSITIVE_COUNT
from pymlxc.common.probe import ProbeSink
from pymlxc.common.records import SKIP
from pymlxc.common.settings import check_settings
from pymlxc.core import DType
from pymlxc.core.dtype import float_dtype
from pymlxc.tuning.settings import FAMILY_TARGETS, NAMES, LoRASettings, are_given

_DEFAULT = LoRASettings()
_SECOND_NAMES = {
    "alpha": "scale",
    "scale": "alpha",
    "target_keys": "target_layers",
    "target_layers": "target_keys",
}


class _Derived(float):
    """An alpha or a scale that was not given, and so yields to one that is, also in a copy."""


@dataclass
class LoRAConfig:
    """The shape of a new adapter: rank 8 and alpha 16 on `q_proj` and `v_proj` by default.

    Each target's weight `W [out, in]` becomes `W + alpha / rank * B @ A`, with `A [rank, in]` and
    `B [out, rank]`. Two pairs of fields say the same thing, and assigning one updates its twin.

    Args:
        rank: The inner size of A and B.
        alpha: Scales the update by `alpha / rank`. It wins if `scale` is given too.
        scale: That factor itself, in place of `alpha`.
        target_keys: The layers to adapt, by the ends of their names: `q_proj`,
            `self_attn.q_proj` or `layers.3.self_attn.q_proj`. `all-linear` is every linear layer
            of the blocks. Without targets, the model's family chooses.
        target_layers: Another name for `target_keys`.
        lambda_: The loss gains this times each matrix's mean square.
        dtype: That of A and B.
        dropout: The share of the adapter's input that is dropped in training.
        method: "lora" or "dora". "full" is for a training run, and makes no adapter.
        layers: Adapt only this many last layers; 0 is all.
        freeze: Names of layers to leave alone, such as `mlp` or `layers.0`.
        rslora: Scale by `alpha / sqrt(rank)`.
        add_tokens: New tokens for the vocabulary, whose rows are trained.
        train_tokens: Tokens whose rows in the embedding table and the head are trained too.
        lora_init: How A starts: "normal" as in go-mlx, or "uniform" as in mlx-lm and PEFT.

    Example:
        >>> mlx.LoRAConfig(rank=16, alpha=32, target_keys=["all-linear"]).scale
        2.0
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
    _: KW_ONLY
    method: str = _DEFAULT.method
    layers: int = 0
    freeze: list[str] = field(default_factory=list)
    rslora: bool = False
    add_tokens: list[str] = field(default_factory=list)
    train_tokens: list[str | int] = field(default_factory=list)
    lora_init: str = _DEFAULT.lora_init

    def __post_init__(self) -> None:
        for name in ("alpha", "scale"):
            AMOUNT.check(f"lora {name}", getattr(self, name))
        POSITIVE_COUNT.check("lora rank", self.rank)
        self.dtype = float_dtype("lora dtype", self.dtype)
        self._settle_scale()
        given = [n for n in (self.target_keys, self.target_layers) if n and are_given(n)]
        keys = _names(given[0]) if given else FAMILY_TARGETS.copy()
        layers = _names(given[1]) if given[1:] and given[1] is not given[0] else keys
        # One list under both names, so that a change in place reaches both.
        vars(self).update(target_keys=keys, target_layers=keys if layers == keys else layers)
        check_settings(lora_settings(self))

    def __setattr__(self, name: str, value: Any) -> None:
        values = vars(self)
        is_change = name in values and values[name] is not value
        values[name] = value
        values.pop("_is_implied", None)
        if is_change and name in _SECOND_NAMES:
            values[_SECOND_NAMES[name]] = value if name.startswith("target") else 0.0
        if is_change and name in ("rank", "alpha", "scale", "rslora"):
            with suppress(TypeError, ArithmeticError):  # a bad value is refused when it is used
                self._settle_scale()

    def _settle_scale(self) -> None:
        alpha, scale = self.alpha, self.scale
        divisor = self.rank**0.5 if self.rslora else self.rank
        if _is_given(scale) and not _is_given(alpha):
            alpha = _Derived(scale * divisor)
        else:
            alpha = alpha or _Derived(scale * divisor or _DEFAULT.alpha)
            scale = _Derived(alpha / divisor)
        vars(self).update(alpha=alpha, scale=scale)


def implied_config() -> LoRAConfig:
    """The config of a caller who gave none, which asks nothing of an adapter that exists."""
    config = LoRAConfig()
    vars(config)["_is_implied"] = True
    return config


def is_implied(config: LoRAConfig) -> bool:
    """Whether it came from `implied_config`, and no field was assigned since."""
    return "_is_implied" in vars(config)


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


def _is_given(number: float) -> bool:
    return bool(number) and not isinstance(number, _Derived)


def _names(names: Iterable[str]) -> list[str]:
    listed = names if isinstance(names, str) else list(names)
    NAMES.check("lora targets", listed)
    return list(listed)
