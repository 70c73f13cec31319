"""adapter_config.json as go-mlx, mlx-lm and PEFT write it."""

import math
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pymlxc.common.records import errors_about, read_json
from pymlxc.packs.layout import ADAPTER_WEIGHT_FILES
from pymlxc.packs.settings import Settings

GO_MLX, MLX_LM, PEFT = ADAPTER_FORMATS = tuple(ADAPTER_WEIGHT_FILES)

_DEFAULT_RANK = 8
_DORA = "DoRA rescales each weight's rows, which plain LoRA cannot express"
_EXTRA_WEIGHTS = "the adapter changes weights outside its LoRA pairs"
_VARIANT = "this variant does not compute scale * B @ A"
_PEFT_REFUSED = {
    "use_dora": _DORA,
    "modules_to_save": _EXTRA_WEIGHTS,
    "trainable_token_indices": _EXTRA_WEIGHTS,
    "lora_bias": _EXTRA_WEIGHTS,
    "layer_replication": "the adapter adds layers to the model",
    "target_parameters": "only linear layers can be adapted",
    "alora_invocation_tokens": _VARIANT,
    "arrow_config": _VARIANT,
    "kasa_config": _VARIANT,
    "monteclora_config": _VARIANT,
}
# These initialisations subtract from the base model, so the adapter fits only that changed base.
_PEFT_BASE_CHANGING = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")


@dataclass(frozen=True)
class AdapterConfig:
    """What an adapter's config says, whatever its format. `alpha` is `scale * rank`."""

    format: str
    rank: int
    alpha: float
    dropout: float = 0.0
    targets: list[str] = field(default_factory=list)
    base_model: str = ""
    rank_stabilised: bool = False
    rank_pattern: Mapping[str, int] = field(default_factory=dict)
    alpha_pattern: Mapping[str, float] = field(default_factory=dict)

    def rank_of(self, module: str) -> int:
        """The rank of a layer, named as in the adapter's file."""
        return int(_matching(self.rank_pattern, module, self.rank))

    def scale_of(self, module: str) -> float:
        """The factor of B @ A in a layer, named as in the adapter's file."""
        rank = self.rank_of(module)
        if not self.rank_stabilised:
            return _matching(self.alpha_pattern, module, self.alpha) / rank
        stated = _matching(self.alpha_pattern, module, self.alpha / math.sqrt(self.rank))
        return stated / math.sqrt(rank)


def read_adapter_config(path: Path) -> AdapterConfig:
    """Detect the format of an adapter_config.json and read it, refusing what we cannot honour."""
    settings = Settings(read_json(path))
    with errors_about(path):
        if "peft_type" in settings.values or ("r" in settings.values and not settings.get("rank")):
            return _peft(settings)
        if "lora_parameters" in settings.values or "fine_tune_type" in settings.values:
            return _mlx_lm(settings)
        return _go_mlx(settings, path)


def _go_mlx(settings: Settings, path: Path) -> AdapterConfig:
    # As in Go, zero stands for "not set".
    rank = settings.integer("rank", 0, minimum=0) or _DEFAULT_RANK
    alpha = settings.number("alpha", 0) or settings.number("lora_alpha", 0)
    scale = settings.number("scale", 0)
    if scale and alpha and not math.isclose(scale * rank, alpha, rel_tol=1e-6):
        warnings.warn(
            f"{path} gives scale {scale:g} but alpha / rank = {alpha / rank:g}; using the scale",
            stacklevel=2,
        )
    listings = (settings.get(key) for key in ("target_keys", "target_modules", "lora_layers"))
    return AdapterConfig(
        GO_MLX,
        rank,
        alpha=scale * rank or alpha or 2.0 * rank,
        dropout=_dropout(settings, "dropout"),
        targets=next(filter(None, map(_names, listings)), []),
    )


def _mlx_lm(settings: Settings) -> AdapterConfig:
    if settings.get("use_dora"):
        raise settings.unsupported("use_dora", _DORA)
    kind = settings.get("fine_tune_type", "lora")
    if kind != "lora":
        raise settings.unsupported("fine_tune_type", _DORA if kind == "dora" else _EXTRA_WEIGHTS)
    lora = settings.section("lora_parameters")
    rank, alpha = lora.integer("rank"), lora.number("alpha", 0)
    # Until June 2024 mlx-lm multiplied scale by alpha / rank; later it kept alpha and ignored it.
    # The key use_dora came two weeks before that change, and is the nearest sign of it in a file.
    is_early = "lora_layers" in settings.values and "use_dora" not in settings.values
    if alpha and lora.get("scale") is None:
        scale = alpha / rank
    else:
        scale = lora.number("scale", 20.0) * (alpha / rank if alpha and is_early else 1)
    return AdapterConfig(
        MLX_LM,
        rank,
        alpha=scale * rank,
        dropout=_dropout(lora, "dropout"),
        targets=_names(lora.get("keys")),
        base_model=str(settings.get("model", "")),
    )


def _peft(settings: Settings) -> AdapterConfig:
    _refuse_peft_variants(settings)
    rank, stabilised = settings.integer("r", _DEFAULT_RANK), settings.flag("use_rslora")
    ranks, alphas = settings.section("rank_pattern"), settings.section("alpha_pattern")
    for pattern in (*ranks.values, *alphas.values):
        try:
            _compile(pattern)
        except re.error as error:
            raise ValueError(f"the layer pattern {pattern!r} is malformed: {error}") from None
    return AdapterConfig(
        PEFT,
        rank,
        alpha=settings.number("lora_alpha", 8.0) * (math.sqrt(rank) if stabilised else 1),
        dropout=_dropout(settings, "lora_dropout"),
        targets=_names(settings.get("target_modules")),
        base_model=str(settings.get("base_model_name_or_path", "")),
        rank_stabilised=stabilised,
        rank_pattern={pattern: ranks.integer(pattern) for pattern in ranks.values},
        alpha_pattern={pattern: alphas.number(pattern, 0) for pattern in alphas.values},
    )


def _refuse_peft_variants(settings: Settings) -> None:
    if str(settings.get("peft_type", "LORA")).upper() != "LORA":
        raise settings.unsupported("peft_type", "only LORA adapters are read")
    if settings.get("bias", "none") != "none":
        raise settings.unsupported("bias", _EXTRA_WEIGHTS)
    if str(settings.get("init_lora_weights")).lower().startswith(_PEFT_BASE_CHANGING):
        raise settings.unsupported(
            "init_lora_weights",
            "it changed the base model; save the adapter with PEFT's "
            "path_initial_model_for_weight_conversion",
        )
    for key, value in settings.values.items():
        # PEFT switches each new variant on with a key of this form.
        is_switch = key.startswith("use_") and key != "use_rslora"
        if value and (key in _PEFT_REFUSED or is_switch):
            raise settings.unsupported(key, _PEFT_REFUSED.get(key, _VARIANT))


def _compile(pattern: str) -> re.Pattern[str]:
    """In PEFT, a pattern matches the end of a layer's name, from a dot on."""
    return re.compile(rf"(?:.*\.)?(?:{pattern})")


def _matching(patterns: Mapping[str, float], module: str, default: float) -> float:
    found = (value for pattern, value in patterns.items() if _compile(pattern).fullmatch(module))
    return next(found, default)


def _dropout(settings: Settings, key: str) -> float:
    value = settings.number(key, 0)
    if not 0 <= value < 1:
        raise ValueError(f"{key} must be at least 0 and below 1, got {value}")
    return value


def _names(value: Any) -> list[str]:
    return [str(name) for name in value] if isinstance(value, list) else []
