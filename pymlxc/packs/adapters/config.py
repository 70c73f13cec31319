"""adapter_config.json as go-mlx, mlx-lm, PEFT and pymlxc write it."""

import math
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pymlxc.common.records import errors_about, read_json
from pymlxc.packs.layout import ADAPTER_WEIGHT_FILES, HEAD, TABLE, TABLES, canonical_name
from pymlxc.packs.settings import Settings

GO_MLX, MLX_LM, PEFT, PYMLXC = ADAPTER_FORMATS = tuple(ADAPTER_WEIGHT_FILES)
VERSION = 1  # of pymlxc's own format
PEFT_PREFIX = "base_model.model."

_DEFAULT_RANK = 8
_EXTRA_WEIGHTS = "the adapter changes weights outside its LoRA pairs"
_VARIANT = "this variant does not compute scale * B @ A"
_PEFT_REFUSED = {
    "lora_bias": _EXTRA_WEIGHTS,
    "layer_replication": "the adapter adds layers to the model",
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
    parameters: list[str] = field(default_factory=list)  # PEFT's targets that are not modules
    rank_stabilised: bool = False
    rank_pattern: Mapping[str, int] = field(default_factory=dict)
    alpha_pattern: Mapping[str, float] = field(default_factory=dict)
    dora: bool = False
    token_ids: Mapping[str, list[int] | None] = field(default_factory=dict)  # None is all
    vocab_size: int = 0
    head_follows: bool = False
    base_is_tied: bool | None = None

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
        if settings.get("format") == PYMLXC:
            return _pymlxc(settings, path)
        if {"token_ids", "head_follows"} <= settings.values.keys():
            raise ValueError(
                f"the adapter is in pymlxc's format, but its format key is "
                f"{settings.get('format')!r}; set that back to {PYMLXC!r}, and change formats "
                "with pymlxc convert"
            )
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
        base_model=str(settings.get("base_model", "")),
        rank_stabilised=settings.flag("rslora"),
    )


def _pymlxc(settings: Settings, path: Path) -> AdapterConfig:
    if settings.integer("version") != VERSION:
        raise settings.unsupported("version", "a newer pymlxc wrote this adapter")
    is_stated = settings.get("base_is_tied") is not None
    return replace(
        _go_mlx(settings, path),
        format=PYMLXC,
        dora=settings.flag("dora"),
        token_ids=_token_ids(settings, "token_ids", settings.section("token_ids").values),
        vocab_size=settings.integer("vocab_size", 0, minimum=0),
        head_follows=settings.flag("head_follows"),
        base_is_tied=settings.flag("base_is_tied") if is_stated else None,
    )


def _mlx_lm(settings: Settings) -> AdapterConfig:
    kind = settings.get("fine_tune_type", "lora")
    if kind not in ("lora", "dora"):
        raise settings.unsupported("fine_tune_type", "make a model of it with mlx_lm.fuse")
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
        base_model=_base(settings, "model"),
        dora=kind == "dora" or settings.flag("use_dora"),
        head_follows=True,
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
    indices = settings.get("trainable_token_indices") or {}
    by_layer = indices if isinstance(indices, dict) else {TABLE: indices}
    some = _token_ids(settings, "trainable_token_indices", by_layer)
    whole = dict.fromkeys(_names(settings.get("modules_to_save")))
    return AdapterConfig(
        PEFT,
        rank,
        alpha=settings.number("lora_alpha", 8.0) * (math.sqrt(rank) if stabilised else 1),
        dropout=_dropout(settings, "lora_dropout"),
        targets=_names(settings.get("target_modules")),
        base_model=_base(settings, "base_model_name_or_path"),
        parameters=_names(settings.get("target_parameters")),
        rank_stabilised=stabilised,
        rank_pattern={pattern: ranks.integer(pattern) for pattern in ranks.values},
        alpha_pattern={pattern: alphas.number(pattern, 0) for pattern in alphas.values},
        dora=settings.flag("use_dora"),
        token_ids=some | _token_ids(settings, "modules_to_save", whole),
        head_follows=TABLE in some and some.get(HEAD, some[TABLE]) == some[TABLE],
    )


def _base(settings: Settings, key: str) -> str:
    name, revision = str(settings.get(key, "")), settings.get("revision")
    return f"{name}@{revision}" if name and revision and not Path(name).exists() else name


def _token_ids(
    settings: Settings, key: str, by_layer: Mapping[str, Any]
) -> dict[str, list[int] | None]:
    found = {}
    for name, ids in by_layer.items():
        if canonical_name(name) not in TABLES:
            raise settings.unsupported(key, f"only {TABLE} and {HEAD} can be replaced")
        is_list = isinstance(ids, list) and all(type(i) is int and i >= 0 for i in ids)
        if ids is not None and not (is_list and 0 < len(ids) == len(set(ids))):
            raise ValueError(f"{key} must list different token ids, got {ids!r:.60}")
        found[canonical_name(name)] = ids
    return found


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
        is_switch = key.startswith("use_") and key not in ("use_rslora", "use_dora")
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
