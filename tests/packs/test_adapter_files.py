import hashlib
import os

import numpy as np
import pytest

from pymlxc.packs import ModelMergeSource, convert_lora_adapter, merge_lora_adapters
from pymlxc.packs.adapters.files import inspect_lora_adapter, read_adapter, write_adapter
from support import packs, tiny

FORMATS = ("go-mlx", "mlx-lm", "peft")
KEY = "model.layers.0.self_attn.v_proj"
A, B = np.ones((4, 16), np.float32), np.ones((32, 4), np.float32)


def assert_updates(path, expected):
    found = packs.updates(read_adapter(path))
    assert found.keys() == expected.keys()
    for key in expected:
        np.testing.assert_allclose(found[key], expected[key], atol=1e-6)


@pytest.mark.parametrize("source", FORMATS)
@pytest.mark.parametrize("target", FORMATS)
def test_conversion_writes_the_targets_own_layout(tmp_path, pairs, out, source, target):
    given = packs.save_adapter(tmp_path / "given", pairs, source)
    info = convert_lora_adapter(given, out, target)
    assert (info.format, info.rank, info.alpha, info.scale) == (target, 4, 8, 2)
    expected = packs.save_adapter(tmp_path / "expected", pairs, target)
    assert sorted(os.listdir(out)) == sorted(os.listdir(expected))
    np.testing.assert_equal(packs.load_pack(out), packs.load_pack(expected))


def test_go_mlxs_own_adapter_is_written_back_unchanged(golden, out):
    original = golden / "adapter-trained"
    write_adapter(out, read_adapter(original))
    np.testing.assert_equal(packs.load_pack(out), packs.load_pack(original))
    configs = [packs.read_json(folder / "adapter_config.json") for folder in (out, original)]
    assert configs[0] == configs[1]


def test_the_hash_is_go_mlxs(adapter):
    files = (adapter / "adapter_config.json", adapter / "adapter.safetensors")
    digests = "\n".join(hashlib.sha256(file.read_bytes()).hexdigest() for file in files)
    info = inspect_lora_adapter(adapter)
    assert info.hash == hashlib.sha256(digests.encode()).hexdigest()
    assert (info.name, info.target_keys) == ("adapter", ["self_attn.q_proj", "self_attn.v_proj"])


BOTH = {"rank": 4, "alpha": 16, "scale": 10.0}


@pytest.mark.parametrize(
    ("format", "config", "scale"),
    [
        ("go-mlx", {"alpha": 0}, 2),
        ("go-mlx", {"alpha": None, "scale": 20}, 20),
        ("peft", {"use_rslora": True}, 4),
        ("peft", {"alpha_pattern": {"0.self_attn.v_proj": 2, "v_proj": 40}}, 0.5),
        ("peft", {"alpha_pattern": {"proj": 40}}, 2),
        ("peft", {"r": 16, "rank_pattern": {"v_.*": 4}, "use_rslora": True}, 4),
        ("mlx-lm", {"lora_parameters": BOTH}, 10),
        ("mlx-lm", {"lora_parameters": BOTH, "lora_layers": 16, "use_dora": False}, 10),
        ("mlx-lm", {"lora_parameters": BOTH, "lora_layers": 16}, 40),
        ("mlx-lm", {"lora_parameters": {"rank": 4, "alpha": 16}}, 4),
    ],
)
def test_each_way_of_stating_the_scale(tmp_path, format, config, scale):
    packs.save_adapter(tmp_path, {KEY: (A, B)}, format)
    tiny.edit_json(tmp_path / "adapter_config.json", **config)
    assert read_adapter(tmp_path).scales == {KEY: scale}


def test_a_scale_that_contradicts_alpha_wins_with_a_warning(adapter):
    tiny.edit_json(adapter / "adapter_config.json", scale=5)
    with pytest.warns(UserWarning, match="scale 5 but alpha / rank = 2"):
        assert set(read_adapter(adapter).scales.values()) == {5}


def test_mlx_lms_default_scale_exports_as_alpha(tmp_path, model, out):
    lora = {"rank": 8, "scale": 20.0, "dropout": 0.25}
    pairs = packs.random_pairs(model, rank=8)
    given = packs.save_adapter(tmp_path / "given", pairs, "mlx-lm", lora_parameters=lora)
    convert_lora_adapter(given, out, "peft")
    config = packs.read_json(out / "adapter_config.json")
    assert (config["r"], config["lora_alpha"], config["lora_dropout"]) == (8, 160, 0.25)


@pytest.mark.parametrize("target", FORMATS)
def test_ranks_and_scales_that_vary_by_layer_survive_conversion(tmp_path, model, out, target):
    pairs = packs.random_pairs(model, ["q_proj"]) | packs.random_pairs(model, ["up_proj"], rank=6)
    patterns = {"rank_pattern": {"up_proj": 6}, "alpha_pattern": {"up_proj": 3}}
    convert_lora_adapter(packs.save_adapter(tmp_path / "a", pairs, "peft", **patterns), out, target)
    assert_updates(out, {k: (0.5 if "up" in k else 2) * b @ a for k, (a, b) in pairs.items()})


@pytest.mark.parametrize(
    ("format", "key", "value"),
    [
        ("peft", "use_a_future_variant", True),
        ("peft", "modules_to_save", ["norm"]),
        ("peft", "trainable_token_indices", [3, 3]),
        ("peft", "bias", "all"),
        ("peft", "peft_type", "IA3"),
        ("peft", "init_lora_weights", "pissa_niter_4"),
        ("peft", "layer_replication", [[0, 2], [0, 2]]),
        ("peft", "lora_alpha", "16"),
        ("mlx-lm", "fine_tune_type", "full"),
        ("go-mlx", "rank", -1),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, format, key, value):
    packs.save_adapter(tmp_path, {KEY: (A, B)}, format, **{key: value})
    with pytest.raises(ValueError, match=rf"adapter_config\.json: {key}"):
        read_adapter(tmp_path)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({}, "no LoRA tensors"),
        ({"lora_a": A}, f"missing for {KEY}.lora_a"),
        ({"lora_a": A, "lora_b": B, "m": B}, f"not LoRA matrices.*{KEY}.m"),
        ({"lora_a": A.T, "lora_b": B.T}, rf"{KEY} has shapes \[16, 4\] and \[4, 32\]"),
        ({"lora_a": A[:2], "lora_b": B[:, :2]}, "at rank 4"),
        ({"lora_a": A * np.nan, "lora_b": B}, f"NaN or infinity in {KEY}"),
        ({"lora_a": A.astype(np.uint32), "lora_b": B}, "floating point"),
    ],
)
def test_an_adapter_that_would_not_act_as_trained_is_refused(adapter, tensors, message):
    named = {f"{KEY}.{name}": values for name, values in tensors.items()}
    tiny.save_weights(adapter / "adapter.safetensors", named)
    with pytest.raises(ValueError, match=message):
        read_adapter(adapter)


def test_an_adapter_for_another_model_is_named(tmp_path, adapter, out):
    wider = tiny.make_model(tmp_path / "wider", hidden_size=128)
    with pytest.raises(ValueError, match=r"q_proj is \[128, 128\] but its update is \[64, 64\]"):
        convert_lora_adapter(adapter, out, "peft", wider)
    shallower = tiny.make_model(tmp_path / "shallower", num_hidden_layers=1)
    with pytest.raises(ValueError, match=r"model lacks: model\.layers\.1\."):
        convert_lora_adapter(adapter, out, "peft", shallower)
    assert not out.exists()


def test_vision_layers_are_skipped_with_a_warning(tmp_path):
    text = "model.language_model.layers.0.self_attn.v_proj"
    pairs = {text: (A, B), "model.vision_tower.encoder.layers.0.self_attn.v_proj": (A, B)}
    with pytest.warns(UserWarning, match="skipped 2"):
        weights = read_adapter(packs.save_adapter(tmp_path, pairs, "peft"))
    assert list(weights.pairs) == [KEY] and weights.multimodal


def test_mlx_lms_numbered_checkpoints_are_read_only_when_named(tmp_path):
    packs.save_adapter(tmp_path, {KEY: (A, B)}, "mlx-lm")
    checkpoint = (tmp_path / "adapters.safetensors").rename(tmp_path / "z100_adapters.safetensors")
    packs.save_adapter(tmp_path, {KEY: (A, 3 * B)}, "mlx-lm")
    assert_updates(tmp_path, {KEY: 6 * B @ A})
    assert_updates(checkpoint, {KEY: 2 * B @ A})


def test_saving_over_another_format_leaves_one_adapter_and_other_files(adapter):
    (adapter / "notes.txt").write_text("mine")
    write_adapter(adapter, read_adapter(adapter), "peft")
    assert sorted(os.listdir(adapter)) == [
        "adapter_config.json",
        "adapter_model.safetensors",
        "notes.txt",
    ]


def test_a_weight_file_as_the_path(adapter, pairs, out):
    write_adapter(out / "mine.safetensors", read_adapter(adapter))
    assert_updates(out, {key: 2 * b @ a for key, (a, b) in pairs.items()})
    with pytest.raises(ValueError, match=r"reads only adapters\.safetensors"):
        write_adapter(out / "mine.safetensors", read_adapter(adapter), "mlx-lm")


def test_nan_never_replaces_a_good_adapter(adapter):
    weights, before = read_adapter(adapter), inspect_lora_adapter(adapter).hash
    a, b = weights.pairs[KEY]
    weights.pairs[KEY] = a * float("nan"), b
    with pytest.raises(ValueError, match="NaN"):
        write_adapter(adapter, weights)
    assert inspect_lora_adapter(adapter).hash == before


def test_merged_adapters_have_no_cross_terms(tmp_path, out):
    sources = []
    for a, b, weight in ((1.0, 2.0, 1), (3.0, 4.0, -1)):
        pair = np.full((1, 1), a), np.full((1, 1), b)
        folder = packs.save_adapter(tmp_path / str(a), {KEY: pair}, alpha=1)
        sources.append(ModelMergeSource(folder, weight))
    merge_lora_adapters(sources, out)
    assert_updates(out, {KEY: [[-10]]})


def test_one_adapter_at_weight_one_is_itself(adapter, out):
    info = merge_lora_adapters([ModelMergeSource(adapter, 1)], out)
    assert (info.rank, info.alpha) == (4, 8)
    np.testing.assert_equal(packs.load_pack(out), packs.load_pack(adapter))


@pytest.mark.parametrize("target", FORMATS)
def test_adapters_of_other_ranks_layers_and_formats_merge(tmp_path, model, adapter, pairs, target):
    others = packs.random_pairs(model, ["v_proj", "up_proj"], rank=2, seed=2)
    other = packs.save_adapter(tmp_path / "other", others, "mlx-lm", alpha=10)
    merge_lora_adapters(
        [ModelMergeSource(adapter), ModelMergeSource(other)], tmp_path / "m", target
    )
    expected = {key: 0.5 * 2 * b @ a for key, (a, b) in pairs.items()}
    for key, (a, b) in others.items():
        expected[key] = expected.get(key, 0) + 0.5 * 5 * b @ a
    assert_updates(tmp_path / "m", expected)


def test_saving_reads_a_path_as_loading_does(adapter, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    weights = read_adapter(adapter)
    write_adapter("~/saved", weights)
    assert_updates(tmp_path / "home" / "saved", packs.updates(weights))
    with pytest.raises(ValueError, match="path is empty"):
        write_adapter("", weights)


@pytest.mark.filterwarnings("error")
def test_a_second_weight_file_warns_only_if_it_changes_the_firsts_settings(adapter, pairs, out):
    write_adapter(adapter / "later.safetensors", read_adapter(adapter))
    stronger = read_adapter(packs.save_adapter(out, pairs, alpha=32))
    with pytest.warns(UserWarning, match="rank 4 and alpha 8"):
        write_adapter(adapter / "other.safetensors", stronger)


def test_an_adapter_neither_replaces_nor_joins_a_models_weights(model, adapter):
    weights, original = read_adapter(adapter), (model / "model.safetensors").read_bytes()
    for name in ("model.safetensors", "lora.safetensors"):
        with pytest.raises(FileExistsError, match=r"model\.safetensors there holds other weights"):
            write_adapter(model / name, weights)
    for path in (model, model / "adapter.safetensors", *[adapter / "again.safetensors"] * 2):
        write_adapter(path, weights)
    (model / "config.json").unlink()
    with pytest.raises(FileExistsError, match="holds other weights"):
        write_adapter(model / "model.safetensors", weights)
    assert (model / "model.safetensors").read_bytes() == original
