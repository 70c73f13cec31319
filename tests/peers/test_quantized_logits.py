"""Packs that mlx-lm quantises and writes, against mlx-lm's own logits."""

import json
import subprocess
import sys

import numpy as np
import pytest

import pymlxc as mlx
from support import tiny
from support.decoding import logits_of, random_ids

IDS = random_ids(1, 16)
# name: architecture, bits (0 leaves it dense), group size, and whether settings vary by layer
CASES = {
    **{f"{name} 4-bit": (name, 4, 64, False) for name in tiny.ARCHITECTURES},
    "8-bit": ("llama", 8, 32, False),
    "per-layer": ("qwen3", 4, 64, True),
    "per-layer, nested": ("gemma4_moe", 4, 64, True),
    "dense experts under mlx-lm's names": ("gemma4_moe", 0, 0, False),
}

# In a process of its own, so that mlx-lm runs on Apple's library alone.
WRITE_WITH_MLX_LM = """
import json, sys
from pathlib import Path
import mlx.core as mx
import numpy as np
from mlx_lm import utils

def by_layer(path, module):
    if path.endswith("k_proj"):
        return False
    if path.endswith("down_proj"):
        return {"bits": 8, "group_size": 32}
    return {"bits": 6, "group_size": 64} if path.endswith("v_proj") else True

root, cases, ids = Path(sys.argv[1]), json.loads(sys.argv[2]), json.loads(sys.argv[3])
for name, (_, bits, group_size, varies) in cases.items():
    model, config = utils.load_model(root / name / "source")
    if bits:
        predicate = by_layer if varies else None
        model, config = utils.quantize_model(
            model, config, group_size, bits, quant_predicate=predicate
        )
    utils.save_model(root / name / "pack", model)
    utils.save_config(config, root / name / "pack" / "config.json")
    model, _ = utils.load_model(root / name / "pack")
    np.save(root / name / "logits.npy", np.array(model(mx.array(ids))))
"""


def nest_as_multimodal(folder):
    config = json.loads((folder / "config.json").read_text())
    outer = {"model_type": "gemma4", "vocab_size": tiny.VOCAB_SIZE, "text_config": config}
    (folder / "config.json").write_text(json.dumps(outer))
    weights = tiny.load_weights(folder / "model.safetensors")
    nested = {name.replace("model.", "model.language_model.", 1): w for name, w in weights.items()}
    tiny.save_weights(folder / "model.safetensors", nested)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    root = tmp_path_factory.mktemp("mlx-lm")
    for name, (architecture, *_) in CASES.items():
        # mlx-lm's Mistral slides only where layer_types says so.
        extra = {"sliding_window": None} if architecture == "mistral" else {}
        if architecture == "gemma2":  # and its Gemma 2 never does
            extra = {"sliding_window": 64}
        folder = tiny.make_model(root / name / "source", architecture, tokenizer=False, **extra)
        if "nested" in name:
            nest_as_multimodal(folder)
    arguments = [root, json.dumps(CASES), json.dumps(IDS.tolist())]
    subprocess.run([sys.executable, "-c", WRITE_WITH_MLX_LM, *arguments], check=True)
    return root


@pytest.mark.parametrize("name", CASES)
def test_logits_match_mlx_lm(written, name):
    model = mlx.load_model(written / name / "pack")
    assert (model.info().quant_bits, model.info().quant_group) == CASES[name][1:3]
    ours, expected = logits_of(model, IDS), np.load(written / name / "logits.npy")
    print(f"largest difference {np.abs(ours - expected).max():.1e}")
    np.testing.assert_allclose(ours, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["per-layer", "per-layer, nested"])
def test_each_layer_has_the_width_that_the_config_gives_it(written, name):
    net = mlx.training_model(mlx.load_model(written / name / "pack"))
    widths = {"self_attn.q_proj": 4, "self_attn.v_proj": 6, "mlp.down_proj": 8}
    for path, bits in widths.items():
        layer = f"model.layers.0.{path}"
        assert net.projections[layer].bits == net.config.quantization_for(layer).bits == bits
    assert net.projections["model.layers.0.self_attn.k_proj"].scales is None
