"""config.json in its old and current spellings, normalised for the one decoder."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pymlxc.common.records import read_json
from pymlxc.packs.architectures import FAMILIES, SUPPORTED_ARCHITECTURES, Family, architecture_of
from pymlxc.packs.layout import CONFIG_FILE, GENERATION_CONFIG_FILE, canonical_name
from pymlxc.packs.rope import RopeConfig, parse_rope
from pymlxc.packs.settings import Settings

__all__ = [
    "SUPPORTED_ARCHITECTURES",
    "DecoderConfig",
    "ExpertsConfig",
    "LayerConfig",
    "QuantizationConfig",
    "architecture_of",
    "generation_eos_ids",
    "load_config",
    "parse_config",
]

MAX_LAYERS = 4096
QUANTIZATION_BITS = (2, 3, 4, 5, 6, 8)
QUANTIZATION_GROUPS = (32, 64, 128)

_FULL, _SLIDING = "full_attention", "sliding_attention"
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
# Keys that change what a model computes, and that a family must act on or refuse when set.
_FEATURES = frozenset().union(*(family.features for family in FAMILIES.values())) | {
    "attention_chunk_size",
    "attention_dropout",
    "attention_multiplier",
    "clip_qkv",
    "dual_chunk_attention_config",
    "embedding_multiplier",
    "interleaved_sliding_window",
    "logit_scale",
    "logits_scaling",
    "model_file",
    "no_rope_layers",
    "num_local_experts",
    "residual_multiplier",
    "rope_interleaved",
    "rope_traditional",
    "transformers_weights",
    "use_mrope",
}


@dataclass(frozen=True)
class QuantizationConfig:
    """MLX's affine format: `bits` a weight, with a scale and a bias for each `group_size`."""

    group_size: int = 64
    bits: int = 4


@dataclass(frozen=True)
class ExpertsConfig:
    """A mixture of `count` gated MLPs, of which each token uses `top_k`."""

    count: int
    top_k: int
    intermediate_size: int


@dataclass(frozen=True)
class LayerConfig:
    """What may differ from one decoder layer to the next."""

    head_dim: int
    num_kv_heads: int
    intermediate_size: int
    window: int  # positions that a query sees, itself included; 0 for all
    rope: RopeConfig
    keys_are_values: bool = False  # no v_proj: k_proj's output serves as both
    kv_source: int | None = None  # an earlier layer whose keys and values this one reads
    mixer: str = "attention"  # the kind of block that passes information between positions
    feed_forward: str = "mlp"  # or "mlp_and_experts", a mixture that runs beside the MLP


@dataclass(frozen=True)
class DecoderConfig:
    """A text decoder, whichever family and version of transformers described it."""

    architecture: str
    vocab_size: int
    hidden_size: int
    num_heads: int
    context_length: int
    layers: tuple[LayerConfig, ...]
    activation: str  # "silu" or "gelu_tanh"
    rms_norm_eps: float
    query_scale: float  # multiplies attention scores
    attention_softcap: float
    logit_softcap: float
    attention_bias: bool
    mlp_bias: bool
    tie_word_embeddings: bool
    per_layer_input_size: int
    experts: ExpertsConfig | None
    eos_token_ids: tuple[int, ...]
    quantization: QuantizationConfig | None
    layer_quantization: Mapping[str, QuantizationConfig | None]
    raw: Mapping[str, Any] = field(compare=False, repr=False)  # config.json as it was read

    @property
    def family(self) -> Family:
        """The traits that the architecture implies."""
        return FAMILIES[self.architecture]

    @property
    def num_layers(self) -> int:
        """The number of decoder layers."""
        return len(self.layers)

    def quantization_for(self, layer: str) -> QuantizationConfig | None:
        """The settings for a layer such as `model.layers.0.mlp.up_proj`, if it has scales."""
        return self.layer_quantization.get(canonical_name(layer), self.quantization)


def load_config(root: str | os.PathLike[str]) -> DecoderConfig:
    """Read the config.json of a model folder. Whatever we would ignore is refused by name."""
    path = Path(root) / CONFIG_FILE
    raw = read_json(path)
    try:
        return parse_config(raw)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def generation_eos_ids(root: Path) -> tuple[int, ...]:
    """The stop tokens in a model folder's generation_config.json, if it has one."""
    path = root / GENERATION_CONFIG_FILE
    settings = Settings(read_json(path) if path.exists() else {})
    try:
        return _token_ids(settings.get("eos_token_id", []))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def parse_config(raw: Mapping[str, Any]) -> DecoderConfig:
    """Normalise a parsed config.json."""
    architecture = architecture_of(raw)
    if architecture not in FAMILIES:
        problem = f"architecture {architecture!r} is not supported"
        raise ValueError(
            f"{problem if architecture else 'model_type is missing'}; "
            f"the supported architectures are {', '.join(SUPPORTED_ARCHITECTURES)}"
        )
    family, outer = FAMILIES[architecture], Settings(raw)
    stated = outer.section("text_config") if outer.get("text_config") else outer
    _refuse_unknown_features(stated, family)
    text = Settings({**family.defaults, **stated.values})
    layers = _layers(text, architecture)
    per_layer_input_size = text.integer("hidden_size_per_layer_input", 0, minimum=0)
    vocab_size = text.integer("vocab_size")
    if per_layer_input_size and text.integer("vocab_size_per_layer_input") != vocab_size:
        raise text.unsupported("vocab_size_per_layer_input", "it must equal vocab_size")
    quantization, layer_quantization = _quantization(outer, text)
    return DecoderConfig(
        architecture=architecture,
        vocab_size=vocab_size,
        hidden_size=text.integer("hidden_size"),
        num_heads=text.integer("num_attention_heads"),
        context_length=text.integer("max_position_embeddings"),
        layers=layers,
        activation=_activation(text, family),
        rms_norm_eps=text.positive("rms_norm_eps", 1e-6),
        query_scale=text.positive("query_pre_attn_scalar", layers[0].head_dim) ** -0.5,
        attention_softcap=text.optional("attn_logit_softcapping"),
        logit_softcap=text.optional("final_logit_softcapping"),
        attention_bias=text.flag("attention_bias"),
        mlp_bias=text.flag("mlp_bias"),
        tie_word_embeddings=outer.flag("tie_word_embeddings", text.flag("tie_word_embeddings")),
        per_layer_input_size=per_layer_input_size,
        experts=_experts(text),
        eos_token_ids=_token_ids(outer.get("eos_token_id", text.get("eos_token_id", []))),
        quantization=quantization,
        layer_quantization=layer_quantization,
        raw=raw,
    )


def _refuse_unknown_features(text: Settings, family: Family) -> None:
    # layer_types is checked entry by entry, since a list of full layers asks for nothing.
    for key in sorted(_FEATURES - family.features - {"layer_types"}):
        if text.get(key) and not (key == "attention_bias" and family.qkv_bias):
            raise text.unsupported(key, "remove it if the model does not depend on it")
    # "vision" concerns image tokens only.
    if text.get("use_bidirectional_attention", False) not in (False, "vision"):
        raise text.unsupported("use_bidirectional_attention")
    if not text.flag("is_causal", True):
        raise text.unsupported("is_causal")


def _activation(text: Settings, family: Family) -> str:
    key = "hidden_activation" if "hidden_activation" in family.defaults else "hidden_act"
    name = text.get(key, family.defaults.get(key, "silu"))
    if not isinstance(name, str) or name not in _ACTIVATIONS:
        raise text.unsupported(key, f"the supported activations are {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def _experts(text: Settings) -> ExpertsConfig | None:
    if not text.flag("enable_moe_block"):
        return None
    count, top_k = text.integer("num_experts"), text.integer("top_k_experts")
    if top_k > count:
        raise text.unsupported("top_k_experts", f"there are only {count} experts")
    return ExpertsConfig(count, top_k, text.integer("moe_intermediate_size"))


def _token_ids(value: object) -> tuple[int, ...]:
    ids = value if isinstance(value, list) else [value]
    return tuple(Settings({"eos_token_id": i}).integer("eos_token_id", minimum=-1) for i in ids)


def _layers(text: Settings, architecture: str) -> tuple[LayerConfig, ...]:
    kinds = _layer_kinds(text, architecture)
    first_shared = len(kinds) - text.integer("num_kv_shared_layers", 0, minimum=0)
    ropes = {kind: _rope(text, kind) for kind in dict.fromkeys(kinds)}
    overrides = _layer_overrides(text, kinds)
    layers: list[LayerConfig] = []
    last_of_kind: dict[str, int] = {}
    for index, kind in enumerate(kinds):
        if index < first_shared:
            own = Settings({**text.values, **overrides.get(index, {})})
            layers.append(_layer(own, kind, ropes[kind]))
            last_of_kind[kind] = index
            continue
        if kind not in last_of_kind:
            raise text.unsupported("num_kv_shared_layers", f"no {kind} layer is left to share")
        source = layers[last_of_kind[kind]]
        width = source.intermediate_size * (2 if text.flag("use_double_wide_mlp") else 1)
        layers.append(replace(source, intermediate_size=width, kv_source=last_of_kind[kind]))
    return tuple(layers)


def _layer(text: Settings, kind: str, rope: RopeConfig) -> LayerConfig:
    heads = text.integer("num_attention_heads")
    kv_heads = text.integer("num_key_value_heads", heads)
    head_dim = text.integer("head_dim", text.integer("hidden_size") // heads)
    if heads % kv_heads:
        raise text.unsupported("num_key_value_heads", f"it must divide the {heads} query heads")
    if head_dim % 2:
        raise ValueError(f"head_dim must be even for rotary positions, got {head_dim}")
    return LayerConfig(
        head_dim=head_dim,
        num_kv_heads=kv_heads,
        intermediate_size=text.integer("intermediate_size"),
        window=text.integer("sliding_window") if kind == _SLIDING else 0,
        rope=rope,
        keys_are_values=kind == _FULL and text.flag("attention_k_eq_v"),
        feed_forward="mlp_and_experts" if text.flag("enable_moe_block") else "mlp",
    )


def _layer_kinds(text: Settings, architecture: str) -> list[str]:
    count = text.integer("num_hidden_layers")
    if count > MAX_LAYERS:
        raise text.unsupported("num_hidden_layers", f"the limit is {MAX_LAYERS}")
    family = FAMILIES[architecture]
    slides = bool(text.get("sliding_window"))
    if "use_sliding_window" in family.features:
        slides = slides and text.flag("use_sliding_window")
    kinds = text.get("layer_types")
    if kinds is None:
        period = text.integer("sliding_window_pattern", count + 1)
        start = text.integer("max_window_layers", 0, minimum=0)
        kinds = [
            _SLIDING if slides and index >= start and (index + 1) % period else _FULL
            for index in range(count)
        ]
    allowed = (_FULL, _SLIDING) if slides else (_FULL,)
    if not isinstance(kinds, list) or len(kinds) != count or any(k not in allowed for k in kinds):
        raise text.unsupported("layer_types", f"give {' or '.join(allowed)} for {count} layers")
    return [*kinds[:-1], _FULL] if architecture == "gemma4" else kinds


def _layer_overrides(text: Settings, kinds: list[str]) -> dict[int, Mapping[str, Any]]:
    """Head sizes by layer, from `per_layer_config` or the older `global_...` keys."""
    if text.get("per_layer_config") is None:
        wide = {}
        if text.get("global_head_dim"):
            wide["head_dim"] = text.integer("global_head_dim")
        if text.flag("attention_k_eq_v") and text.get("num_global_key_value_heads"):
            wide["num_key_value_heads"] = text.integer("num_global_key_value_heads")
        return {index: wide for index, kind in enumerate(kinds) if kind == _FULL}
    table, overrides = text.section("per_layer_config"), {}
    for name in table.values:
        entry = table.section(name)
        if not name.isdecimal() or int(name) >= len(kinds):
            raise table.unsupported(name, "there is no such layer")
        for key in entry.values.keys() - {"head_dim", "num_key_value_heads"}:
            raise entry.unsupported(key)
        overrides[int(name)] = entry.values
    return overrides


def _rope(text: Settings, kind: str) -> RopeConfig:
    if text.positive("partial_rotary_factor", 1.0) != 1:
        raise text.unsupported("partial_rotary_factor")
    current = text.section("rope_parameters")
    by_kind = _FULL in current.values or _SLIDING in current.values
    if by_kind:
        current = current.section(kind)
    theta, length = text.positive("rope_theta", 1e4), text.integer("max_position_embeddings")
    # Gemma's sliding layers have their own base, and the old scaling key does not reach them.
    if kind == _SLIDING and (by_kind or text.get("rope_local_base_freq")):
        local = current if by_kind else Settings({})
        return parse_rope(local, text.positive("rope_local_base_freq", theta), length)
    if text.get("rope_scaling"):
        theta = current.positive("rope_theta", theta)
        return parse_rope(text.section("rope_scaling"), theta, length)
    return parse_rope(current, theta, length)


def _quantization(
    outer: Settings, text: Settings
) -> tuple[QuantizationConfig | None, dict[str, QuantizationConfig | None]]:
    """The model's setting, and those of the layers that differ from it."""
    holder = outer if outer.get("quantization") or outer.get("quantization_config") else text
    table = holder.section("quantization" if holder.get("quantization") else "quantization_config")
    if not table.values:
        return None, {}
    if table.get("quant_method"):
        raise table.unsupported("quant_method", "use the dense model or MLX's affine weights")
    default = _affine(table, QuantizationConfig())
    layers: dict[str, QuantizationConfig | None] = {}
    for name, value in table.values.items():
        if value is False:
            layers[canonical_name(name)] = None
        elif isinstance(value, Mapping):
            layers[canonical_name(name)] = _affine(table.section(name), default)
    return default, layers


def _affine(settings: Settings, default: QuantizationConfig) -> QuantizationConfig:
    if settings.get("mode", "affine") != "affine":
        raise settings.unsupported("mode", "only affine weights are read")
    group_size = settings.integer("group_size", default.group_size)
    bits = settings.integer("bits", default.bits)
    if group_size not in QUANTIZATION_GROUPS:
        raise settings.unsupported("group_size", f"MLX has {QUANTIZATION_GROUPS}")
    if bits not in QUANTIZATION_BITS:
        raise settings.unsupported("bits", f"MLX has {QUANTIZATION_BITS}")
    return QuantizationConfig(group_size, bits)
