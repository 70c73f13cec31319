import pytest

from pymlxc import packs as mlx
from pymlxc.common.records import from_json, to_json
from support import tiny


def codes(pack):
    return {issue.code.value for issue in pack.issues}


def test_a_valid_pack_is_described_with_gos_json_keys(model):
    pack = mlx.validate_model_pack(model / "model.safetensors")
    assert pack.valid() and pack.native_loadable and not pack.requires_python_conversion
    data = to_json(pack)
    expected = {
        "root": str(model),
        "format": "safetensors",
        "architecture": "llama",
        "chat_template_source": "tokenizer_config.json",
        "chat_template": tiny.CHAT_TEMPLATE,
        "context_length": 2048,
        "num_layers": 2,
        "hidden_size": 64,
        "vocab_size": 288,
        "valid": True,
    }
    assert expected.items() <= data.items() and "issues" not in data
    assert from_json(mlx.ModelPack, data) == pack


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"config.json": None}, {"missing_config", "missing_architecture"}),
        ({"config.json": "{"}, {"invalid_config", "missing_architecture"}),
        ({"config.json": '{"model_type": "llama", "vocab_size": "x"}'}, {"invalid_config"}),
        ({"config.json": '{"model_type": "mamba"}'}, {"unsupported_architecture"}),
        ({"model.safetensors": None}, {"missing_weights"}),
        ({"a.GGUF": ""}, {"mixed_weight_formats"}),
        ({"model.safetensors": None, "a.gguf": "junk"}, {"invalid_gguf"}),
        ({"model.safetensors": None, "a.gguf": "", "b.gguf": ""}, {"multiple_gguf"}),
        ({"tokenizer.json": None}, {"missing_tokenizer"}),
        ({"tokenizer.json": "{}"}, {"invalid_tokenizer"}),
        ({"tokenizer_config.json": "["}, {"invalid_tokenizer"}),
    ],
)
def test_inspection_lists_faults_and_validation_raises_them(model, files, expected):
    for name, text in files.items():
        (model / name).unlink() if text is None else (model / name).write_text(text)
    pack = mlx.inspect_model_pack(model)
    assert codes(pack) == expected and pack.has_error_issue() and not pack.valid()
    with pytest.raises(ValueError, match=min(expected)):
        mlx.validate_model_pack(model)


def test_requirements_as_options_or_keywords(model):
    options = mlx.with_pack_quantization(4), mlx.with_pack_max_context_length(2047)
    assert codes(mlx.inspect_model_pack(model, *options)) == {
        "quantization_mismatch",
        "context_too_large",
    }
    tiny.edit_json(model / "config.json", quantization={"bits": 4, "group_size": 32})
    pack = mlx.validate_model_pack(model, expected_quant_bits=4, max_context_length=2048)
    assert (pack.quant_bits, pack.quant_group) == (4, 32)


def test_a_chat_template_may_be_native_and_is_required_by_default(model):
    (model / "tokenizer_config.json").unlink()
    pack = mlx.validate_model_pack(model)
    assert (pack.chat_template_source, pack.chat_template) == ("native", "llama")
    tiny.edit_json(model / "config.json", model_type="mistral")
    assert mlx.inspect_model_pack(model).has_issue(mlx.MODEL_PACK_ISSUE_MISSING_CHAT_TEMPLATE)
    assert mlx.inspect_model_pack(model, mlx.with_pack_require_chat_template(False)).valid()


def test_only_a_missing_path_raises(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        mlx.inspect_model_pack(tmp_path / "absent")


def test_a_config_that_loading_would_refuse_is_valid_but_not_loadable(model):
    tiny.edit_json(model / "config.json", rope_scaling={"type": "dynamic", "factor": 2})
    pack = mlx.validate_model_pack(model)
    assert not pack.native_loadable and "dynamic" in pack.issues[0].message
