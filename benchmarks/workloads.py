"""The models, adapters and rows that all contenders are given."""

import functools
import json
import math
import os
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import pymlxc as mlx
from pymlxc.packs.adapters.files import AdapterWeights, write_adapter
from pymlxc.packs.hub import resolve_model
from pymlxc.packs.source import SourceModel

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHARED = Path(os.environ.get("PYMLXC_SHARED", Path(__file__).resolve().parents[2] / "shared"))
RANK = 8
LLAMA_1B: dict[str, Any] = {
    "model_type": "llama",
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "tie_word_embeddings": True,
}
SMOL_SHAPE = LLAMA_1B | {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
}
SMOL_360M = SMOL_SHAPE | {
    "hidden_size": 960,
    "intermediate_size": 2560,
    "num_hidden_layers": 32,
    "num_attention_heads": 15,
    "num_key_value_heads": 5,
}
GEMMA_270M: dict[str, Any] = {
    "model_type": "gemma3_text",
    "hidden_size": 640,
    "intermediate_size": 2048,
    "num_hidden_layers": 18,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "sliding_window": 512,
    "vocab_size": 262144,
}
QWEN3_5: dict[str, Any] = {
    "model_type": "qwen3_5_text",
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "vocab_size": 248320,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "tie_word_embeddings": True,
}
SMALL_MIXTURE: dict[str, Any] = {
    "model_type": "qwen3_moe",
    "hidden_size": 1024,
    "intermediate_size": 512,
    "moe_intermediate_size": 512,
    "num_hidden_layers": 16,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_experts": 32,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "vocab_size": 49152,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
Q_AND_V = ("q_proj", "v_proj")
EVERY_PROJECTION = ("_proj", "in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b")
Shapes = dict[str, tuple[int, ...]]
Row = dict[str, list[int]]


def smol() -> Path:
    return resolve_model(SMOL)


@functools.cache
def smol_4_bit(folder: Path) -> Path:
    mlx.quantize_model_pack(model_path=smol(), output_path=folder / "4-bit", bits=4)
    return folder / "4-bit"


@functools.cache
def smol_q4_0(folder: Path) -> Path:
    mlx.quantize_model_pack_to_gguf(model_path=smol(), output_path=folder / "q4_0", format="q4_0")
    return folder / "q4_0/model.gguf"


@functools.cache
def smol_float32(folder: Path) -> Path:
    pack = folder / "float32"
    pack.mkdir()
    shutil.copy(smol() / "config.json", pack)
    stored = mlx.load_all_safetensors(smol() / "model.safetensors")
    weights = {name: array.astype(mlx.DTYPE_FLOAT32) for name, array in stored.items()}
    mlx.save_safetensors(pack / "model.safetensors", weights)
    return pack


def _mlp_and_norms(config: dict[str, Any]) -> Shapes:
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    shapes: Shapes = {f"mlp.{part}_proj.weight": (inner, hidden) for part in ("gate", "up")}
    shapes["mlp.down_proj.weight"] = hidden, inner
    return shapes | {f"{part}_layernorm.weight": (hidden,) for part in ("input", "post_attention")}


def _random_pack(pack: Path, config: dict[str, Any], layers: list[Shapes], gain: float) -> Path:
    """Random bfloat16 weights, given each layer's. Vectors are all `gain`."""
    text = config.get("text_config", config)
    body, hidden = "model" if text is config else "model.language_model", text["hidden_size"]
    shapes: Shapes = {"embed_tokens.weight": (text["vocab_size"], hidden), "norm.weight": (hidden,)}
    for index, layer in enumerate(layers):
        shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
    mlx.seed(0)
    weights = {
        f"{body}.{name}": (
            mlx.random_normal(0, 0.02, shape) if shape[1:] else mlx.full(shape, gain)
        ).astype(mlx.DTYPE_BFLOAT16)
        for name, shape in shapes.items()
    }
    pack.mkdir()
    mlx.save_safetensors(pack / "model.safetensors", weights, {"format": "pt"})
    (pack / "config.json").write_text(json.dumps(config))
    return pack


def _random_llama(pack: Path, config: dict[str, Any]) -> Path:
    hidden = config["hidden_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = _mlp_and_norms(config)
    layer |= {f"self_attn.{n}_proj.weight": (hidden if n in "qo" else keys, hidden) for n in "qkvo"}
    return _random_pack(pack, config, [layer] * config["num_hidden_layers"], 1.0)


@functools.cache
def smol_shape(folder: Path) -> Path:
    """Random weights in the shape of SmolLM2-135M."""
    return _random_llama(folder / "smol", SMOL_SHAPE)


@functools.cache
def llama_1b_shape(folder: Path) -> Path:
    """Random weights in the shape of Llama 3.2 1B."""
    return _random_llama(folder / "llama-1b", LLAMA_1B)


@functools.cache
def smol_360m_shape(folder: Path) -> Path:
    """Random weights in the shape of SmolLM2-360M."""
    return _random_llama(folder / "smol-360m", SMOL_360M)


@functools.cache
def gemma_270m_shape(folder: Path) -> Path:
    """Random weights in the shape of Gemma 3 270M, most of which are its vocabulary's."""
    config, hidden, size = GEMMA_270M, GEMMA_270M["hidden_size"], GEMMA_270M["head_dim"]
    queries = size * config["num_attention_heads"]
    shapes: Shapes = {"q_proj": (queries, hidden), "o_proj": (hidden, queries)}
    shapes |= {f"{n}_proj": (size, hidden) for n in "kv"} | {f"{n}_norm": (size,) for n in "qk"}
    layer = _mlp_and_norms(config) | {f"self_attn.{n}.weight": s for n, s in shapes.items()}
    layer |= {f"{side}_feedforward_layernorm.weight": (hidden,) for side in ("pre", "post")}
    return _random_pack(folder / "gemma-270m", config, [layer] * config["num_hidden_layers"], 0.0)


@functools.cache
def qwen3_5_shape(folder: Path) -> Path:
    """Random weights in the shape of Qwen3.5-0.8B's language model."""
    text, hidden, size = QWEN3_5, QWEN3_5["hidden_size"], QWEN3_5["head_dim"]
    queries, keys = text["num_attention_heads"] * size, text["num_key_value_heads"] * size
    heads, head = text["linear_num_value_heads"], text["linear_value_head_dim"]
    rows = {"qkv": 3 * heads * head, "z": heads * head, "a": heads, "b": heads}
    delta: Shapes = {f"in_proj_{part}.weight": (rows[part], hidden) for part in rows}
    delta |= {"conv1d.weight": (rows["qkv"], 1, 4), "out_proj.weight": (hidden, rows["z"])}
    delta |= {"A_log": (heads,), "dt_bias": (heads,), "norm.weight": (head,)}
    full: Shapes = {"q_proj": (2 * queries, hidden), "o_proj": (hidden, queries)}
    full |= {
        "k_proj": (keys, hidden),
        "v_proj": (keys, hidden),
        "q_norm": (size,),
        "k_norm": (size,),
    }
    period = [{f"linear_attn.{name}": shape for name, shape in delta.items()}] * 3
    period.append({f"self_attn.{name}.weight": shape for name, shape in full.items()})
    layers = [mixer | _mlp_and_norms(text) for mixer in period] * (text["num_hidden_layers"] // 4)
    config = {"model_type": "qwen3_5", "text_config": text, "tie_word_embeddings": True}
    return _random_pack(folder / "qwen3.5-0.8b", config, layers, 0.5)


@functools.cache
def small_mixture(folder: Path) -> Path:
    """A random Qwen3 mixture of 0.9B parameters, of which a token uses 0.3B."""
    config, hidden, size = SMALL_MIXTURE, SMALL_MIXTURE["hidden_size"], SMALL_MIXTURE["head_dim"]
    keys, count = size * config["num_key_value_heads"], config["num_experts"]
    layer = {
        name.replace("mlp.", f"mlp.experts.{expert}."): shape
        for name, shape in _mlp_and_norms(config).items()
        for expert in range(count)
    }
    layer |= {f"self_attn.{n}_proj.weight": (hidden if n in "qo" else keys, hidden) for n in "qkvo"}
    layer |= {f"self_attn.{n}_norm.weight": (size,) for n in "qk"}
    layer["mlp.gate.weight"] = count, hidden
    return _random_pack(folder / "mixture", config, [layer] * config["num_hidden_layers"], 1.0)


def adapter(
    model: Path, format: str, folder: Path, targets: tuple[str, ...], rank: int = RANK
) -> Path:
    """The same adapter on the `targets`, with B not zero, in any format."""
    source = SourceModel(model)
    mlx.seed(1)
    pairs = {
        name: (
            mlx.random_normal(0, shape[1] ** -0.5, (rank, shape[1])),
            mlx.random_normal(0, 0.01, (shape[0], rank)),
        )
        for name, shape in sorted(source.layer_shapes().items())
        if name.endswith(targets)
    }
    weights = AdapterWeights(pairs, dict.fromkeys(pairs, 2.0), rank, 2.0 * rank)
    # transformers is asked for the language model alone.
    nested = source.multimodal and format != "peft"
    write_adapter(folder, weights, format, source.pack.num_layers, nested)
    return folder


def random_rows(lengths: list[int], prompts: list[int], vocab_size: int) -> list[Row]:
    """Rows in which a model reads `length` tokens, and the first `prompt` are not targets."""
    rng = np.random.default_rng(0)
    return [
        {
            "input_ids": rng.integers(0, vocab_size, length + 1).tolist(),
            "loss_mask": [0] * prompt + [1] * (length + 1 - prompt),
        }
        for length, prompt in zip(lengths, prompts, strict=True)
    ]


def mixed_chats(count: int, vocab_size: int) -> list[Row]:
    """Lengths log-uniform from 64 to 1,024, of which 40% to 80% is prompt."""
    rng = np.random.default_rng(1)
    lengths = np.exp(rng.uniform(math.log(64), math.log(1024), count)).astype(int)
    prompts = (lengths * rng.uniform(0.4, 0.8, count)).astype(int)
    return random_rows(lengths.tolist(), prompts.tolist(), vocab_size)


def wikisql() -> Path:
    """The training rows' file."""
    path = SHARED / "data/wikisql/train.jsonl"
    if not path.is_file():
        pytest.skip(f"WikiSQL is not at {path}; set PYMLXC_SHARED")
    return path


def wikisql_chats(count: int) -> list[Row]:
    """A seeded sample of the training rows, in SmolLM2's template, with the reply in the loss."""
    samples = mlx.load_dataset(wikisql()).samples()
    chosen = [samples[i] for i in np.random.default_rng(0).permutation(len(samples))[:count]]
    (batch,) = mlx.build_dataset_batches(
        mlx.load_tokenizer(smol()), chosen, mlx.DatasetBatchConfig(count)
    )
    return [
        {"input_ids": [*tokens, targets[-1]], "loss_mask": [0, *map(int, mask)]}
        for tokens, targets, mask in zip(
            batch.batch.tokens, batch.targets, batch.batch.loss_mask, strict=True
        )
    ]
