"""Each option, second name and zero value reaches the field that go-mlx gives it."""

import threading
from dataclasses import asdict
from unittest.mock import Mock

import pytest

import pymlxc as mlx
from pymlxc import inference, metal
from support import tiny
from support.decoding import active_adapter, quantize_in_place

GENERATE = [
    ("with_max_tokens", [7], {"max_tokens": 7}),
    ("with_temperature", [0.5], {"temperature": 0.5}),
    ("with_top_k", [7], {"top_k": 7}),
    ("with_top_p", [0.5], {"top_p": 0.5}),
    ("with_logits", [], {"return_logits": True}),
    ("with_stop_tokens", [7, 9], {"stop_tokens": [7, 9]}),
    ("with_repeat_penalty", [0.5], {"repeat_penalty": 0.5}),
]
OPTIONS = {
    (mlx, "GenerateConfig"): [
        *GENERATE,
        ("with_min_p", [0.5], {"min_p": 0.5}),
        ("with_return_logits", [], {"return_logits": True}),
    ],
    (inference, "GenerateConfig"): GENERATE,
    (mlx, "LoadConfig"): [
        ("with_context_length", [7], {"context_length": 7}),
        ("with_quantization", [4], {"quantization": 4}),
        ("with_device", ["cpu"], {"device": "cpu"}),
        ("with_adapter_path", ["tuned"], {"adapter_path": "tuned"}),
    ],
    (inference, "LoadConfig"): [
        ("with_backend", ["rocm"], {"backend": "rocm"}),
        ("with_context_len", [7], {"context_len": 7}),
        ("with_gpu_layers", [7], {"gpu_layers": 7}),
        ("with_parallel_slots", [7], {"parallel_slots": 7}),
        ("with_adapter_path", ["tuned"], {"adapter_path": "tuned"}),
    ],
    (mlx, "ModelPackConfig"): [
        ("with_pack_quantization", [4], {"expected_quant_bits": 4}),
        ("with_pack_max_context_length", [7], {"max_context_length": 7}),
        ("with_pack_require_chat_template", [False], {"require_chat_template": False}),
    ],
}
ROWS = [(package, kind, *row) for (package, kind), rows in OPTIONS.items() for row in rows]


@pytest.mark.parametrize(("package", "kind", "name", "arguments", "changes"), ROWS)
def test_an_option_sets_its_own_field_and_no_other(package, kind, name, arguments, changes):
    config = getattr(package, kind)()
    before = asdict(config)
    getattr(package, name)(*arguments)(config)
    assert asdict(config) == before | changes != before


@pytest.mark.parametrize("package", [mlx, inference])
def test_every_option_has_a_row(package):
    options = {name for name in dir(package) if name.startswith("with_")}
    assert options == {row[2] for row in ROWS if row[0] is package}


def test_gos_zeros_stand_for_its_defaults():
    grpo, distill = mlx.GRPOConfig(group_size=0, advantage_epsilon=0), mlx.DistillConfig
    assert (grpo.group_size, grpo.advantage_epsilon) == (4, 1e-8)
    assert mlx.GRPOConfig(advantage_epsilon=0.5).advantage_epsilon == 0.5
    assert (distill(temperature=0).temperature, distill(loss="").loss) == (1, "kl")


@pytest.mark.parametrize(
    ("given", "keys", "layers"),
    [
        ({"target_keys": ["k_proj"]}, ["k_proj"], ["k_proj"]),
        ({"target_layers": ["o_proj"]}, ["o_proj"], ["o_proj"]),
        ({"target_keys": ["k_proj"], "target_layers": ["o_proj"]}, ["k_proj"], ["o_proj"]),
    ],
)
def test_target_layers_is_a_second_name_for_target_keys(given, keys, layers):
    config = mlx.LoRAConfig(**given)
    assert (config.target_keys, config.target_layers) == (keys, layers)


def test_inferences_lora_config_keeps_every_setting(pack):
    config = inference.LoRAConfig(3, 5.0, ["k_proj"], bfloat16=True)
    adapter = inference.load_trainable(pack()).apply_lora(config)
    assert adapter.config == mlx.LoRAConfig(3, 5.0, 0, ["k_proj"], dtype=mlx.DTYPE_BFLOAT16)


def test_a_model_reports_its_files_and_its_load_options(tmp_path):
    folder = tiny.make_model(tmp_path / "model", num_hidden_layers=3)
    quantize_in_place(folder, 4)
    settings = {"rank": 3, "alpha": 5.0, "target_keys": ["k_proj"], "dropout": 0.25}
    adapter = active_adapter(mlx.load_model(folder), dtype=mlx.DTYPE_BFLOAT16, **settings)
    adapter.save(tmp_path / "tuned")
    info = adapter.info()
    assert (info.rank, info.alpha, info.scale, info.target_keys) == (3, 5, 5 / 3, ["k_proj"])

    for model in (
        mlx.load_model(folder, context_length=9, adapter_path=tmp_path / "tuned"),
        inference.load_model(folder, context_len=9, adapter_path=tmp_path / "tuned"),
        inference.load_trainable(
            folder, inference.with_context_len(9), adapter_path=tmp_path / "tuned"
        ),
        metal.load_and_init(folder, metal.LoadConfig(9, tmp_path / "tuned")),
        mlx.new_mlx_backend(
            folder, inference.with_context_len(9), adapter_path=tmp_path / "tuned"
        ).model(),
    ):
        info, config = model.info(), mlx.training_model(model).adapter.config
        assert info == mlx.ModelInfo("llama", tiny.VOCAB_SIZE, 3, 64, 4, 32, 9, info.adapter)
        assert (config.rank, config.alpha, config.dropout) == (3, 5, 0.25)
        assert config.dtype == mlx.DTYPE_BFLOAT16
    (link := tmp_path / "tuned" / "link").symlink_to(folder)
    assert mlx.discover_models(link.parent) == [
        mlx.DiscoveredModel(str(link), "llama", 4, 32, 1, "safetensors")
    ]


def test_classify_takes_a_bare_boolean_or_keywords(model):
    assert model.classify(["a"], False)[0].logits == []
    for results in (model.classify(["a"], True), model.classify(["a"], return_logits=True)):
        assert len(results[0].logits) == tiny.VOCAB_SIZE
    # The penalty needs a table of rows by tokens, though there is nothing to penalise yet.
    assert model.classify(["a", "b"], repeat_penalty=2.0) == model.classify(["a", "b"])


@pytest.mark.parametrize(("method", "checks"), [("classify", 1), ("batch_generate", 2)])
def test_a_batch_call_heeds_cancel_in_its_prompts_and_then_in_its_replies(model, method, checks):
    cancel = Mock(**{"is_set.side_effect": [False] * (checks - 1) + [True] * 9})
    with pytest.raises(mlx.Cancelled):
        getattr(model, method)([[5]], cancel=cancel, max_tokens=3)


@pytest.mark.parametrize("method", ["generate", "capture_kv"])
def test_a_cancelled_call_reads_no_prompt(model, method):
    (cancel := threading.Event()).set()
    with pytest.raises(mlx.Cancelled):
        getattr(model, method)([5], cancel=cancel)
    assert model.metrics().prompt_tokens == 0


@pytest.mark.parametrize(
    ("opts", "expected"),
    [(mlx.GenOpts(7, 0.5), (7, 0.5)), (mlx.GenOpts(0), (256, 0)), (None, (256, 0))],
)
@pytest.mark.parametrize("method", ["generate", "chat"])
def test_an_inference_adapter_passes_on_its_settings_and_cancel(method, opts, expected):
    model = Mock(**{f"{method}.return_value": [mlx.Token(3, "a")], "err.return_value": None})
    call = getattr(mlx.new_inference_adapter(model, "mock"), method)
    result = call("prompt", opts)
    prompt, *options = getattr(model, method).call_args.args
    assert (prompt, result.text, result.metrics) == ("prompt", "a", model.metrics())
    assert inference.apply_generate_opts(options) == mlx.GenerateConfig(*expected)
    (cancel := threading.Event()).set()
    with pytest.raises(mlx.Cancelled):
        call("prompt", opts, cancel)
