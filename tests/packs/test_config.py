import json

import pytest

from pymlxc.packs.config import QuantizationConfig, load_config, parse_config
from pymlxc.packs.families import architecture_of
from support.tiny import make_config

FULL, SLIDING = "full_attention", "sliding_attention"


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        ({"model_type": "gemma3_text"}, "gemma3"),
        ({"text_config": {"model_type": "gemma4_text"}}, "gemma4"),
        ({"model_type": "llava", "text_config": {"model_type": "llama"}}, "llava"),
        ({"architectures": ["Qwen2ForCausalLM"]}, "qwen2"),
        ({"architectures": ["Qwen2MoeForCausalLM"]}, "qwen2moe"),
        ({"architectures": ["Qwen3MoeForCausalLM"]}, "qwen3_moe"),
        ({"architectures": ["Qwen3_5MoeForConditionalGeneration"]}, "qwen3_5_moe"),
        ({"architectures": ["GptOssForCausalLM"]}, "gpt_oss"),
        ({}, ""),
    ],
)
def test_the_architecture_is_found_and_never_guessed(raw, expected):
    assert architecture_of(raw) == expected


@pytest.mark.parametrize(
    ("architecture", "settings", "named"),
    [
        ("llama", {"model_type": "falcon"}, "'falcon' is not supported.*llama, .*mistral"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "type = 'dynamic'"),
        ("llama", {"rope_parameters": {"rope_type": "longrope"}}, "must each hold 8 numbers"),
        ("llama", {"rope_scaling": {"factor": 2}}, "rope_scaling.factor"),
        ("llama", {"rope_scaling": {"type": "llama3", "factor": 8}}, "low_freq_factor is missing"),
        ("qwen2", {"rope_scaling": {"xpos_scale": [1, 2]}}, "xpos_scale"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama", {"rope_traditional": True}, "rope_traditional"),
        ("llama", {"hidden_act": "relu"}, "hidden_act = 'relu'"),
        ("llama", {"sliding_window": 8}, "sliding_window"),
        ("llama", {"layer_types": [SLIDING, FULL]}, "layer_types"),
        ("llama", {"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ("llama", {"attention_dropout": 0.1}, "attention_dropout"),
        ("mistral", {"mlp_bias": True}, "mlp_bias"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"layer_types": ["chunked_attention", FULL]}, "chunked_attention"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"num_kv_shared_layers": 4}, "num_kv_shared_layers"),
        ("gemma4", {"per_layer_config": {"1": {"skip": ["mlp"]}}}, "per_layer_config.1.skip"),
        ("gemma4_moe", {"top_k_experts": 5}, "top_k_experts"),
        ("llama", {"quantization_config": {"quant_method": "gptq", "bits": 4}}, "gptq"),
        ("llama", {"quantization": {"bits": 4, "group_size": 32, "mode": "mxfp6"}}, "mxfp6"),
        ("llama", {"quantization": {"bits": 4, "lm_head": {"bits": 7}}}, "lm_head.bits = 7"),
        ("llama", {"model_file": "custom.py"}, "model_file"),
        ("llama", {"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ("mistral", {"interleaved_sliding_window": [None, 4]}, "interleaved_sliding_window"),
        ("llama", {"hidden_size": "64"}, "hidden_size must be a finite number"),
        ("llama", {"hidden_size": None}, "hidden_size is missing"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ("llama", {"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ("llama", {"tie_word_embeddings": "false"}, "tie_word_embeddings must be true or false"),
        ("llama", {"rope_scaling": "linear"}, "rope_scaling must be an object"),
    ],
)
def test_what_would_be_ignored_or_misread_is_refused_by_name(architecture, settings, named):
    with pytest.raises(ValueError, match=named):
        parse_config(make_config(architecture, **settings))


def test_features_that_are_switched_off_are_accepted():
    off = {"rope_scaling": None, "attention_dropout": 0.0, "rope_interleaved": False}
    spelt_out = make_config(layer_types=[FULL, FULL], sliding_window=None, **off)
    assert parse_config(spelt_out) == parse_config(make_config())


def test_a_sparse_multimodal_config_takes_gemmas_defaults():
    text = {"hidden_size": 2560, "num_hidden_layers": 34, "sliding_window": 1024}
    text["rope_scaling"] = {"factor": 8.0, "rope_type": "linear"}
    config = parse_config({"model_type": "gemma3", "eos_token_id": [1, 106], "text_config": text})
    assert (config.vocab_size, config.num_heads, config.eos_token_ids) == (262208, 8, (1, 106))
    assert [i for i, layer in enumerate(config.layers) if not layer.window] == [5, 11, 17, 23, 29]
    ropes = [(layer.rope.theta, layer.rope.factor) for layer in config.layers[4:6]]
    assert ropes == [(1e4, 1.0), (1e6, 8.0)]


def test_layers_may_have_their_own_quantisation():
    table = {
        "bits": 4,
        "group_size": 64,
        "language_model.model.layers.0.mlp.up_proj": {"bits": 8, "group_size": 32},
        "lm_head": False,
        "model.embed_tokens": True,
    }
    config = parse_config(make_config(quantization=table))
    assert config.quantization_for("model.layers.0.mlp.up_proj") == QuantizationConfig(32, 8)
    assert config.quantization_for("model.embed_tokens") == QuantizationConfig(64, 4)
    assert config.quantization_for("lm_head") is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(encoding, tmp_path):
    text = json.dumps(make_config("qwen3"), indent=2).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    assert load_config(tmp_path) == parse_config(make_config("qwen3"))
