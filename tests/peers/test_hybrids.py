"""The families with recurrent layers, through each of transformers' and mlx-lm's layouts."""

import json

import numpy as np
import pytest
import torch
import transformers

import pymlxc
from support import packs, peer_logits as logits, tiny

mlx_lm, peft = pytest.importorskip("mlx_lm"), pytest.importorskip("peft")
HYBRIDS = pytest.mark.parametrize("architecture", tiny.HYBRIDS)
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}


def as_released(folder, architecture, text=None):
    """Qwen3.5 comes with a vision tower and a head that drafts tokens."""
    if not architecture.startswith("qwen3_5"):
        return tiny.make_model(folder, architecture)
    text = text or tiny.make_config(architecture)
    config = transformers.AutoConfig.for_model(architecture, text_config=text, vision_config=VISION)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.15)
    model.save_pretrained(folder, save_original_format=False)
    weights = packs.load_pack(folder) | {"mtp.norm.weight": np.ones(64, np.float32)}
    tiny.save_weights(folder / "model.safetensors", weights)
    # mlx-lm reads the older keys, which released models have.
    tiny.edit_json(folder / "config.json", text_config=text)
    tiny.write_tokenizer(folder)
    return folder


def test_a_real_config_shrunk_only_in_size(tmp_path, shared):
    text = json.loads((shared / "real/configs/Qwen--Qwen3.5-27B_config.json").read_text())
    text = text["text_config"] | {"vocab_size": 288, "hidden_size": 64, "intermediate_size": 64}
    text |= {"num_hidden_layers": 4, "layer_types": text["layer_types"][:4], "dtype": "float32"}
    text |= {"num_attention_heads": 6, "num_key_value_heads": 1}
    text |= {"linear_num_key_heads": 1, "linear_num_value_heads": 3}
    model = as_released(tmp_path, "qwen3_5", text)
    logits.assert_agree(logits.ours(model), logits.transformers(model))


@HYBRIDS
def test_quantising_gives_the_model_that_mlx_lm_would(tmp_path, architecture):
    model = as_released(tmp_path / "model", architecture)
    logits.assert_agree(logits.ours(model), logits.transformers(model))
    mlx_lm.convert(str(model), str(tmp_path / "theirs"), quantize=True)
    pymlxc.quantize_model_pack(model_path=model, output_path=tmp_path / "ours")
    expected = logits.mlx_lm(tmp_path / "theirs")
    logits.assert_agree(logits.ours(tmp_path / "theirs"), expected)
    for reader in (logits.ours, logits.mlx_lm):
        logits.assert_agree(reader(tmp_path / "ours"), expected)


def save_adapter(model, folder, formats):
    loaded = pymlxc.load_model(model)
    adapter = pymlxc.new_lora(loaded, pymlxc.LoRAConfig(rank=4, target_keys=["all-linear"]))
    adapter.set_all_params([p + 0.02 for p in adapter.all_trainable_params()])
    for format in formats:
        adapter.save(folder / format, format=format)
    expected = logits.ours(model, folder / formats[0])
    assert np.abs(expected - logits.ours(model)).max() > 0.01
    return expected


@pytest.mark.filterwarnings("error:.*(missing adapter keys|did not match)")
@HYBRIDS
def test_adapters_travel(tmp_path, architecture):
    model = as_released(tmp_path / "model", architecture)
    expected = save_adapter(model, tmp_path, ["peft", "mlx-lm"])
    logits.assert_agree(logits.ours(model, tmp_path / "mlx-lm"), expected)
    logits.assert_agree(logits.mlx_lm(model, tmp_path / "mlx-lm"), expected)
    # AutoModelForCausalLM would leave out the vision tower, and so rename the layers.
    whole = "ImageTextToText" if architecture.startswith("qwen3_5") else "CausalLM"
    theirs = getattr(transformers, f"AutoModelFor{whole}").from_pretrained(model)
    theirs = peft.PeftModel.from_pretrained(theirs, tmp_path / "peft")
    logits.assert_agree(logits.of_torch_model(theirs), expected)


@HYBRIDS
def test_fusing_into_mlx_lms_model_gives_one_for_transformers_too(tmp_path, architecture):
    model, base, fused = (
        as_released(tmp_path / "model", architecture),
        tmp_path / "4",
        tmp_path / "f",
    )
    mlx_lm.convert(str(model), str(base), quantize=True)
    expected = save_adapter(base, tmp_path, ["go-mlx"])
    pymlxc.fuse_lora_into_model_pack(
        model_path=base, adapter_path=tmp_path / "go-mlx", output_path=fused, dequantize=True
    )
    for reader in (logits.ours, logits.mlx_lm, logits.transformers):
        logits.assert_agree(reader(fused), expected)


def test_an_adapter_reaches_each_librarys_text_only_model(tmp_path):
    model = tiny.make_model(tmp_path / "model", "qwen3_5")
    expected = save_adapter(model, tmp_path, ["peft"])
    logits.assert_agree(logits.transformers(model, tmp_path / "peft"), expected)
    tiny.edit_json(model / "config.json", model_type="qwen3_5")
    expected = save_adapter(model, tmp_path, ["mlx-lm"])
    logits.assert_agree(logits.mlx_lm(model, tmp_path / "mlx-lm"), expected)
