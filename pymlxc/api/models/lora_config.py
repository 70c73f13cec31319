"""LoRA settings, and the layers that they select."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from pymlxc import core as mx
from pymlxc.common.checks import check_amount, check_count
from pymlxc.common.probe import ProbeSink
from pymlxc.common.records import SKIP
from pymlxc.core import DType
from pymlxc.models.weights import float_dtype

DEFAULT_ALPHA = 16.0
DEFAULT_TARGETS = ("q_proj", "v_proj")

_LAYER_PREFIX = re.compile(r"model\.layers\.\d+\.")


@dataclass
class LoRAConfig:
    """The shape of a new adapter: rank 8 and alpha 16 on `q_proj` and `v_proj` by default.

    The update is scaled by `alpha / rank`. Give `alpha` or `scale`, and the other follows;
    `alpha` wins over `scale`. `target_layers` is another name for `target_keys`. A target is the
    end of a layer's name: `q_proj`, `self_attn.q_proj` or `layers.3.self_attn.q_proj`.
    """

    rank: int = 8
    alpha: float = 0.0
    scale: float = 0.0
    target_keys: list[str] = field(default_factory=list)
    target_layers: list[str] = field(default_factory=list)
    lambda_: float = 0.0  # `LoRAAdapter.step` adds this times each matrix's mean square to the loss
    dtype: DType = mx.DTYPE_FLOAT32
    probe_sink: ProbeSink | None = field(default=None, metadata=SKIP)
    dropout: float = 0.0  # on the adapter's input, while training

    def __post_init__(self) -> None:
        check_count("lora rank", self.rank, minimum=1)
        for name in ("alpha", "scale", "lambda_", "dropout"):
            check_amount(f"lora {name}", getattr(self, name))
        if self.dropout >= 1:
            raise ValueError(f"lora dropout must be below 1, got {self.dropout}")
        self.dtype = float_dtype("lora dtype", self.dtype)
        self.alpha = self.alpha or self.scale * self.rank or DEFAULT_ALPHA
        self.scale = self.alpha / self.rank
        self.target_keys = _names(self.target_keys or self.target_layers or DEFAULT_TARGETS)
        self.target_layers = _names(self.target_layers or self.target_keys)


@dataclass
class InferenceLoRAConfig:
    """`inference.LoRAConfig`: the settings that every backend understands."""

    rank: int = 8
    alpha: float = DEFAULT_ALPHA
    target_keys: list[str] = field(default_factory=lambda: list(DEFAULT_TARGETS))
    bfloat16: bool = False

    def concrete(self) -> LoRAConfig:
        """The same settings as a `LoRAConfig`."""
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


def match_targets(targets: Sequence[str], layers: Collection[str]) -> list[str]:
    """The sorted layers that the targets name. Every target has to match at least one."""
    matches = {t: [name for name in layers if f".{name}".endswith(f".{t}")] for t in targets}
    unmatched = [repr(target) for target, names in matches.items() if not names]
    if unmatched:
        raise ValueError(
            f"lora target {', '.join(unmatched)} matches no layer; "
            f"this model has {', '.join(layer_paths(layers))}"
        )
    return sorted({name for names in matches.values() for name in names})


def layer_paths(layers: Collection[str]) -> list[str]:
    """The distinct names within a layer, such as `self_attn.q_proj`, in order."""
    return sorted({_LAYER_PREFIX.sub("", name) for name in layers})


def _names(names: Sequence[str]) -> list[str]:
    listed = list(names)
    if isinstance(names, str) or not all(isinstance(name, str) for name in listed):
        raise TypeError(f"lora targets must be a list of names, got {names!r}")
    return listed
