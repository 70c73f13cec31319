"""The logits of a model folder, with or without an adapter, from each library that reads it."""

import json
from pathlib import Path

import numpy as np

from support import packs, tiny

IDS = [1, 17, 203, 45, 99, 260, 7, 31, 150, 88]


def make_model(folder, architecture):
    """mlx-lm has no sliding window for these two, so theirs is made wider than IDS."""
    window = {"sliding_window": 16} if architecture in ("mistral", "gemma2") else {}
    return tiny.make_model(folder, architecture, **window)


def ours(folder, adapter=None):
    import pymlxc

    model = pymlxc.load_model(folder, **({"adapter_path": adapter} if adapter else {}))
    net = pymlxc.training_model(model)
    return net.forward(pymlxc.from_values(IDS, 1, len(IDS)), net.new_cache()).numpy()[0]


def load_transformers(folder):
    import transformers

    load, settings = transformers.AutoModelForCausalLM.from_pretrained, {}
    if '"quant_method": "mxfp4"' in (Path(folder) / "config.json").read_text():
        settings["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    model = load(folder, attn_implementation="eager", **settings)
    return model.float() if settings else model


def of_torch_model(model):
    import torch

    with torch.no_grad():
        return model.eval()(torch.tensor([IDS])).logits[0].float().numpy()


def transformers(folder, adapter=None):
    import peft

    model = load_transformers(folder)
    return of_torch_model(peft.PeftModel.from_pretrained(model, adapter) if adapter else model)


def of_mlx_model(model):
    import mlx.core as mx

    model.eval()
    return np.array(model(mx.array([IDS]))[0].astype(mx.float32))


def mlx_lm(folder, adapter=None):
    from mlx_lm.utils import load_adapters, load_model

    model, _ = load_model(folder)
    return of_mlx_model(load_adapters(model, adapter) if adapter else model)


def assert_agree(first, second):
    np.testing.assert_allclose(first, second, atol=1e-4, rtol=0)


def make_multimodal(folder):
    """A tiny Gemma 3 with a vision tower, as transformers saves one."""
    import torch
    import transformers

    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=tiny.make_config("gemma3"), vision_config=vision, mm_tokens_per_image=4
    )
    torch.manual_seed(0)
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(folder)
    # mlx-lm takes these from the top level and from the old keys, as released models have them.
    saved = packs.read_json(folder / "config.json")
    saved["text_config"] = tiny.make_config("gemma3")
    (folder / "config.json").write_text(json.dumps(saved | {"vocab_size": tiny.VOCAB_SIZE}))
    return folder
