"""Fused models load in transformers and mlx-lm, and act as the base with its adapter."""

import numpy as np
import pytest

import pymlxc
from support import gguf_files, narrow, packs, peer_logits as logits, tiny

transformers, mlx_lm = pytest.importorskip("transformers"), pytest.importorskip("mlx_lm")
pytest.importorskip("peft")


def fuse(model, adapter, name, **keywords):
    out = model.parent / name
    result = pymlxc.fuse_lora_into_model_pack(
        model_path=model, adapter_path=adapter, output_path=out, **keywords
    )
    return out, result.survival


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_a_sharded_model_equals_peft_with_the_adapter(tmp_path, architecture):
    model = packs.shard(logits.make_model(tmp_path / "model", architecture))
    pairs = packs.random_pairs(model, packs.PROJECTIONS, deviation=0.05)
    adapter = packs.save_adapter(tmp_path / "adapter", pairs, "peft", target_modules=list(pairs))
    expected, (fused, _) = logits.transformers(model, adapter), fuse(model, adapter, "fused")
    for reader in (logits.transformers, logits.mlx_lm, logits.ours):
        logits.assert_agree(reader(fused), expected)


@pytest.mark.parametrize("case", gguf_files.CASES)
def test_a_gguf_file_fuses_into_a_folder_that_both_load(tmp_path, case):
    model = gguf_files.make_model(tmp_path / "model", *gguf_files.CASES[case])
    adapter = packs.save_adapter(
        tmp_path / "adapter", packs.random_pairs(model, ["v_proj", "qkv_proj"])
    )
    file = gguf_files.export(model)
    fused, _ = fuse(file, adapter, "fused", dtype="float32")
    expected = logits.ours(file, adapter)
    logits.assert_agree(logits.transformers(fused), expected)
    if case.startswith("qwen3_5"):  # mlx-lm knows these only without the ending _text.
        tiny.edit_json(fused / "config.json", model_type=case)
    # mlx-lm takes no dense gpt-oss, has no window for Gemma 2, and gives Phi only its long factors.
    if case not in ("gpt_oss", "gemma2", "phi3 longrope"):
        logits.assert_agree(logits.mlx_lm(fused), expected)


@pytest.mark.parametrize("case", ["qwen3_next", "qwen3_moe", "lfm2", "phi3"])
def test_mlx_lm_loads_a_folder_that_is_fused_from_a_quantised_file(tmp_path, case):
    model = gguf_files.make_model(tmp_path / "model", *gguf_files.CASES[case])
    pairs = packs.random_pairs(model, ["v_proj", "qkv_proj"])
    adapter, file = packs.save_adapter(tmp_path / "a", pairs), gguf_files.export(model, "q8_0")
    fused, _ = fuse(file, adapter, "fused", dtype="float32")
    for reader in (logits.mlx_lm, logits.ours):
        logits.assert_agree(reader(fused), logits.ours(file, adapter))


def test_mlx_lm_loads_a_gpt_oss_that_is_fused_from_an_mxfp4_file(tmp_path):
    model = narrow.as_mxfp4(gguf_files.make_model(tmp_path / "model", *gguf_files.CASES["gpt_oss"]))
    pairs = packs.random_pairs(model, ["v_proj"])
    adapter, file = packs.save_adapter(tmp_path / "adapter", pairs), gguf_files.export(model)
    fused, _ = fuse(file, adapter, "fused", dtype="float32")
    logits.assert_agree(logits.mlx_lm(fused), logits.ours(file, adapter))


def test_transformers_does_not_round_a_float32_output_again(tmp_path):
    model = tiny.make_model(tmp_path / "model", dtype="bfloat16")
    adapter = packs.save_adapter(tmp_path / "adapter", packs.random_pairs(model, deviation=0.01))
    fused, _ = fuse(model, adapter, "fused", dtype="float32")
    logits.assert_agree(logits.transformers(fused), logits.ours(model, adapter))


def test_a_faint_update_to_a_four_bit_base_is_kept_unless_requantised(tmp_path):
    dense, base = tiny.make_model(tmp_path / "dense"), tmp_path / "base"
    weights = {
        name: 0.16 * w if "proj" in name else w for name, w in packs.load_pack(dense).items()
    }
    tiny.save_weights(dense / "model.safetensors", weights)
    mlx_lm.convert(str(dense), str(base), quantize=True)
    pairs = packs.random_pairs(dense, ["v_proj", "down_proj"], deviation=0.00005**0.5)
    adapter = packs.save_adapter(tmp_path / "adapter", pairs)
    expected = logits.ours(base, adapter)
    effect = np.linalg.norm(expected - logits.ours(base))

    mixed, dequantised = (
        fuse(base, adapter, "mixed")[0],
        fuse(base, adapter, "all", dequantize=True)[0],
    )
    for found in (logits.ours(mixed), logits.mlx_lm(mixed), logits.transformers(dequantised)):
        assert np.linalg.norm(found - expected) < 0.01 * effect
    with pytest.warns(UserWarning, match="survived"):
        packed, survival = fuse(base, adapter, "packed", requantize=True)
    assert survival < 0.2 and np.linalg.norm(logits.mlx_lm(packed) - expected) > 0.5 * effect


def test_both_libraries_stop_at_the_end_of_a_turn(tmp_path):
    model = packs.write_piece_tokenizer(tiny.make_model(tmp_path / "model"), add_space=True)
    fused, _ = fuse(model, packs.save_adapter(tmp_path / "a", packs.random_pairs(model)), "fused")
    assert logits.load_transformers(fused).generation_config.eos_token_id == [2, 3]
    assert set(mlx_lm.load(str(fused))[1].eos_token_ids) == {2, 3}


def test_a_multimodal_mixture_of_experts_returns_from_mlx_lms_layout(tmp_path):
    text, dense, base = tiny.make_config("gemma4_moe"), tmp_path / "dense", tmp_path / "base"
    config = transformers.Gemma4Config(text_config=text, vision_config=None, audio_config=None)
    transformers.Gemma4ForConditionalGeneration(config).save_pretrained(dense)
    # mlx-lm reads the older keys, which released models have.
    tiny.edit_json(dense / "config.json", text_config=text, vocab_size=tiny.VOCAB_SIZE)
    pymlxc.quantize_model_pack(model_path=dense, output_path=base, bits=8)
    pairs = packs.random_pairs(tiny.make_model(tmp_path / "text", "gemma4_moe"))
    adapter, merged = packs.save_adapter(tmp_path / "adapter", pairs), tmp_path / "merged"

    fused, _ = fuse(base, adapter, "fused", dequantize=True)
    pymlxc.merge_model_packs(sources=[pymlxc.ModelMergeSource(base)] * 2, output_path=merged)
    for reader in (logits.transformers, logits.mlx_lm, logits.ours):
        logits.assert_agree(reader(fused), logits.ours(base, adapter))
        logits.assert_agree(reader(merged), logits.ours(base))
