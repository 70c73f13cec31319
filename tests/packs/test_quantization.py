import numpy as np
import pytest

from pymlxc.packs import quantize_model_pack
from support import packs, tiny

pytestmark = pytest.mark.usefixtures("small_chunks")


def assert_within_a_step(tensors, layer, original, bits, group_size):
    groups = original.reshape(*original.shape[:-1], -1, group_size)
    step = np.ptp(groups, axis=-1, keepdims=True) / (2**bits - 1)
    error = packs.dequantized(tensors, layer, bits).reshape(groups.shape) - groups
    assert (np.abs(error) <= 1.1 * step).all()


@pytest.mark.parametrize(("bits", "group_size"), [(4, 64), (8, 32)])
def test_every_matrix_is_within_a_step_of_the_original(model, out, bits, group_size):
    original = packs.load_pack(packs.shard(model))
    result = quantize_model_pack(
        model_path=model, output_path=out, bits=bits, group_size=group_size
    )
    tensors = packs.load_pack(out)
    for name, values in original.items():
        if values.ndim == 1:
            np.testing.assert_array_equal(tensors[name], values)
        else:
            assert_within_a_step(tensors, name.removesuffix(".weight"), values, bits, group_size)
    assert (result.pack.quant_bits, result.pack.quant_group) == (bits, group_size)
    assert result.quantized_weights == 16 and len(result.weight_files) == 3
    assert result.bits_per_weight == pytest.approx(bits + 64 / group_size, abs=0.1)
    assert packs.read_json(out / "quantize_provenance.json")["version"] == 1


def test_rows_that_do_not_divide_stay_dense(model, out):
    result = quantize_model_pack(model_path=model, output_path=out, group_size=128)
    assert result.quantized_weights == 2 and "lm_head.weight" in result.dense_weight_keys
    assert packs.read_json(out / "config.json")["quantization"]["lm_head"] is False


def test_experts_are_split_and_the_router_keeps_eight_bits(tmp_path, out):
    model, layer = tiny.make_model(tmp_path / "moe", "gemma4_moe"), "model.layers.1"
    quantize_model_pack(model_path=model, output_path=out)
    original, tensors = packs.load_pack(model), packs.load_pack(out)
    gate, up = np.split(original[f"{layer}.experts.gate_up_proj"], 2, axis=1)
    assert_within_a_step(tensors, f"{layer}.experts.switch_glu.gate_proj", gate, 4, 64)
    assert_within_a_step(tensors, f"{layer}.experts.switch_glu.up_proj", up, 4, 64)
    router = f"{layer}.router.proj"
    assert_within_a_step(tensors, router, original[f"{router}.weight"], 8, 64)


def test_quantising_twice_warns(tmp_path, model, out):
    quantize_model_pack(model_path=model, output_path=tmp_path / "8bit", bits=8)
    with pytest.warns(UserWarning, match="already quantised"):
        assert (
            quantize_model_pack(model_path=tmp_path / "8bit", output_path=out).pack.quant_bits == 4
        )


def test_a_config_that_misstates_the_bits_is_refused(tmp_path, model, out):
    quantize_model_pack(model_path=model, output_path=tmp_path / "8bit", bits=8)
    tiny.edit_json(tmp_path / "8bit" / "config.json", quantization={"bits": 4, "group_size": 64})
    with pytest.raises(ValueError, match="does not hold 4-bit groups of 64"):
        quantize_model_pack(model_path=tmp_path / "8bit", output_path=out)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [({"bits": 7}, "bits must be"), ({"group_size": 7}, "group_size must be"), ({}, "no matrix")],
)
def test_impossible_requests_are_refused(tmp_path, out, keywords, message):
    model = tiny.make_model(tmp_path / "odd", hidden_size=48, intermediate_size=80)
    with pytest.raises(ValueError, match=message):
        quantize_model_pack(model_path=model, output_path=out, **keywords)


@pytest.mark.parametrize("differs", [True, False])
def test_a_tied_models_stored_head_is_kept_only_if_it_differs(model, out, differs):
    weights = packs.load_pack(model)
    if not differs:
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    tiny.save_weights(model / "model.safetensors", weights)
    tiny.edit_json(model / "config.json", tie_word_embeddings=True)
    quantize_model_pack(model_path=model, output_path=out)
    assert ("lm_head.weight" in packs.load_pack(out)) == differs
    assert packs.read_json(out / "config.json")["tie_word_embeddings"] != differs
