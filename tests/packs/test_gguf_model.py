"""GGUF files as models, against the packs that they were made from and the gguf package."""

import json
import os
import shutil
import struct

import numpy as np
import pytest

import pymlxc as mlx
from pymlxc.cli.main import main
from pymlxc.core import kernels
from pymlxc.packs.families import FAMILIES
from pymlxc.packs.gguf_model import architectures, file as gguf_file, tensors as gguf_tensors
from support import narrow, packs, tiny

gguf = pytest.importorskip("gguf")
from support import gguf_files  # noqa: E402
from support.gguf_files import CASES, export, gemma4, logits, make_model, rewritten  # noqa: E402

Kind = gguf.GGMLQuantizationType
CHAT = [{"role": "user", "content": "the  cat at 12,\n naïve 猫 "}]
DOWN = "blk.0.ffn_down.weight"
# Bits in memory for each weight.
HELD = {"Q4_0": 5, "Q4_1": 5, "Q4_K": 6, "F16": 16, "BF16": 16, "MXFP4": 4.25}
HELD |= dict.fromkeys(["Q5_0", "Q5_1", "Q8_0", "IQ4_NL"], 9)
HELD |= dict.fromkeys(["Q5_K", "IQ4_XS", "IQ3_S", "IQ3_XXS", "IQ2_XXS", "IQ1_S"], 10)
HELD |= dict.fromkeys(["Q6_K", "Q3_K", "Q2_K", "IQ2_S", "IQ2_XS", "IQ1_M", "TQ1_0"], 32)


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("gguf") / "m", dtype="float16")


@pytest.fixture(scope="module")
def file(pack):
    return export(pack)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide") / "m"
    return export(tiny.make_model(folder, intermediate_size=512, num_hidden_layers=1))


@pytest.mark.parametrize("case", CASES)
def test_a_file_gives_its_packs_logits_ids_and_prompt(tmp_path, case):
    pack = make_model(tmp_path / "m", *CASES[case])
    file = export(pack)
    # Only Gemma 2's queries are rounded, since export scales them.
    np.testing.assert_allclose(logits(file), logits(pack), atol=5e-3 if case == "gemma2" else 2e-4)
    ours, theirs = mlx.metal.load_tokenizer(file), mlx.metal.load_tokenizer(pack)
    prompt = theirs.render_chat(CHAT)
    assert ours.render_chat(CHAT) == prompt and ours.encode(prompt) == theirs.encode(prompt)
    assert ours.decode(ours.encode(CHAT[0]["content"])) == CHAT[0]["content"]
    assert ours.vocabulary() == theirs.vocabulary() and {*theirs.stop_ids()} <= {*ours.stop_ids()}
    assert mlx.inspect_model_pack(file).native_loadable


def test_every_architecture_that_exports_loads():
    written = {family.gguf.architecture for family in FAMILIES.values() if family.gguf}
    assert written <= architectures._ARCHITECTURES.keys()


@pytest.mark.parametrize("case", ["gemma4", "gemma4_moe", "gemma4_unified"])
def test_gemma_4(tmp_path, case):
    pack, file = gemma4(tmp_path, case)
    np.testing.assert_allclose(logits(file), logits(pack), atol=1e-5)
    text = CHAT[0]["content"]
    assert mlx.load_tokenizer(file).encode(text) == mlx.load_tokenizer(pack).encode(text)


@pytest.mark.parametrize("kind", HELD)
def test_any_blocks_keep_their_exact_values(wide, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(gguf_file, "_CHUNK_VALUES", 512 * 24)
    values, size = gguf.GGML_QUANT_SIZES[Kind[kind]]
    blocks = np.random.default_rng(0).integers(0, 256, (8 * 64 * 512 // values, size), np.uint8)
    with np.errstate(all="ignore"):
        usable = np.abs(gguf.dequantize(blocks, Kind[kind])).max(1) < 500
    data = blocks[usable][: 64 * 512 // values].reshape(64, -1)
    file = rewritten(wide, tmp_path / "a.gguf", tensors={DOWN: (data, Kind[kind])})
    site = mlx.training_model(mlx.load_model(file)).sites()["model.layers.0.mlp.down_proj"]
    expected = gguf.dequantize(data, Kind[kind])
    picked = site.forward(mlx.from_numpy(np.eye(512, dtype=np.float32))).numpy().T
    np.testing.assert_allclose(picked, expected, rtol=1e-2, atol=1e-6)
    np.testing.assert_array_equal(site.dense_weight().numpy(), expected)
    assert sum(part.num_bytes() for part in site.parameters().values()) == HELD[kind] * 64 * 64


def test_quantised_value_heads_move_whole_and_guessing_blocks_are_left_out(tmp_path):
    heads = {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
    small = export(tiny.make_model(tmp_path / "m", "qwen3_5_moe", **heads), "q8_0")
    dense = {
        tensor.name: (gguf.dequantize(tensor.data, tensor.tensor_type).squeeze(), Kind.F32)
        for tensor in gguf.GGUFReader(small).tensors
    }
    dense["blk.3.nextn.eh_proj.weight"] = np.ones(4, "f4"), Kind.F32
    keys = {"qwen35moe.block_count": 4, "qwen35moe.nextn_predict_layers": 1}
    wide = rewritten(small, tmp_path / "a.gguf", keys, dense)
    np.testing.assert_allclose(logits(small), logits(wide), atol=1e-4)


@pytest.mark.parametrize(("kinds", "bits"), [("Q8_0 Q8_0", 8), ("Q8_0 Q4_0", 0), ("F16 Q4_0", 0)])
def test_qwen3_nexts_split_inputs_are_joined_without_rounding(tmp_path, kinds, bits):
    whole = export(make_model(tmp_path / "m", *CASES["qwen3_next"]))
    exact = gguf_files.split_inputs(whole, tmp_path / "exact.gguf")
    np.testing.assert_array_equal(logits(exact), logits(whole))
    small = gguf_files.split_inputs(whole, tmp_path / "small.gguf", kinds.split())
    dense = {
        tensor.name: (gguf.dequantize(tensor.data, tensor.tensor_type), Kind.F32)
        for tensor in gguf.GGUFReader(small).tensors
    }
    wide = rewritten(small, tmp_path / "wide.gguf", tensors=dense)
    np.testing.assert_allclose(logits(small), logits(wide), atol=1e-4)
    sites = mlx.training_model(mlx.load_model(small)).sites()
    joined = sites["model.layers.0.linear_attn.in_proj_qkvz"]
    assert (joined.bits if joined.scales is not None else 0) == bits
    short = {"blk.0.attn_gate.weight": (np.ones((3, 64), "f4"), Kind.F32)}
    with pytest.raises(ValueError, match=r"attn_gate\.weight do not fit its heads"):
        mlx.load_model(rewritten(exact, tmp_path / "bad.gguf", tensors=short))


def test_mxfp4_experts_stay_as_small_through_training_and_export(tmp_path):
    pack = narrow.as_mxfp4(make_model(tmp_path / "m", *CASES["gpt_oss"]))
    file, adapter = export(pack), tmp_path / "adapter"
    np.testing.assert_allclose(logits(file), logits(pack), atol=2e-4)
    model = mlx.load_model(file)
    stack = mlx.training_model(model).sites()["model.layers.0.mlp.experts.up_proj"]
    assert stack.weight.num_bytes() + stack.scales.num_bytes() == 4 * 128 * 64 * 4.25 / 8
    model.train_sft([{"input_ids": [5, 6, 7]}], learning_rate=0.01, save_path=adapter)
    tuned, source = (
        logits(file, adapter_path=adapter),
        {"model_path": file, "adapter_path": adapter},
    )
    mlx.fuse_lora_into_model_pack(**source, output_path=tmp_path / "fused")
    mlx.quantize_model_pack_to_gguf(**source, output_path=tmp_path / "again", format="f16")
    for made in ("fused", "again"):
        assert (
            np.abs(logits(tmp_path / made) - tuned).mean()
            < np.abs(logits(file) - tuned).mean() / 20
        )
    kinds = [each.tensor_type for each in gguf.GGUFReader(tmp_path / "again/model.gguf").tensors]
    assert kinds.count(Kind.MXFP4) == 6


@pytest.mark.parametrize("calls", ["<|call|>", "<|other|>"])
def test_only_harmony_goes_on_after_its_end_token(file, tmp_path, calls):
    tokens = gguf.GGUFReader(file).fields["tokenizer.ggml.tokens"].contents()
    keys = {"tokenizer.ggml.tokens": [*tokens[:-3], "<|end|>", "<|return|>", calls]}
    keys["tokenizer.ggml.merges"] = ["h e"]
    stops = mlx.metal.load_tokenizer(rewritten(file, tmp_path / "a.gguf", keys)).stop_ids()
    assert {*stops} - {0, 2} == ({286, 287} if calls == "<|call|>" else {285, 286})


def test_keys_that_llama_cpps_converter_adds(tmp_path):
    def changed(case, keys):
        whole = export(make_model(tmp_path / case, *CASES[case]))
        return whole, rewritten(whole, tmp_path / f"{case}.gguf", keys)

    unused = {"granite.ssm.state_size": 8, "granite.expert_shared_feed_forward_length": 128}
    whole, file = changed("granite", unused | {"granite.attention.head_count_kv": [2, 2]})
    np.testing.assert_array_equal(logits(file), logits(whole))
    with pytest.raises(ValueError, match=r"scaling\.finetuned = False"):
        mlx.load_model(rewritten(whole, file, {"granite.rope.scaling.finetuned": False}))
    whole, file = changed("olmo3", {"olmo2.attention.sliding_window_pattern": [True, False]})
    np.testing.assert_array_equal(logits(file), logits(whole))
    _, file = changed("phi3", {"phi3.attention.sliding_window": 4})
    tiny.edit_json(tmp_path / "phi3" / "config.json", sliding_window=4)
    np.testing.assert_allclose(logits(file), logits(tmp_path / "phi3"), atol=2e-4)


@pytest.mark.parametrize(
    ("family", "key", "value", "config"),
    [
        ("smollm3", "attention.rope_pattern", [False, True] * 2, {"no_rope_layers": [0, 1] * 2}),
        ("gpt_oss", "rope.scaling.yarn_truncate", False, {"truncate": False}),
        ("gpt_oss", "rope.scaling.yarn_truncate", True, {"truncate": True}),
        ("olmo3", "rope.scaling.yarn_attn_factor", 1.1386294, {"attention_factor": 1.1386294}),
        ("olmo3", "rope.scaling.attn_factor", 1.1386294, {"attention_factor": 1.1386294}),
    ],
)
def test_a_converters_key_means_what_its_config_did(tmp_path, family, key, value, config):
    whole = export(pack := make_model(tmp_path / "m", *CASES[family]))
    key = f"{gguf_file.open_gguf(whole).architecture}.{key}"
    if "scaling" in key:
        config = {"rope_scaling": packs.read_json(pack / "config.json")["rope_scaling"] | config}
    tiny.edit_json(pack / "config.json", **config)
    file = rewritten(whole, tmp_path / "a.gguf", {key: value})
    np.testing.assert_allclose(logits(file), logits(pack), atol=2e-4)
    if family == "olmo3":
        with pytest.raises(ValueError, match=r"only YaRN's own magnitude, 1\.1386"):
            mlx.load_model(rewritten(whole, file, {key: 0.9}))


@pytest.mark.parametrize("format", ["f16", "q8_0"])
def test_qwen3_5s_stacked_inputs_and_its_list_of_layers(tmp_path, format):
    heads = {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
    whole = export(tiny.make_model(tmp_path / "m", "qwen3_5", **heads), format)
    stored, tensors = {each.name: each for each in gguf.GGUFReader(whole).tensors}, {}
    marks = [f"blk.{layer}.ssm_a" in stored for layer in range(3)]
    pairs = {"attn_qkv_gate": "attn_qkv attn_gate", "ssm_beta_alpha": "ssm_beta ssm_alpha"}
    for layer in np.flatnonzero(marks):
        for name, pair in pairs.items():
            halves = [stored[f"blk.{layer}.{half}.weight"] for half in pair.split()]
            tensors |= {half.name: None for half in halves}
            both = np.vstack([half.data for half in halves]), halves[0].tensor_type
            tensors[f"blk.{layer}.{name}.weight"] = both
    keys = {"qwen35.attention.recurrent_layers": marks, "qwen35.full_attention_interval": 1}
    file = rewritten(whole, tmp_path / "a.gguf", keys, tensors)
    np.testing.assert_array_equal(logits(file), logits(whole))


def test_white_space_that_llama_cpp_would_keep_is_noted(tmp_path):
    def notes(model):
        out = model.with_name(f"{model.name}-out")
        return str(mlx.quantize_model_pack_to_gguf(model_path=model, output_path=out).notes)

    assert "white space" not in notes(gguf_files.with_phi_tokens(tiny.make_model(tmp_path / "a")))
    path = tiny.make_model(tmp_path / "b") / "tokenizer.json"
    *others, last = packs.read_json(path)["added_tokens"]
    tiny.edit_json(path, added_tokens=[*others, last | {"rstrip": True}])
    assert "white space next to <|im_end|>" in notes(path.parent)


def test_a_16_bit_file_computes_in_16_bits_where_that_is_fast(file, monkeypatch):
    choices = kernels.choices()
    monkeypatch.setattr(kernels, "choices", lambda: choices._replace(widens=False))
    assert mlx.training_model(mlx.load_model(file)).dtype == mlx.DTYPE_FLOAT16


def test_a_large_widening_is_announced(wide, tmp_path, monkeypatch):
    monkeypatch.setattr(gguf_tensors, "_NOTABLE_BYTES", 1000)
    tensors = {DOWN: (np.zeros((64, 420), np.uint8), Kind.Q6_K)}
    with pytest.warns(UserWarning, match="Q6_K tensors .* only in float32"):
        mlx.load_model(rewritten(wide, tmp_path / "a.gguf", tensors=tensors))


def test_rotary_factors_that_follow_no_rule(pack, file, tmp_path):
    factors = np.full(8, 3, np.float32)
    factors_file = rewritten(
        file, tmp_path / "a.gguf", {}, {"rope_freqs.weight": (factors, Kind.F32)}
    )
    linear = rewritten(file, tmp_path / "b.gguf", {"llama.rope.scale_linear": 3.0})
    np.testing.assert_allclose(logits(factors_file), logits(linear), atol=1e-4)
    assert np.abs(logits(linear) - logits(pack)).max() > 0.01


def test_folders_parts_and_files_without_a_suffix(file, tmp_path):
    expected = logits(file)
    rewritten(file, tmp_path / "split" / "m.gguf", split_max_tensors=8)
    parts = sorted((tmp_path / "split").iterdir())
    (tmp_path / "split" / "mmproj-m.gguf").touch()
    for path in (file.parent, parts[1], tmp_path / "split", shutil.copy(file, tmp_path / "blob")):
        np.testing.assert_array_equal(logits(path), expected)
    found = mlx.validate_model_pack(tmp_path / "split")
    assert found.weight_files == list(map(str, parts)) and found.chat_template == tiny.CHAT_TEMPLATE
    assert [model.num_files for model in mlx.discover_models(tmp_path)] == [3]

    other = shutil.copy(file, tmp_path / "split" / "other.gguf")
    with pytest.raises(ValueError, match=r"name one of them: m-00001-of-00003\.gguf, other\.gguf"):
        mlx.load_model(tmp_path / "split")
    assert [model.path for model in mlx.discover_models(tmp_path)] == [str(parts[0]), str(other)]
    parts[2].unlink()
    with pytest.raises(FileNotFoundError, match="lacks m-00003-of-00003"):
        mlx.load_model(parts[0])
    with pytest.raises(ValueError, match="the 3 parts"):
        mlx.load_model(parts[0].rename(tmp_path / "renamed.gguf"))


def test_weights_alone_take_the_config_and_tokenizer_beside_them(pack, tmp_path):
    folder = shutil.copytree(pack, tmp_path / "m")
    mlx.save_gguf(folder / "model.gguf", mlx.load_all_safetensors(folder / "model.safetensors"))
    (folder / "model.safetensors").unlink()
    np.testing.assert_array_equal(logits(folder), logits(pack))
    assert mlx.load_model(folder).chat(CHAT, max_tokens=4) == mlx.load_model(pack).chat(
        CHAT, max_tokens=4
    )
    (folder / "config.json").unlink()
    with pytest.raises(ValueError, match=r"needs the model's config\.json"):
        mlx.load_model(folder)


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture 'mamba' does not load"),
        ({"general.type": "adapter"}, {}, "adapter, and no model"),
        ({"llama.expert_count": 8}, {}, "settings expert_count"),
        ({"llama.rope.dimension_count": 4}, {}, "rope.dimension_count = 4"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "scaling.type = 'longrope'"),
        ({"llama.block_count": 2**30}, {}, "the limit is 4096"),
        ({"llama.block_count": None}, {}, "llama.block_count is missing"),
        ({"llama.embedding_length": "wide"}, {}, "llama.embedding_length must be"),
        ({"tokenizer.ggml.tokens": 3}, {}, "tokens must be a list"),
        ({}, {"blk.0.ssm_d": (np.ones(4, "f4"), Kind.F32)}, "no use for the tensors blk.0.ssm_d"),
        ({}, {DOWN: None}, "no tensor model.layers.0.mlp.down_proj.weight"),
        ({}, {DOWN: (np.ones((64, 4), "f4"), Kind.F32)}, r"has shape \[64, 4\]"),
    ],
)
def test_what_would_be_ignored_or_cannot_run_is_refused(file, tmp_path, keys, tensors, message):
    changed = rewritten(file, tmp_path / "a.gguf", keys, tensors)
    with pytest.raises(ValueError, match=message):
        mlx.load_model(changed)
    assert DOWN in tensors or not mlx.inspect_model_pack(changed).native_loadable


@pytest.mark.parametrize("splitter", ["made-up", None])
def test_an_unknown_splitter_needs_the_models_own_tokenizer(pack, file, tmp_path, splitter):
    changed = rewritten(file, tmp_path / "a.gguf", {"tokenizer.ggml.pre": splitter})
    packs.write_piece_tokenizer(tmp_path, add_space=True)
    with pytest.raises(ValueError, match=r"ggml\.pre = .*own tokenizer\.json beside"):
        mlx.load_model(changed).generate("a")
    assert mlx.inspect_model_pack(changed).has_issue("invalid_tokenizer")
    tiny.write_tokenizer(tmp_path)
    assert mlx.load_tokenizer(changed).encode("a cat") == mlx.load_tokenizer(pack).encode("a cat")


def test_damaged_files(file, tmp_path):
    whole, path = file.read_bytes(), tmp_path / "a.gguf"
    offset = whole.index(DOWN.encode()) + len(DOWN) + 4 + 16 + 4

    def with_number(place, number):
        return whole[:place] + struct.pack("<Q", number) + whole[place + 8 :]

    for data, message in [
        (whole[:-40], "cut short"),
        (whole[:300], "cut short"),
        (b"version https://git-lfs", "does not begin with GGUF"),
        (with_number(offset, 0), "overlaps"),
        (with_number(offset - 12, 2**50), "cut short"),
        (with_number(offset - 12, 0), "cannot hold"),
    ]:
        path.write_bytes(data)
        with pytest.raises(ValueError, match=f"not a valid GGUF file: .*{message}"):
            mlx.load_model(path)
        assert mlx.inspect_model_pack(path).has_issue("invalid_gguf")
    for place in (8, 24, whole.index(b"ggml.tokens") + 19):  # tensors, a key's length, tokens
        path.write_bytes(with_number(place, 2**29))
        os.truncate(path, 2**35)
        with pytest.raises(ValueError, match="the limit"):
            mlx.load_model(path)


def test_an_adapter_fuses_into_a_pack_that_exports_again(pack, tmp_path):
    named = {"tokenizer.chat_template.tool_use": "tools"}
    file = rewritten(export(pack, "q8_0"), tmp_path / "in" / "a.gguf", named)
    data, adapter = tmp_path / "train.jsonl", tmp_path / "adapter"
    data.write_text(json.dumps({"messages": [*CHAT, {"role": "assistant", "content": "a"}]}))
    fusing = ["--adapter", adapter, "--dtype", "float32", "--dequantize"]
    for name, *arguments in (
        ["train", "--data", data, "--steps", 3, "--batch-size", 1, "--lr", 0.01, "--out", adapter],
        ["fuse", *fusing, "--out", tmp_path / "dense"],
        ["fuse", "--adapter", adapter, "--out", tmp_path / "fused"],
        ["quantize", "--bits", 8, "--out", tmp_path / "small"],
        ["gguf", "--format", "q8_0", "--out", tmp_path / "again"],
    ):
        assert main([name, "--model", str(file), *map(str, arguments), "--quiet"]) == 0
    base, tuned = logits(file), logits(file, adapter_path=adapter)
    change = np.abs(tuned - base).mean()
    np.testing.assert_allclose(logits(tmp_path / "dense"), tuned, atol=1e-4)
    np.testing.assert_array_equal(logits(tmp_path / "again"), base)
    assert np.abs(logits(pack, adapter_path=adapter) - tuned).mean() < change / 5
    assert np.abs(logits(tmp_path / "fused") - tuned).mean() < change / 50
    assert np.abs(logits(tmp_path / "small") - base).mean() < change / 5
    for made in ("fused", "small", "again/model.gguf"):
        sources = mlx.load_tokenizer(tmp_path / made).chat_template.sources
        assert sources == {"default": tiny.CHAT_TEMPLATE, "tool_use": "tools"}
