"""A GGUF model's rotary settings, as config.json states them."""

import math
from typing import Any

import numpy as np

from pymlxc.packs.families.family import Family
from pymlxc.packs.gguf_model.file import GGUFFile
from pymlxc.packs.gguf_model.keys import Keys
from pymlxc.packs.gguf_model.names import LONGROPE_FACTORS, ROPE_FACTORS
from pymlxc.packs.rope import ORIGINAL_LENGTH, PARTIAL, RopeConfig

_NEVER = 1e29  # slows a pair until it stands still


def rope_config(keys: Keys, model: GGUFFile, head_dim: int, family: Family) -> dict[str, Any]:
    """The base, the scaling, and how much of a head is rotated."""
    theta = keys.positive("rope.freq_base", 1e4)
    config: dict[str, Any] = {"rope_theta": theta}
    if not family.partial_rotary:
        keys.must_be("rope.dimension_count", head_dim)
    size = keys.integer("rope.dimension_count", head_dim)
    config["rope_scaling"] = _rope_scaling(keys, model, theta, size)
    if any(name in model.tensors for name in LONGROPE_FACTORS.values()):
        if config["rope_scaling"] or not (family.gguf and "longrope" in family.gguf.rope_types):
            raise ValueError("long and short rotary factors load only as Phi's one rope scaling")
        config |= _longrope(keys, model, size)
    elif (config["rope_scaling"] or {}).get("rope_type") != "yarn":
        keys.must_be("rope.scaling.attn_factor", 1)
    return config | ({PARTIAL: size / head_dim} if family.partial_rotary else {})


def _longrope(keys: Keys, model: GGUFFile, size: int) -> dict[str, Any]:
    original = keys.integer("rope.scaling.original_context_length", keys.integer("context_length"))
    scaling = {key: _factors(model, name, size) for key, name in LONGROPE_FACTORS.items()}
    magnitude = {"attention_factor": keys.positive("rope.scaling.attn_factor", 1)}
    return {ORIGINAL_LENGTH: original, "rope_scaling": {"type": "longrope"} | scaling | magnitude}


def _factors(model: GGUFFile, name: str, size: int) -> list[float]:
    """By how much each rotary pair is slowed."""
    tensor = model.tensors.get(name)
    if tensor is None or (tensor.kind.name, tensor.shape) != ("F32", (size // 2,)):
        raise ValueError(f"{name} must be {size // 2} floats")
    factors: list[float] = next(tensor.rows()).view("<f4")[0].tolist()
    if not all(0 < factor < np.inf for factor in factors):
        raise ValueError(f"{name} must hold positive numbers")
    return factors


def _rope_scaling(keys: Keys, model: GGUFFile, theta: float, size: int) -> dict[str, Any] | None:
    kind = keys.get("rope.scaling.type", "linear")
    factor = keys.optional("rope.scaling.factor") or keys.optional("rope.scale_linear") or 1.0
    if kind not in ("none", "linear", "yarn"):
        raise keys.unsupported("rope.scaling.type")
    is_scaled = kind != "none" and factor != 1
    if ROPE_FACTORS in model.tensors:
        if is_scaled:
            raise ValueError(f"{ROPE_FACTORS} must be the only rope scaling")
        return _from_factors(_factors(model, ROPE_FACTORS, size), theta)
    if not is_scaled:
        return None
    return {"rope_type": kind, "factor": factor} | (_yarn(keys, factor) if kind == "yarn" else {})


def _yarn(keys: Keys, factor: float) -> dict[str, Any]:
    # Converters put a config's magnitude under either key. Any but YaRN's own is ambiguous.
    usual = 1 + 0.1 * math.log(factor)
    for key, neutral in (("rope.scaling.yarn_attn_factor", usual), ("rope.scaling.attn_factor", 1)):
        value = keys.positive(key, neutral)
        if value != neutral and not math.isclose(value, usual, rel_tol=1e-4):
            raise keys.unsupported(key, f"only YaRN's own magnitude, {usual:.4f}, is")
    context = keys.integer("context_length")
    found: dict[str, Any] = {
        ORIGINAL_LENGTH: keys.integer("rope.scaling.original_context_length", context),
        "beta_fast": keys.positive("rope.scaling.yarn_beta_fast", 32),
        "beta_slow": keys.positive("rope.scaling.yarn_beta_slow", 1),
    }
    return found if keys.flag("rope.scaling.yarn_truncate", True) else found | {"truncate": False}


def _from_factors(factors: list[float], theta: float) -> dict[str, Any]:
    """The rule that gives these factors, Gemma 4's or Llama 3's; or else the list."""
    turning = sum(factor < _NEVER for factor in factors)
    if turning < len(factors) and factors[:turning] == [1] * turning:
        return {"rope_type": "proportional", PARTIAL: turning / len(factors)}
    size, most = 2 * len(factors), max(factors)
    slowed = RopeConfig(theta=theta).inverse_frequencies(size) / factors
    for length in (8192, *(2**power for power in range(4, 21))):
        rule = RopeConfig("llama3", theta, most, length, slow_turns=1, fast_turns=4)
        if np.allclose(rule.inverse_frequencies(size), slowed, rtol=1e-5, atol=0):
            blend = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL_LENGTH: length}
            return {"rope_type": "llama3", "factor": most, **blend}
    lists = {"short_factor": factors, "long_factor": factors}
    return {"rope_type": "longrope", "factor": 1.0, "attention_factor": 1.0, **lists}
