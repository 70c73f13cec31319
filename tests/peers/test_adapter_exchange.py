"""Adapters made by the real mlx-lm and PEFT run here, and ours run there."""

import numpy as np
import pytest

import pymlxc
from support import packs, peer_logits as logits, tiny
from support.peer_adapters import train_with_mlx_lm, train_with_peft

torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
mlx_lm = pytest.importorskip("mlx_lm")

READERS = {"go-mlx": logits.ours, "mlx-lm": logits.mlx_lm, "peft": logits.transformers}
PEFT_CASES = {
    "all projections": {"target_modules": list(packs.PROJECTIONS)},
    "square layers": {"target_modules": ["q_proj", "o_proj"], "r": 64, "lora_alpha": 4},
    "rsLoRA": {"use_rslora": True},
    "one layer": {"layers_to_transform": [0], "lora_dropout": 0.5},
    "scattered layers": {"target_modules": r".*(0\.self_attn\.k_proj|1\.mlp\.up_proj)"},
    "patterns": {
        "rank_pattern": {"v_proj": 2, "layers.1.self_attn.q_proj": 6},
        "alpha_pattern": {"^model.layers.0.self_attn.q_proj": 20},
        "use_rslora": True,
    },
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("model"))


def assert_travels(model, adapter, expected, model_path=None):
    assert np.abs(expected - logits.ours(model)).max() > 0.01
    logits.assert_agree(logits.ours(model, adapter), expected)
    for format, reader in READERS.items():
        pymlxc.convert_lora_adapter(adapter, adapter / format, format, model_path)
        logits.assert_agree(reader(model, adapter / format), expected)


@pytest.mark.filterwarnings("error:.*(missing adapter keys|did not match)")
@pytest.mark.parametrize("case", PEFT_CASES)
def test_from_peft(model, tmp_path, case):
    assert_travels(model, tmp_path, train_with_peft(model, tmp_path, **PEFT_CASES[case]))


@pytest.mark.parametrize(
    ("num_layers", "settings"),
    [(2, {}), (1, {"keys": ["self_attn.v_proj"]}), (2, {"keys": ["self_attn.q_proj"], "rank": 64})],
)
def test_from_mlx_lm(model, tmp_path, num_layers, settings):
    assert_travels(model, tmp_path, train_with_mlx_lm(model, tmp_path, num_layers, **settings))


def test_from_go_mlx(golden, tmp_path):
    model, adapter = golden / "model", golden / "adapter-trained"
    for format in ("mlx-lm", "peft"):
        pymlxc.convert_lora_adapter(adapter, tmp_path / format, format)
        logits.assert_agree(READERS[format](model, tmp_path / format), logits.ours(model, adapter))


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma3", "gemma4"])
def test_from_an_adapter_saved_here(tmp_path, architecture):
    model = tiny.make_model(tmp_path / "model", architecture)
    config = pymlxc.LoRAConfig(rank=4, alpha=8, target_keys=list(packs.PROJECTIONS))
    loaded = pymlxc.load_model(model)
    adapter = pymlxc.new_lora(loaded, config)
    adapter.set_all_params([p + 0.02 for p in adapter.all_trainable_params()])
    for format in READERS:
        adapter.save(tmp_path / format, format=format)
    expected = logits.ours(model, tmp_path / "go-mlx")
    assert np.abs(expected - logits.ours(model)).max() > 0.01
    for format in ("mlx-lm", "peft"):
        logits.assert_agree(READERS[format](model, tmp_path / format), expected)


@pytest.mark.filterwarnings("ignore:skipped . adapter tensors")
def test_a_multimodal_checkpoints_layer_names(tmp_path):
    model, adapter = logits.make_multimodal(tmp_path / "model"), tmp_path / "adapter"
    expected = train_with_peft(model, adapter, target_modules=["q_proj", "v_proj"])
    assert_travels(model, adapter, expected)
    pymlxc.convert_lora_adapter(adapter / "go-mlx", tmp_path / "plain", "go-mlx")
    assert_travels(model, tmp_path / "plain", expected, model_path=model)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"modules_to_save": ["input_layernorm"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"target_modules": ["embed_tokens"], "use_dora": True}, "DoRA on model.embed_tokens"),
    ],
)
def test_peft_variants_are_refused_by_name(model, tmp_path, settings, message):
    train_with_peft(model, tmp_path, **settings)
    with pytest.raises(ValueError, match=message):
        logits.ours(model, tmp_path)
