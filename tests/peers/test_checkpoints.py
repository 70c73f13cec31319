"""Checkpoints as their makers ship them: real configs, wrappers, MXFP4 and FP8."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import pymlxc
from support import narrow, peer_logits as logits, tiny
from support.decoding import logits_of, random_ids

mlx_lm = pytest.importorskip("mlx_lm")
SMALL = {
    "vocab_size": tiny.VOCAB_SIZE,
    "vocab_size_per_layer_input": tiny.VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 64,
    "moe_intermediate_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_global_key_value_heads": 1,
    "num_experts": 12,
    "num_local_experts": 6,
    "sliding_window": 8,
    "pad_token_id": 0,
}
REAL = [
    "Qwen--Qwen3-30B-A3B",
    "Qwen--Qwen3-32B-FP8",
    "Qwen--Qwen3-VL-4B-Instruct",
    "google--gemma-4-26B-A4B",
    "llama-3.1-8b-instruct",
    "mistral-nemo-instruct-2407",
    "openai--gpt-oss-20b",
    "qwen2.5-7b-instruct",
]
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "num_attention_heads": 2}
VISION |= {"depth": 1, "num_hidden_layers": 1, "num_key_value_heads": 2, "head_dim": 8}


def saved_at_random(config, folder):
    config = transformers.AutoConfig.for_model(**config)
    is_wrapped = config.get_text_config() is not config
    kind = "AutoModelForImageTextToText" if is_wrapped else "AutoModelForCausalLM"
    torch.manual_seed(0)
    model = getattr(transformers, kind).from_config(config, dtype=torch.float32).eval()
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, 0.5 * ("norm" in name), 0.1)
    model.set_attn_implementation("eager")
    model.save_pretrained(folder)
    return model


def assert_same_logits(folder, theirs):
    ids = random_ids(1, 40)
    expected = theirs(input_ids=torch.tensor(ids).long()).logits.detach().numpy()
    logits.assert_agree(logits_of(pymlxc.load_model(folder), ids), expected)


@pytest.mark.parametrize("name", REAL)
def test_a_real_config_shrunk_only_in_size(tmp_path, shared, name):
    config = json.loads((shared / f"real/configs/{name}_config.json").read_text())
    text = config.get("text_config", config)
    text |= {key: size for key, size in SMALL.items() if text.get(key)} | {"num_hidden_layers": 2}
    if "layer_types" in text:
        text["layer_types"] = text["layer_types"][-2:]
    if text is not config:
        config["vision_config"] = VISION
    dense = {key: value for key, value in config.items() if key != "quantization_config"}
    theirs = saved_at_random(json.loads(json.dumps(dense)), tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_same_logits(tmp_path, theirs)


@pytest.mark.parametrize(
    ("wrapper", "text"),
    [("mistral3", "mistral"), ("mistral3", "ministral3"), ("gemma4_unified", "gemma4_unified")],
)
def test_the_text_model_of_a_wrapper(tmp_path, wrapper, text):
    vision = VISION if wrapper == "mistral3" else {"mm_embed_dim": 16, "mm_posemb_size": 4}
    config = {"model_type": wrapper, "text_config": tiny.make_config(text), "vision_config": vision}
    theirs = saved_at_random(config, tmp_path)
    tiny.edit_json(tmp_path / "config.json", remove=["tie_word_embeddings"] * (text != wrapper))
    assert_same_logits(tmp_path, theirs)


def test_a_wrapper_that_was_quantised_gets_its_names_back(tmp_path):
    text = tiny.make_config("qwen3", model_type="qwen3_vl_text")
    dense, packed, merged = (tmp_path / name for name in ("dense", "packed", "merged"))
    theirs = saved_at_random(
        {"model_type": "qwen3_vl", "text_config": text, "vision_config": VISION}, dense
    )
    pymlxc.quantize_model_pack(model_path=dense, output_path=packed)
    pymlxc.merge_model_packs(sources=[pymlxc.ModelMergeSource(packed)] * 2, output_path=merged)
    assert_same_logits(packed, type(theirs).from_pretrained(merged))


def test_mxfp4_stays_packed_and_gives_the_logits_of_transformers(tmp_path):
    model = narrow.as_mxfp4(tiny.make_model(tmp_path, "gpt_oss"))
    sites = pymlxc.training_model(pymlxc.load_model(model)).sites()
    assert sites["model.layers.0.mlp.experts.gate_proj"].mode == "mxfp4"
    assert pymlxc.inspect_model_pack(model).quant_bits == 4
    logits.assert_agree(logits.ours(model), logits.transformers(model))


@pytest.mark.parametrize("mode", ["affine", "mxfp4", "nvfp4", "mxfp8"])
def test_a_mixture_that_mlx_lm_quantised(tmp_path, mode):
    model = tiny.make_model(tmp_path / "dense", "qwen3_moe")
    mlx_lm.convert(str(model), str(tmp_path / "packed"), quantize=True, q_mode=mode)
    logits.assert_agree(logits.ours(tmp_path / "packed"), logits.mlx_lm(tmp_path / "packed"))


@pytest.mark.parametrize("case", [*tiny.KIN, "mxfp4"])
def test_mlx_lm_reads_what_we_quantise(tmp_path, case):
    settings = {"swiglu_limit": 7.0} if case in ("gpt_oss", "mxfp4") else {}  # mlx-lm's is fixed
    model = tiny.make_model(tmp_path / "dense", case.replace("mxfp4", "gpt_oss"), **settings)
    if case == "gemma4_unified":  # mlx-lm knows only the multimodal name, and Gemma 4's defaults
        text = tiny.make_config(case, hidden_size_per_layer_input=0, num_kv_shared_layers=0)
        tiny.edit_json(model / "config.json", model_type=case, text_config=text)
    if case == "mxfp4":
        narrow.as_mxfp4(model)
    pymlxc.quantize_model_pack(model_path=model, output_path=tmp_path / "packed")
    logits.assert_agree(logits.ours(tmp_path / "packed"), logits.mlx_lm(tmp_path / "packed"))


@pytest.mark.parametrize(
    ("table", "suffix", "block"),
    [
        ({"quant_method": "fp8", "weight_block_size": [48, 32]}, "_scale_inv", (48, 32)),
        ({"quant_method": "compressed-tensors", "format": "float-quantized"}, "_scale", (1, 999)),
        (None, "_scale", None),
    ],
    ids=["blocks", "rows", "one scale"],
)
def test_fp8_is_read_as_the_weights_that_it_stands_for(tmp_path, table, suffix, block):
    model, dense = (tiny.make_model(tmp_path / name, "qwen3_moe") for name in ("fp8", "dense"))
    stored, wide = (load_file(dense / "model.safetensors") for _ in range(2))
    torch.manual_seed(0)
    for name in [name for name in stored if name.endswith("_proj.weight")]:
        rows, columns = stored[name].shape
        grid = (-(-rows // block[0]), -(-columns // block[1])) if block else ()
        scales = spread = 0.01 + 0.01 * torch.rand(grid)
        if block:
            spread = torch.kron(scales, torch.ones(block))[:rows, :columns]
        stored[name] = (stored[name] / spread).to(torch.float8_e4m3fn)
        stored[name + suffix], wide[name] = scales, stored[name].float() * spread
        stored[name.replace(".weight", ".input_scale")] = torch.ones(())
    save_file(stored, model / "model.safetensors")
    tiny.save_weights(dense / "model.safetensors", {k: v.numpy().copy() for k, v in wide.items()})
    tiny.edit_json(model / "config.json", quantization_config=table)
    with pytest.warns(UserWarning, match="FP8 weights are widened to float32"):
        logits.assert_agree(logits.ours(model), logits.transformers(dense))
        pymlxc.quantize_model_pack(model_path=model, output_path=tmp_path / "ours")
    pymlxc.quantize_model_pack(model_path=dense, output_path=tmp_path / "theirs")
    np.testing.assert_array_equal(logits.ours(tmp_path / "ours"), logits.ours(tmp_path / "theirs"))


@pytest.mark.parametrize("size", ["26B-A4B", "31B-IT"])
def test_nvfp4_is_refused_with_the_remedy(tmp_path, shared, size):
    config = shared / f"real/configs/nvidia--Gemma-4-{size}-NVFP4_config.json"
    (tiny.make_model(tmp_path) / "config.json").write_text(config.read_text())
    with pytest.raises(ValueError, match="'NVFP4' is not supported; use the 16-bit model"):
        pymlxc.load_model(tmp_path)
