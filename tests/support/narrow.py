"""Tiny models in the narrow formats that their makers ship, written without pymlxc."""

import numpy as np

from support import tiny

MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}


def as_mxfp4(folder):
    """Replace a gpt-oss's experts with random MXFP4 blocks and scales."""
    weights, rng = tiny.load_weights(folder / "model.safetensors"), np.random.default_rng(0)
    for name in [name for name in weights if name.endswith("_proj")]:
        count, inputs, outputs = weights.pop(name).shape
        groups = count, outputs, inputs // 32
        weights[f"{name}_blocks"] = rng.integers(0, 256, (*groups, 16), np.uint8)
        weights[f"{name}_scales"] = rng.integers(120, 124, groups, np.uint8)
    tiny.save_weights(folder / "model.safetensors", weights)
    tiny.edit_json(folder / "config.json", quantization_config=MXFP4, torch_dtype="float32")
    return folder
