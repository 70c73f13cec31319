"""The config.json of a GGUF model: what llama.cpp would run, in transformers' words."""

from pathlib import Path
from typing import Any

import numpy as np

from pymlxc.common.records import errors_about, read_json
from pymlxc.packs.families import FAMILIES
from pymlxc.packs.families.family import Family, GGUFForm
from pymlxc.packs.gguf_info import read_gguf_info
from pymlxc.packs.gguf_model import blocks
from pymlxc.packs.gguf_model.file import GGUFFile, open_gguf
from pymlxc.packs.gguf_model.names import ROPE_FACTORS, canonical_names
from pymlxc.packs.gguf_model.vocabulary import token_ids
from pymlxc.packs.layers import FULL, MAX_LAYERS, SLIDING
from pymlxc.packs.layout import CONFIG_FILE, listed
from pymlxc.packs.rope import ORIGINAL_LENGTH, RopeConfig
from pymlxc.packs.settings import Settings

# llama.cpp's architectures that load, with transformers' model type and class.
_ARCHITECTURES = {
    "llama": ("llama", "Llama"),
    "smollm3": ("smollm3", "SmolLM3"),
    "qwen2": ("qwen2", "Qwen2"),
    "qwen3": ("qwen3", "Qwen3"),
    "qwen3moe": ("qwen3_moe", "Qwen3Moe"),
    "gemma2": ("gemma2", "Gemma2"),
    "gemma3": ("gemma3_text", "Gemma3"),
}
_SIZES = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
}
_EXPERTS = {
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
# llama.cpp's results do not depend on these, unless they are read below.
_INERT: tuple[str, ...] = (
    "vocab_size",
    "pooling_type",
    "attention.sliding_window",
    "rope.scaling.finetuned",
)
_INERT += ("rope.scaling.original_context_length", "vision.", "mm.")
_ORIGINAL = "use the safetensors model that it was made from"


class _Keys(Settings):
    """Notes the keys that are asked for, so that the others can be refused."""

    def __init__(self, model: GGUFFile) -> None:
        super().__init__(model.section(model.architecture).values, model.architecture)
        self.unread = {key for key, value in self.values.items() if value}

    def get(self, key: str, default: Any = None) -> Any:
        self.unread.discard(key)
        return super().get(key, default)

    def must_be(self, key: str, expected: object) -> None:
        if self.get(key, expected) != expected:
            raise self.unsupported(key, f"only {expected} is")


def family_of(model: GGUFFile) -> tuple[Family, GGUFForm]:
    """The family of a model under llama.cpp's names. Any other architecture is refused."""
    if (kind := model.header.metadata.get("general.type", "model")) in ("adapter", "imatrix"):
        raise ValueError(f"it holds llama.cpp's {kind}, and no model")
    if model.architecture not in _ARCHITECTURES:
        raise ValueError(
            f"the GGUF architecture {model.architecture!r} does not load; those that do are "
            f"{', '.join(_ARCHITECTURES)}; {_ORIGINAL}"
        )
    forms = ((family, family.gguf) for family in FAMILIES.values() if family.gguf)
    return next(pair for pair in forms if pair[1].architecture == model.architecture)


def gguf_config(path: Path) -> dict[str, Any]:
    """The content of config.json for a GGUF file."""
    model = open_gguf(path)
    with errors_about(path):
        if not model.is_bare:
            config = _stated(model)
        elif (beside := path.with_name(CONFIG_FILE)).exists():
            config = read_json(beside)
        else:
            raise ValueError(
                f"it holds only weights, and needs the model's {CONFIG_FILE} beside it"
            )
        return config | _quantization(model)


def tensor_names(model: GGUFFile) -> dict[str, str]:
    """Our name for each tensor that holds weights, by the file's."""
    if model.is_bare:
        return {name: name for name in model.tensors}
    return canonical_names(model.tensors, *family_of(model))


def _stated(model: GGUFFile) -> dict[str, Any]:
    (family, form), keys = family_of(model), _Keys(model)
    model_type, stem = _ARCHITECTURES[model.architecture]
    if (table := model.tensors.get("token_embd.weight")) is None:
        raise ValueError("it has no tensor token_embd.weight")
    config: dict[str, Any] = {"model_type": model_type, "architectures": [f"{stem}ForCausalLM"]}
    config |= {ours: keys.integer(theirs) for ours, theirs in _SIZES.items()}
    heads = config["num_attention_heads"]
    head_dim = keys.integer("attention.key_length", config["hidden_size"] // heads)
    config |= token_ids(model) | {
        "vocab_size": table.shape[0],
        "num_key_value_heads": keys.integer("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "rms_norm_eps": keys.positive("attention.layer_norm_rms_epsilon"),
        "rope_theta": keys.positive("rope.freq_base", 1e4),
        "tie_word_embeddings": "output.weight" not in model.tensors,
    }
    for key, tensor in (("attention_bias", "attn_q"), ("mlp_bias", "ffn_up")):
        if key in family.features:
            config[key] = f"blk.0.{tensor}.bias" in model.tensors
    if model.architecture == "qwen3moe":
        config |= {ours: keys.integer(theirs) for ours, theirs in _EXPERTS.items()}
        config["norm_topk_prob"] = True
    if form.sliding_window:
        config |= _gemma(keys, family, form, config)
    config["rope_scaling"] = _rope_scaling(keys, model, config["rope_theta"], head_dim)
    keys.must_be("attention.value_length", head_dim)
    keys.must_be("rope.dimension_count", head_dim)
    keys.must_be("rope.scaling.attn_factor", 1)
    keys.must_be("attention.causal", True)
    if unread := sorted(key for key in keys.unread if not key.startswith(_INERT)):
        raise ValueError(
            f"a {model.architecture} model with the settings {listed(unread)} is not supported"
        )
    return config


def _gemma(keys: _Keys, family: Family, form: GGUFForm, config: dict[str, Any]) -> dict[str, Any]:
    defaults, depth = family.defaults, config["num_hidden_layers"]
    found: dict[str, Any] = {}
    for key in family.features & {"attn_logit_softcapping", "final_logit_softcapping"}:
        found[key] = keys.optional(key) or defaults.get(key)
    if form.plain_sliding_rope:
        found["rope_local_base_freq"] = keys.positive("rope.freq_base_swa", 1e4)
    else:
        keys.must_be("rope.freq_base_swa", config["rope_theta"])
    usual_window = 0 if form.plain_sliding_rope else defaults["sliding_window"]
    window = keys.integer("attention.sliding_window", usual_window, minimum=0)
    found["sliding_window"] = window or config["max_position_embeddings"]
    key = "attention.sliding_window_pattern"
    if isinstance(slides := keys.get(key), list):
        found["layer_types"] = [SLIDING if each else FULL for each in slides]
    else:
        period = keys.integer(key, defaults["sliding_window_pattern"]) if window else 1
        found["sliding_window_pattern"] = period
        # transformers reads the period for Gemma 3 only.
        layers = range(min(depth, MAX_LAYERS))
        found["layer_types"] = [SLIDING if (i + 1) % period else FULL for i in layers]
    wide = config["hidden_size"] // config["num_attention_heads"]
    found["query_pre_attn_scalar"] = wide if depth == form.rescaled_depth else config["head_dim"]
    return dict(sorted(found.items()))


def _rope_scaling(keys: _Keys, model: GGUFFile, theta: float, size: int) -> dict[str, Any] | None:
    kind = keys.get("rope.scaling.type", "linear")
    factor = keys.optional("rope.scaling.factor") or keys.optional("rope.scale_linear") or 1.0
    if kind not in ("none", "linear", "yarn"):
        raise keys.unsupported("rope.scaling.type")
    is_scaled = kind != "none" and factor != 1
    if ROPE_FACTORS in model.tensors:
        tensor = model.tensors[ROPE_FACTORS]
        if is_scaled or (tensor.kind.name, tensor.shape) != ("F32", (size // 2,)):
            raise ValueError(
                f"{ROPE_FACTORS} must be {size // 2} floats, and the only rope scaling"
            )
        return _from_factors(next(tensor.rows()).view("<f4")[0].tolist(), theta)
    if not is_scaled:
        return None
    scaling = {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        context = keys.integer("context_length")
        scaling[ORIGINAL_LENGTH] = keys.integer("rope.scaling.original_context_length", context)
        scaling["beta_fast"] = keys.positive("rope.scaling.yarn_beta_fast", 32)
        scaling["beta_slow"] = keys.positive("rope.scaling.yarn_beta_slow", 1)
    return scaling


def _from_factors(factors: list[float], theta: float) -> dict[str, Any]:
    """Llama 3's rule if that gives these factors, which every runtime reads; or else the list."""
    if not all(0 < factor < np.inf for factor in factors):
        raise ValueError(f"{ROPE_FACTORS} must hold positive numbers")
    size, most = 2 * len(factors), max(factors)
    slowed = RopeConfig(theta=theta).inverse_frequencies(size) / factors
    for length in (8192, *(2**power for power in range(4, 21))):
        rule = RopeConfig("llama3", theta, most, length, slow_turns=1, fast_turns=4)
        if np.allclose(rule.inverse_frequencies(size), slowed, rtol=1e-5, atol=0):
            blend = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL_LENGTH: length}
            return {"rope_type": "llama3", "factor": most, **blend}
    lists = {"short_factor": factors, "long_factor": factors}
    return {"rope_type": "longrope", "factor": 1.0, "attention_factor": 1.0, **lists}


def _quantization(model: GGUFFile) -> dict[str, Any]:
    """The file's nominal width, then each layer that MLX holds at another."""
    widths = {
        ours.removesuffix(".weight"): bits
        for name, ours in tensor_names(model).items()
        if (bits := blocks.affine_bits(model.tensors[name]))
    }
    nominal = read_gguf_info(model.path).quant_bits
    if not widths and not nominal:
        return {}
    table: dict[str, Any] = {"group_size": blocks.GROUP_SIZE, "bits": max(nominal or 8, 2)}
    others = {
        name: table | {"bits": bits} for name, bits in widths.items() if bits != table["bits"]
    }
    return {"quantization": table | others}
