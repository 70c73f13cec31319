"""Adapters made by the real mlx-lm and PEFT run here, and ours run there."""

import numpy as np
import pytest

import pymlxc
from support import narrow, packs, peer_logits as logits, tiny
from support.decoding import active_adapter, logits_of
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


def as_both_read_it(folder, architecture):
    """mlx-lm's gpt-oss has a fixed limit, and reads no dense experts in transformers' layout."""
    if architecture != "gpt_oss":
        return tiny.make_model(folder, architecture)
    return narrow.as_mxfp4(tiny.make_model(folder, architecture, swiglu_limit=7.0))


@pytest.mark.filterwarnings("error:.*(missing adapter keys|did not match)")
@pytest.mark.parametrize(
    ("architecture", "targets"),
    [
        *((name, ["all-linear"]) for name in ("phi3", "olmo3", "ministral3", "qwen3_moe")),
        ("qwen3_moe", ["q_proj", "gate", "gate_proj", "up_proj", "down_proj"]),
        ("qwen3_moe", ["experts.up_proj"]),
        ("gemma4_moe", ["experts", "down_proj"]),
        ("gpt_oss", ["experts", "router", "v_proj"]),
    ],
)
def test_ours_run_there_and_fuse(tmp_path, architecture, targets):
    model = as_both_read_it(tmp_path / "model", architecture)
    loaded = pymlxc.load_model(model)
    adapter = active_adapter(loaded, rank=2, target_keys=targets)
    expected = logits_of(loaded, logits.IDS)[0]
    assert np.abs(expected - logits.ours(model)).max() > 0.01
    adapter.save(tmp_path / "usual")
    for format in ("mlx-lm", "peft"):
        pymlxc.convert_lora_adapter(tmp_path / "usual", tmp_path / format, format)
        logits.assert_agree(READERS[format](model, tmp_path / format), expected)
        logits.assert_agree(logits.ours(model, tmp_path / format), expected)
    fused = tmp_path / "fused"
    pymlxc.fuse_lora_into_model_pack(
        model_path=model, adapter_path=tmp_path / "peft", output_path=fused, dtype="float32"
    )
    logits.assert_agree(logits.transformers(fused), expected)
    loaded.merge_lora()
    logits.assert_agree(logits_of(loaded, logits.IDS)[0], expected)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("qwen3_moe", {"target_modules": "all-linear"}),
        ("qwen3_moe", {"target_modules": [], "target_parameters": ["experts.down_proj"]}),
        ("gpt_oss", {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj"]}),
    ],
)
def test_experts_from_peft(tmp_path, architecture, settings):
    model, adapter = as_both_read_it(tmp_path / "model", architecture), tmp_path / "adapter"
    expected = train_with_peft(model, adapter, **settings)
    logits.assert_agree(logits.ours(model, adapter), expected)
    with pytest.raises(ValueError, match="needs its base model here"):
        pymlxc.convert_lora_adapter(adapter, tmp_path / "mlx", "mlx-lm")
    pymlxc.convert_lora_adapter(adapter, tmp_path / "mlx", "mlx-lm", model)
    logits.assert_agree(logits.mlx_lm(model, tmp_path / "mlx"), expected)


def test_experts_from_mlx_lm(tmp_path):
    model = tiny.make_model(tmp_path / "model", "qwen3_moe")
    expected = train_with_mlx_lm(model, tmp_path, 2)
    logits.assert_agree(logits.ours(model, tmp_path), expected)


def test_fusing_beside_mxfp4_leaves_it_as_shipped(tmp_path):
    model, fused = as_both_read_it(tmp_path / "model", "gpt_oss"), tmp_path / "fused"
    expected = train_with_peft(model, tmp_path / "adapter", target_modules=["q_proj"])
    pymlxc.fuse_lora_into_model_pack(
        model_path=model, adapter_path=tmp_path / "adapter", output_path=fused
    )
    before, after = packs.load_pack(model), packs.load_pack(fused)
    assert before.keys() == after.keys()
    for name in (name for name in before if ".experts." in name):
        np.testing.assert_array_equal(after[name], before[name])
    for reader in READERS.values():
        logits.assert_agree(reader(fused), expected)
