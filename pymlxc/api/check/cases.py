"""Tiny random models that between them reach every kernel."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pymlxc import core as mx
from pymlxc.packs.quantization import quantize_model_pack

VOCABULARY = 128
# The fused kernels of GPUs take only some widths of head, and Metal's only some counts.
_WIDTH, _HEAD, _STATE, _STATE_HEADS, _EXPERTS, _TAPS = 128, 64, 128, 16, 4, 4
_Shapes = dict[str, tuple[int, ...]]


class Case(NamedTuple):
    """A model of two layers, and how it is trained."""

    config: dict[str, Any]
    dtype: str = "float32"
    bits: int = 0
    pack_length: int = 0
    is_full: bool = False  # Whether the weights are trained, in place of an adapter.


_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": _WIDTH,
    "intermediate_size": _WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": _WIDTH // _HEAD,
    "num_key_value_heads": 1,
    "head_dim": _HEAD,
    "tie_word_embeddings": False,
}
_DENSE = {"model_type": "llama"}
_ROUTED = {
    "model_type": "qwen3_moe",
    "num_experts": _EXPERTS,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": _WIDTH,
}
_RECURRENT = {
    "model_type": "qwen3_5_text",
    "full_attention_interval": 2,
    "linear_conv_kernel_dim": _TAPS,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": _STATE_HEADS,
    "linear_key_head_dim": _STATE,
    "linear_value_head_dim": _STATE,
}
CASES = {
    "dense": Case(_DENSE),
    "bfloat16": Case(_DENSE, dtype="bfloat16"),
    "4-bit": Case(_DENSE, bits=4),
    "full": Case(_DENSE, is_full=True),
    "packed": Case({"model_type": "mistral", "sliding_window": 16}, pack_length=64),
    "experts": Case(_ROUTED, bits=4),
    "recurrent": Case(_RECURRENT),
}


def write_model(case: Case, folder: Path) -> Path:
    """Write the case's pack under `folder`, and return its path."""
    dense, quantised = folder / "dense", folder / "quantised"
    dense.mkdir(parents=True)
    (dense / "config.json").write_text(json.dumps(_COMMON | case.config), encoding="utf-8")
    rng, stored = np.random.default_rng(0), {}
    for name, shape in _shapes(case.config).items():
        values = rng.standard_normal(shape, np.float32) * shape[-1] ** -0.5 + ("norm" in name)
        stored[name] = mx.from_numpy(values).astype(mx.DType.parse(case.dtype))
    mx.save_safetensors(dense / "model.safetensors", stored)
    if case.bits:
        quantize_model_pack(model_path=dense, output_path=quantised, bits=case.bits)
    return quantised if case.bits else dense


def _shapes(config: dict[str, Any]) -> _Shapes:
    table = (VOCABULARY, _WIDTH)
    shapes = _weights("", {"model.embed_tokens": table, "lm_head": table, "model.norm": (_WIDTH,)})
    mlps = [f"mlp.experts.{n}" for n in range(_EXPERTS)] if config is _ROUTED else ["mlp"]
    rest: _Shapes = {"input_layernorm": (_WIDTH,), "post_attention_layernorm": (_WIDTH,)}
    rest |= {f"{mlp}.{x}_proj": (_WIDTH, _WIDTH) for mlp in mlps for x in ("gate", "up", "down")}
    rest |= {"mlp.gate": (_EXPERTS, _WIDTH)} if config is _ROUTED else {}
    first = _delta_net() if config is _RECURRENT else _attention(config)
    for index, mixer in enumerate((first, _attention(config))):
        layer = mixer | _weights("", rest)
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return shapes


def _attention(config: dict[str, Any]) -> _Shapes:
    queries = 2 * _WIDTH if config is _RECURRENT else _WIDTH  # The second half is a gate.
    rows = {"q": queries, "k": _HEAD, "v": _HEAD, "o": _WIDTH}
    shapes: _Shapes = {f"{part}_proj": (count, _WIDTH) for part, count in rows.items()}
    if config["model_type"].startswith("qwen3"):
        shapes |= {"q_norm": (_HEAD,), "k_norm": (_HEAD,)}
    return _weights("self_attn.", shapes)


def _delta_net() -> _Shapes:
    values = _STATE_HEADS * _STATE
    rows = {"qkv": 2 * _STATE + values, "z": values, "a": _STATE_HEADS, "b": _STATE_HEADS}
    shapes: _Shapes = {f"in_proj_{part}": (count, _WIDTH) for part, count in rows.items()}
    shapes |= {"out_proj": (_WIDTH, values), "conv1d": (rows["qkv"], 1, _TAPS), "norm": (_STATE,)}
    rates: _Shapes = {f"linear_attn.{name}": (_STATE_HEADS,) for name in ("A_log", "dt_bias")}
    return _weights("linear_attn.", shapes) | rates


def _weights(prefix: str, shapes: _Shapes) -> _Shapes:
    return {f"{prefix}{module}.weight": shape for module, shape in shapes.items()}
