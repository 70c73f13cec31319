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
from pymlxc.packs.adapter_files import AdapterWeights, write_adapter
from pymlxc.packs.hub import resolve_model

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
Row = dict[str, list[int]]


def smol() -> Path:
    return resolve_model(SMOL)


@functools.cache
def smol_4_bit(folder: Path) -> Path:
    mlx.quantize_model_pack(model_path=smol(), output_path=folder / "4-bit", bits=4)
    return folder / "4-bit"


@functools.cache
def smol_float32(folder: Path) -> Path:
    pack = folder / "float32"
    pack.mkdir()
    shutil.copy(smol() / "config.json", pack)
    stored = mlx.load_all_safetensors(smol() / "model.safetensors")
    weights = {name: array.astype(mlx.DTYPE_FLOAT32) for name, array in stored.items()}
    mlx.save_safetensors(pack / "model.safetensors", weights)
    return pack


def _projections(config: dict[str, Any]) -> dict[str, tuple[int, int]]:
    """Each projection's name and its weight's shape."""
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    shapes = {f"self_attn.{n}_proj": (hidden if n in "qo" else keys, hidden) for n in "qkvo"}
    shapes |= {"mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden)}
    shapes |= {"mlp.down_proj": (hidden, inner)}
    layers = range(config["num_hidden_layers"])
    return {f"model.layers.{i}.{name}": shape for i in layers for name, shape in shapes.items()}


@functools.cache
def llama_1b_shape(folder: Path) -> Path:
    """Random bfloat16 weights in the shape of Llama 3.2 1B."""
    mlx.seed(0)
    hidden, layers = LLAMA_1B["hidden_size"], range(LLAMA_1B["num_hidden_layers"])
    shapes = _projections(LLAMA_1B) | {"model.embed_tokens": (LLAMA_1B["vocab_size"], hidden)}
    tensors = {name: mlx.random_normal(0, 0.02, shape) for name, shape in shapes.items()}
    norms = [f"model.layers.{i}.{n}_layernorm" for i in layers for n in ("input", "post_attention")]
    tensors |= {name: mlx.ones(hidden) for name in (*norms, "model.norm")}
    pack = folder / "llama-1b"
    pack.mkdir()
    weights = {f"{name}.weight": a.astype(mlx.DTYPE_BFLOAT16) for name, a in tensors.items()}
    mlx.save_safetensors(pack / "model.safetensors", weights, {"format": "pt"})
    (pack / "config.json").write_text(json.dumps(LLAMA_1B))
    return pack


def adapter(model: Path, format: str, folder: Path) -> Path:
    """The same rank 8 adapter on q_proj and v_proj, with B not zero, in any format."""
    config = json.loads((model / "config.json").read_bytes())
    mlx.seed(1)
    pairs = {
        name: (
            mlx.random_normal(0, inner**-0.5, (RANK, inner)),
            mlx.random_normal(0, 0.01, (out, RANK)),
        )
        for name, (out, inner) in _projections(config).items()
        if name.endswith(("q_proj", "v_proj"))
    }
    weights = AdapterWeights(pairs, dict.fromkeys(pairs, 2.0), RANK, 2.0 * RANK)
    write_adapter(folder, weights, format, num_layers=config["num_hidden_layers"])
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


def wikisql_chats(count: int) -> list[Row]:
    """A seeded sample of the training rows, in SmolLM2's template, with the reply in the loss."""
    path = SHARED / "data/wikisql/train.jsonl"
    if not path.is_file():
        pytest.skip(f"WikiSQL is not at {path}; set PYMLXC_SHARED")
    samples = mlx.load_dataset(path).samples()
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
