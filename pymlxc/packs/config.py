"""config.json in its old and current spellings, normalised for the one decoder."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pymlxc.common.records import errors_about, read_json
from pymlxc.packs.families import FAMILIES, WRAPPERS, architecture_of
from pymlxc.packs.families.family import Family
from pymlxc.packs.gguf_model.config import gguf_config
from pymlxc.packs.layers import ExpertsConfig as ExpertsConfig, LayerConfig as LayerConfig
from pymlxc.packs.layout import CONFIG_FILE, GENERATION_CONFIG_FILE, canonical_name
from pymlxc.packs.rope import PARTIAL
from pymlxc.packs.schemes import QuantizationConfig as QuantizationConfig, read_quantization
from pymlxc.packs.settings import Settings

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
    "clip_qkv",
    "dual_chunk_attention_config",
    "interleaved_sliding_window",
    "logit_scale",
    "model_file",
    "rope_interleaved",
    "rope_traditional",
    "transformers_weights",
    "use_mrope",
}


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
    embedding_scale: float
    residual_scale: float  # multiplies what each block adds
    logit_scale: float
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
    """Read the config of a model folder or GGUF file. What we would ignore is refused by name."""
    root = Path(root)
    raw = read_config(root)
    with errors_about(root if root.is_file() else root / CONFIG_FILE):
        return parse_config(raw)


def read_config(root: Path) -> dict[str, Any]:
    """A folder's config.json, or the same for a GGUF file."""
    return gguf_config(root) if root.is_file() else read_json(root / CONFIG_FILE)


def generation_eos_ids(root: Path) -> tuple[int, ...]:
    """The stop tokens in a model folder's generation_config.json, if it has one."""
    path = root / GENERATION_CONFIG_FILE
    settings = Settings(read_json(path) if path.exists() else {})
    with errors_about(path):
        return _token_ids(settings.get("eos_token_id", []))


def parse_config(raw: Mapping[str, Any]) -> DecoderConfig:
    """Normalise a parsed config.json."""
    architecture = architecture_of(raw)
    if architecture not in FAMILIES:
        problem = f"architecture {architecture!r} is not supported"
        raise ValueError(
            f"{problem if architecture else 'model_type is missing'}; "
            f"the supported architectures are {', '.join([*FAMILIES, *WRAPPERS])}"
        )
    family, outer = FAMILIES[architecture], Settings(raw)
    stated = outer.section("text_config") if outer.get("text_config") else outer
    text = Settings(family.respelled({**family.defaults, **_honoured(stated, family)}))
    if text.get("rope_parameters") is None:
        text = text.changed(rope_parameters=family.defaults.get("rope_parameters"))
    layers = tuple(family.read_layers(text))
    if not family.partial_rotary and (part := min(layer.rope.part for layer in layers)) != 1:
        raise Settings({PARTIAL: part}).unsupported(PARTIAL, f"{architecture} rotates whole heads")
    quantization, layer_quantization = read_quantization(outer, text)
    return DecoderConfig(
        architecture=architecture,
        vocab_size=text.integer("vocab_size"),
        hidden_size=text.integer("hidden_size"),
        num_heads=text.integer("num_attention_heads"),
        context_length=text.integer("max_position_embeddings"),
        layers=layers,
        activation=_activation(text, family),
        rms_norm_eps=text.positive("rms_norm_eps", 1e-6),
        query_scale=text.optional("attention_multiplier")
        or text.positive("query_pre_attn_scalar", layers[0].head_dim) ** -0.5,
        embedding_scale=text.integer("hidden_size") ** 0.5
        if family.scaled_embeddings
        else text.positive("embedding_multiplier", 1.0),
        residual_scale=text.positive("residual_multiplier", 1.0),
        logit_scale=1 / text.positive("logits_scaling", 1.0),
        attention_softcap=text.optional("attn_logit_softcapping"),
        logit_softcap=text.optional("final_logit_softcapping"),
        attention_bias=text.flag("attention_bias"),
        mlp_bias=text.flag("mlp_bias"),
        tie_word_embeddings=ties_embeddings(raw, family),
        per_layer_input_size=text.integer("hidden_size_per_layer_input", 0, minimum=0),
        experts=family.read_experts(text),
        eos_token_ids=_token_ids(outer.get("eos_token_id", text.get("eos_token_id", []))),
        quantization=quantization,
        layer_quantization=layer_quantization,
        raw=raw,
    )


def ties_embeddings(raw: Mapping[str, Any], family: Family) -> bool:
    """Whether a parsed config.json makes the embedding serve as the output head."""
    key, outer = "tie_word_embeddings", Settings(family.respelled(raw))
    inner = outer.section("text_config").flag(key, family.defaults.get(key, False))
    return outer.flag(key, inner or raw.get("model_type") in WRAPPERS)


def _honoured(text: Settings, family: Family) -> dict[str, Any]:
    """The config without features that the family lacks. One that is switched on is refused."""
    # layer_types is checked entry by entry, since a list of full layers asks for nothing.
    lacking = (_FEATURES - family.features - {"layer_types"}) | family.refused
    for key in sorted(lacking):
        if text.get(key) and not (key == "attention_bias" and family.qkv_bias):
            raise text.unsupported(key, "remove it if the model does not depend on it")
    # "vision" concerns image tokens only.
    if text.get("use_bidirectional_attention", False) not in (False, "vision"):
        raise text.unsupported("use_bidirectional_attention")
    if not text.flag("is_causal", True):
        raise text.unsupported("is_causal")
    return {key: value for key, value in text.values.items() if value or key not in lacking}


def _activation(text: Settings, family: Family) -> str:
    key = "hidden_activation" if "hidden_activation" in family.defaults else "hidden_act"
    name = text.get(key, family.defaults.get(key, "silu"))
    if not isinstance(name, str) or name not in _ACTIVATIONS:
        raise text.unsupported(key, f"the supported activations are {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def _token_ids(value: object) -> tuple[int, ...]:
    ids = value if isinstance(value, list) else [value]
    return tuple(Settings({"eos_token_id": i}).integer("eos_token_id", minimum=-1) for i in ids)
