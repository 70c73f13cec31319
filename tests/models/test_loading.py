import gc
import weakref

import numpy as np
import pytest

import pymlxc as mlx
from support import tiny
from support.decoding import (
    active_adapter,
    chain_model,
    ids_of,
    logits_of,
    quantize_in_place,
    random_ids,
)

IDS = random_ids(1, 6)


def rewrite(folder, change):
    weights = tiny.load_weights(folder / "model.safetensors")
    tiny.save_weights(folder / "model.safetensors", change(weights))
    return folder


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model.", ""])
def test_nested_names_load_and_other_modalities_are_left(pack, prefix, tmp_path):
    def nest(weights):
        nested = {prefix + name.removeprefix("model."): value for name, value in weights.items()}
        unused = ("vision_tower.patch.weight", f"{prefix}layers.0.self_attn.rotary_emb.inv_freq")
        return nested | dict.fromkeys(unused, np.ones(3, np.float32))

    nested = mlx.load_model(rewrite(tiny.make_model(tmp_path, "gemma3", tokenizer=False), nest))
    np.testing.assert_array_equal(
        logits_of(nested, IDS), logits_of(mlx.load_model(pack("gemma3")), IDS)
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 3}, "no tensor model.layers.2.self_attn.q_proj.weight"),
        ({"num_hidden_layers": 1}, "no use for the tensors model.layers.1.input_layernorm.weight"),
        ({"intermediate_size": 96}, r"gate_proj.weight has shape \[128, 64\].*\[96, 64\]"),
        ({"attention_bias": True}, "no tensor model.layers.0.self_attn.q_proj.bias"),
        ({"model_type": "qwen2_moe"}, "'qwen2_moe' is not supported"),
    ],
)
def test_weights_that_disagree_with_the_config_are_named(change, message, tmp_path):
    tiny.edit_json(tiny.make_model(tmp_path, tokenizer=False) / "config.json", **change)
    with pytest.raises(ValueError, match=message) as caught:
        mlx.load_model(tmp_path)
    assert str(tmp_path) in str(caught.value)


def test_a_tied_head_that_is_stored_twice_is_held_once(tmp_path):
    folder = tiny.make_model(tmp_path, tokenizer=False)
    untied = logits_of(mlx.load_model(folder), IDS)
    tiny.edit_json(folder / "config.json", tie_word_embeddings=True)
    np.testing.assert_array_equal(logits_of(mlx.load_model(folder), IDS), untied)
    rewrite(folder, lambda old: old | {"lm_head.weight": old["model.embed_tokens.weight"]})
    net = mlx.training_model(mlx.load_model(folder))
    assert net.head.weight is net.embedding.weight


def test_layers_that_share_keys_may_still_store_their_own(pack, tmp_path):
    spare = {"model.layers.3.self_attn.k_proj.weight": np.ones((64, 64), np.float32)}
    rewrite(tiny.make_model(tmp_path, "gemma4", tokenizer=False), lambda old: old | spare)
    model = mlx.load_model(tmp_path)
    assert len(mlx.training_model(model).new_cache()) == 2
    expected = logits_of(mlx.load_model(pack("gemma4")), IDS)
    np.testing.assert_array_equal(logits_of(model, IDS), expected)


def test_a_quantised_pack_reports_its_width_and_refuses_another(pack, tmp_path):
    folder = quantize_in_place(tiny.make_model(tmp_path, tokenizer=False), bits=8)
    model = mlx.load_model(folder, mlx.with_quantization(8))
    assert (model.info().quant_bits, model.info().quant_group) == (8, 32)
    dense = mlx.load_model(pack(), mlx.with_quantization(4))
    assert 0 < np.abs(logits_of(model, IDS) - logits_of(dense, IDS)).max() < 0.15
    with pytest.raises(ValueError, match="8 bits, not 4"):
        mlx.load_model(folder, quantization=4)


def test_packed_weights_need_their_scales(tmp_path):
    folder = quantize_in_place(tiny.make_model(tmp_path, tokenizer=False), bits=4)
    rewrite(folder, lambda old: {k: v for k, v in old.items() if k != "lm_head.scales"})
    with pytest.raises(ValueError, match=r"lm_head\.weight has dtype uint32 and no scales"):
        mlx.load_model(folder)


def test_token_ids_need_no_tokenizer(model, tmp_path):
    bare = mlx.load_model(tiny.make_model(tmp_path, tokenizer=False))
    ours, expected = (ids_of(m.generate_stream([5, 6], max_tokens=4)) for m in (bare, model))
    assert ours == expected
    for prompt in ("Hello", [5, 6]):
        with pytest.raises(FileNotFoundError, match=r"tokenizer\.json"):
            bare.generate(prompt)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"device": "tpu"}, ValueError, "'cpu' or 'gpu', got 'tpu'"),
        ({"context_length": -1}, ValueError, "context length"),
        ({"quantization": -4}, ValueError, "quantization"),
        ({"dtype": "int8"}, ValueError, "float32, bfloat16 or float16"),
        ({"adapter": "x"}, TypeError, "did you mean 'adapter_path'"),
    ],
)
def test_bad_settings_are_refused(pack, settings, error, message):
    with pytest.raises(error, match=message):
        mlx.load_model(pack(), **settings)


def test_a_missing_gpu_falls_back_with_a_warning(pack):
    if mlx.gpu_available():
        pytest.skip("there is a GPU")
    with pytest.warns(UserWarning, match="no GPU"):
        model = mlx.load_model(pack(), mlx.with_device("gpu"))
    assert mlx.training_model(model).device == "cpu"


def test_generation_config_stops_a_model_without_a_tokenizer(tmp_path):
    folder = chain_model(tmp_path, {5: 6, 6: 7, 7: 8}, tokenizer=False)
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 7]}')
    assert ids_of(mlx.load_model(folder).generate_stream([5], max_tokens=3)) == [6]


def test_an_adapter_given_as_the_model_is_called_one(model, tmp_path):
    mlx.new_lora(model).save(tmp_path)
    with pytest.raises(FileNotFoundError, match="only an adapter"):
        mlx.load_model(tmp_path)


def test_closing_frees_an_adapted_model_at_once(model):
    layer = weakref.ref(next(iter(active_adapter(model).layers.values())).base)
    gc.disable()
    try:
        model.close()
        assert layer() is None
    finally:
        gc.enable()


def test_a_model_that_gives_nan_says_so_instead_of_answering(tmp_path):
    spoiled = {"model.norm.weight": np.full(64, np.nan, np.float32)}
    model = mlx.load_model(rewrite(tiny.make_model(tmp_path), lambda weights: weights | spoiled))
    with pytest.raises(ValueError, match="logits are NaN"):
        model.generate("Hello")


def test_mistrals_second_copy_of_the_weights_is_left_alone(model, tmp_path):
    native = {"layers.0.attention.wq.weight": np.ones((64, 64), np.float32)}
    tiny.save_weights(tiny.make_model(tmp_path) / "consolidated.safetensors", native)
    np.testing.assert_array_equal(logits_of(mlx.load_model(tmp_path), IDS), logits_of(model, IDS))
