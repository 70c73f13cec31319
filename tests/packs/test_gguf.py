import random
import struct

import gguf
import numpy as np
import pytest

from pymlxc.packs import quantize_model_pack_to_gguf, read_gguf_info
from pymlxc.packs.gguf.kquants import encode_q4_k, encode_q6_k
from support import packs, tiny

KQUANTS = [(encode_q4_k, "Q4_K", 0.078), (encode_q6_k, "Q6_K", 0.0185)]


def export(model, out, format="f16", **keywords):
    return quantize_model_pack_to_gguf(model_path=model, output_path=out, format=format, **keywords)


def read(out):
    reader = gguf.GGUFReader(out / "model.gguf")
    return reader, {tensor.name: tensor for tensor in reader.tensors}


def round_trip(encode, kind, rows):
    return gguf.quants.dequantize(encode(rows), gguf.GGMLQuantizationType[kind])


@pytest.mark.parametrize(("encode", "kind", "error"), KQUANTS)
def test_k_quants_decode_with_llama_cpps_reader(encode, kind, error):
    rows = np.random.default_rng(0).standard_normal((16, 512), np.float32)
    assert np.std(round_trip(encode, kind, rows) - rows) < error


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("encode", "kind"), [entry[:2] for entry in KQUANTS])
def test_k_quants_of_zeros_constants_outliers_and_tiny_values(encode, kind):
    rows = np.outer([0, 0.5, -0.5, 0, 1e-38, 60000], np.ones(256)).astype(np.float32)
    rows[3, 7] = 100
    np.testing.assert_allclose(round_trip(encode, kind, rows), rows, rtol=0.01, atol=1e-3)


@pytest.mark.usefixtures("small_chunks")
def test_names_dimension_order_and_the_query_permutation(model, out):
    result = export(model, out, labels={"run": "a\nb"})
    (reader, tensors), weights = read(out), packs.load_pack(model)
    assert list(tensors["blk.0.ffn_up.weight"].shape) == [64, 128]
    up, query = (weights[f"model.layers.0.{n}.weight"] for n in ("mlp.up_proj", "self_attn.q_proj"))
    np.testing.assert_array_equal(tensors["blk.0.ffn_up.weight"].data, up.astype("f2"))
    exported = tensors["blk.0.attn_q.weight"].data
    np.testing.assert_array_equal(exported[16:20], query[[16, 24, 17, 25]].astype("f2"))
    assert reader.fields["tokenizer.chat_template"].contents() == tiny.CHAT_TEMPLATE
    assert reader.fields["go_mlx.label.run"].contents() == "a\nb"
    assert result.pack.valid() and result.pack.format == "gguf" and result.quantized_tensors == 0


@pytest.mark.parametrize(
    ("format", "sizes", "types"),
    [
        ("q8_0", (64, 128), {"Q8_0": 16}),
        ("q8_0", (64, 72), {"Q8_0": 14, "F16": 2}),
        ("q4_0", (256, 64), {"Q4_0": 15, "Q6_K": 1}),
        ("q4_k_m", (256, 256), {"Q4_K": 13, "Q6_K": 3}),
        ("Q4_K_M", (64, 128), {"Q5_0": 13, "Q8_0": 3}),
    ],
)
def test_each_format_has_llama_cpps_mix_and_float32_norms(tmp_path, out, format, sizes, types):
    model = tiny.make_model(tmp_path / "m", hidden_size=sizes[0], intermediate_size=sizes[1])
    result = export(model, out, format)
    assert result.tensor_types == types | {"F32": 5} and result.info.quant_bits == int(format[1])
    down = read(out)[1]["blk.0.ffn_down.weight"]
    original = packs.load_pack(model)["model.layers.0.mlp.down_proj.weight"]
    assert (
        np.std(gguf.quants.dequantize(down.data, down.tensor_type) - original)
        < 0.1 * original.std()
    )


def test_the_file_says_which_token_ends_a_turn(model, out):
    export(packs.write_piece_tokenizer(model, add_space=True), out)
    fields = read(out)[0].fields
    assert [fields[f"tokenizer.ggml.{r}_token_id"].contents() for r in ("eos", "eot")] == [2, 3]


def test_a_window_that_llama_cpp_lacks_limits_the_context(tmp_path, out):
    result = export(tiny.make_model(tmp_path / "m", "mistral", sliding_window=512), out)
    assert result.info.context_length == 512 and "no sliding window" in result.notes[0]


@pytest.mark.parametrize(
    ("architecture", "config", "message"),
    [
        ("gemma4", {}, "gemma4 cannot be exported"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("gemma2", {"attn_logit_softcapping": None}, "soft-capping"),
        ("gemma3", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": 2, "beta_fast": 8}}, "yarn"),
    ],
)
def test_what_llama_cpp_would_get_wrong_is_refused(tmp_path, out, architecture, config, message):
    with pytest.raises(ValueError, match=message):
        export(tiny.make_model(tmp_path / "m", architecture, **config), out)
    assert not out.exists()


def test_an_unknown_text_splitter_is_refused(model, out):
    tiny.edit_json(model / "tokenizer.json", pre_tokenizer={"type": "Whitespace"})
    with pytest.raises(ValueError, match=r"splits text with \['Whitespace'\]"):
        export(model, out)


def test_weights_that_do_not_match_the_config_are_refused(model, out):
    tiny.edit_json(model / "config.json", num_hidden_layers=1)
    with pytest.raises(ValueError, match=r"no place for the tensors model\.layers\.1"):
        export(model, out)
    tiny.edit_json(model / "config.json", num_hidden_layers=3)
    with pytest.raises(ValueError, match=r"model\.layers\.2.* is missing"):
        export(model, out)


def test_info_agrees_with_the_gguf_packages_reader(model, out):
    export(model, out, "q4_0")
    info, (reader, tensors) = read_gguf_info(out), read(out)
    assert (info.architecture, info.vocab_size, info.hidden_size) == ("llama", 288, 64)
    assert (info.num_layers, info.context_length, info.quant_group) == (2, 2048, 32)
    assert info.tensor_count == len(tensors)
    assert info.metadata_count == reader.fields["GGUF.kv_count"].contents()


def test_a_damaged_header_is_refused_or_read_and_nothing_worse(model, out):
    export(model, out)
    path, rng, refused = out / "model.gguf", random.Random(0), 0
    whole = path.read_bytes()
    for damaged in (
        whole[:3],
        whole[:2000],
        whole[:20000],
        b"GGUF" + struct.pack("<IQQ", 3, 0, 2**60),
    ):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="not a valid GGUF file"):
            read_gguf_info(path)
    for _ in range(150):
        at = rng.randrange(7000)
        path.write_bytes(whole[:at] + rng.randbytes(4) + whole[at + 4 :])
        try:
            read_gguf_info(path)
        except ValueError:
            refused += 1
    assert refused > 30


def test_a_tied_models_own_head_is_exported(model, out):
    tiny.edit_json(model / "config.json", tie_word_embeddings=True)
    export(model, out)
    expected = packs.load_pack(model)["lm_head.weight"].astype(np.float16)
    np.testing.assert_array_equal(read(out)[1]["output.weight"].data, expected)


def test_named_chat_templates_are_all_exported(model, out):
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
    tiny.edit_json(model / "tokenizer_config.json", chat_template=named)
    export(model, out)
    fields = read(out)[0].fields
    assert fields["tokenizer.chat_template"].contents() == "plain"
    assert fields["tokenizer.chat_template.tool_use"].contents() == "tools"
