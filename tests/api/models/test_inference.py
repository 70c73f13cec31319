import json
import struct
import threading

import numpy as np
import pytest

import pymlxc as mlx
from pymlxc import inference
from pymlxc.api.models import backends
from support import tiny
from support.decoding import ids_of, logits_of

HELLO = [inference.Message("user", "Hello")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("model"))


class Echo:
    """A backend that is its own model, and reports failure only through `err`."""

    def __init__(self, name, available=True):
        self.name, self.available = lambda: name, lambda: available
        self.closed = False

    def load_model(self, path, *opts):
        self.config = inference.apply_load_opts(opts)
        return self

    def generate(self, prompt, *opts):
        return iter([inference.Token(0, prompt)])

    def err(self):
        return OSError("the device is gone")

    def close(self):
        self.closed = True


@pytest.fixture
def registry(monkeypatch):
    monkeypatch.setattr(backends, "_backends", dict(backends._backends))


def test_the_training_guides_path_from_load_to_reload(folder, tmp_path):
    trainable = inference.load_trainable(folder)
    assert isinstance(trainable, inference.TrainableModel)
    config = inference.LoRAConfig(rank=8, alpha=16, target_keys=["q_proj"], bfloat16=True)
    adapter = trainable.apply_lora(config)
    assert isinstance(adapter, inference.Adapter)
    assert adapter.total_params() == 2 * 8 * (64 + 64)
    concrete, ids = mlx.concrete_adapter(adapter), trainable.encode("one two")
    assert trainable.decode(ids) == "one two"
    assert concrete.all_trainable_params()[0].dtype == mlx.DTYPE_BFLOAT16
    base = logits_of(trainable, ids)
    concrete.step(mlx.Batch([ids[:-1]]), [ids[1:]], mlx.new_adamw(1e-2))
    adapter.save(tmp_path / "adapter.safetensors")
    reloaded = inference.load_model(folder, inference.with_adapter_path(tmp_path))
    np.testing.assert_array_equal(logits_of(reloaded, ids), logits_of(trainable, ids))
    assert np.abs(logits_of(reloaded, ids) - base).max() > 0.01


def test_load_options_reach_the_model(folder):
    options = inference.with_gpu_layers(0), inference.with_parallel_slots(2)
    model = inference.load_model(folder, *options, inference.with_context_len(64))
    assert (mlx.training_model(model).device, model.info().context_length) == ("cpu", 64)
    prompts = ["a long prompt", "b", "middle", "b", "the last"]
    together = model.batch_generate(prompts, inference.with_max_tokens(3))
    alone = [ids_of(model.generate(prompt, max_tokens=3)) for prompt in prompts]
    assert [ids_of(result.tokens) for result in together] == alone


def test_later_options_win():
    options = [inference.with_top_k(5), inference.with_stop_tokens(7, 8), inference.with_top_k(9)]
    expected = inference.GenerateConfig(top_k=9, stop_tokens=[7, 8])
    assert inference.apply_generate_opts(options) == expected
    assert inference.apply_generate_opts([inference.with_top_p(0.5), expected]) == expected


def test_the_default_backend_is_the_first_available_in_gos_order(registry):
    for name in ("zeta", "alpha", "llama_cpp"):
        inference.register(Echo(name))
    assert inference.list() == [name for name, _ in inference.all()]
    assert inference.list() == ["alpha", "llama_cpp", "metal", "zeta"]
    for name in ("metal", "llama_cpp", "alpha", "zeta"):
        assert inference.default().name() == name
        inference.register(Echo(name, available=False))
    with pytest.raises(RuntimeError, match="none of the backends"):
        inference.default()


def test_another_backend_gets_options_and_keywords(registry):
    echo = Echo("echo")
    inference.register(echo)
    assert (inference.get("echo"), inference.get("other")) == ((echo, True), (None, False))
    assert inference.load_model("m", inference.with_backend("echo"), context_len=9) is echo
    assert echo.config == inference.LoadConfig(backend="echo", context_len=9)
    with pytest.raises(TypeError, match="cannot be trained"):
        inference.load_trainable("m", backend="echo")
    assert echo.closed
    with pytest.raises(ValueError, match="no backend 'cuda'; choose from echo, metal"):
        inference.load_model("m", backend="cuda")


def test_the_inference_adapter_gives_text_and_callbacks(folder):
    adapter, model, opts = mlx.new_mlx_backend(folder), mlx.load_model(folder), mlx.GenOpts(5)
    result = adapter.generate("Hello", opts)
    assert result.text == model.generate("Hello", max_tokens=5)
    assert result.metrics.generated_tokens == 5
    pieces = []
    adapter.chat_stream(HELLO, opts, pieces.append)
    assert "".join(pieces) == adapter.chat(HELLO, opts).text == model.chat(HELLO, max_tokens=5)
    assert adapter.inspect_attention("Hello").num_layers == 2
    cancel = threading.Event()
    with pytest.raises(mlx.Cancelled):
        adapter.generate_stream("Hello", opts, lambda _: cancel.set(), cancel)
    assert (adapter.name(), adapter.available()) == ("mlx", True)
    adapter.close()
    assert not adapter.available()
    with pytest.raises(ValueError, match="closed"):
        adapter.generate("Hello")


def test_the_inference_adapter_raises_what_a_backend_only_records():
    adapter = mlx.new_inference_adapter(Echo("echo"), "echo")
    with pytest.raises(OSError, match="device is gone"):
        adapter.generate("Hello")
    with pytest.raises(TypeError, match="cannot inspect"):
        adapter.inspect_attention("Hello")


def test_discovery_finds_models_and_passes_over_the_rest(tmp_path):
    quantised = {"model_type": "gemma3_text", "quantization": {"bits": 4, "group_size": 64}}
    files = {
        "a/deep/config.json": json.dumps(quantised),
        "a/deep/1.safetensors": "",
        "a/deep/2.safetensors": "",
        "b/notes.txt": "",
        "c/damaged.gguf": "",
        "adapter/adapter.safetensors": "",
        "broken/config.json": "{",
        "broken/model.safetensors": "",
        "empty/config.json": json.dumps(quantised),
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    name, value = b"general.architecture", b"qwen2"
    header = struct.pack("<4sIQQQ20sIQ5s", b"GGUF", 3, 0, 1, 20, name, 8, 5, value)
    (tmp_path / "b" / "model.gguf").write_bytes(header)
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    dense = mlx.DiscoveredModel(str(tmp_path / "a" / "deep"), "gemma3", 4, 64, 2, "safetensors")
    gguf = mlx.DiscoveredModel(str(tmp_path / "b"), "qwen2", num_files=1, format="gguf")
    assert mlx.discover_models(tmp_path) == [dense, gguf]
    (tmp_path / "b" / "config.json").write_text('{"model_type": "qwen3"}')
    assert mlx.discover_models(tmp_path / "b")[0].model_type == "qwen3"
    assert list(inference.discover(tmp_path / "a" / "deep")) == [dense]
    assert list(inference.discover(tmp_path / "b")) == mlx.discover_models(tmp_path / "none") == []
