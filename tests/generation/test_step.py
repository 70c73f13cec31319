"""Decoding through the CPU's kernel for a whole step, against plain ops on the whole sequence."""

import contextlib

import numpy as np
import pytest

import pymlxc as mlx
from pymlxc import core as mx
from pymlxc.api.models.loading import LoadConfig, load_internal
from pymlxc.core.kernels import table
from pymlxc.generation.generate import prefill
from pymlxc.models.layer import Layer
from pymlxc.nn import cache as caches
from pymlxc.nn.lora import training
from support import tiny
from support.arrays import close, rand

IDS = np.random.default_rng(0).integers(3, tiny.VOCAB_SIZE, (13, 16), dtype=np.int32)
pytestmark = pytest.mark.skipif(
    mx.provider_info()["kernels"] == "off", reason="this build has no CPU kernels, or they are off"
)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(caches, "_BLOCK", 3)  # So that the buffers fill up.
    with mx.using_device("cpu"):
        yield


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("step") / "llama", tokenizer=False)


@contextlib.contextmanager
def plainly():
    table.enabled = False
    try:
        yield
    finally:
        table.enabled = True


def last_logits(model, ids):
    with plainly():
        return model.next_logits(mx.array([list(ids)]), model.generation_cache(), None).numpy()[0]


def check(model, starts=(0,), prompt=5, fused=True):
    """Row i is IDS[i] from its start on."""
    context = prefill(model, [IDS[i, start:prompt].tolist() for i, start in enumerate(starts)])
    for end in range(prompt + 1, IDS.shape[1] + 1):
        context.advance(mx.from_numpy(IDS[: len(starts), end - 1 : end]))
        if end % 4:  # Some steps are left to run with the next.
            mx.eval(context.logits)
    assert (context.step.prepared is not None) == fused
    expected = [last_logits(model, IDS[i, start:].tolist()) for i, start in enumerate(starts)]
    close(context.logits, np.array(expected), 2e-4)


def adapt(model, **settings):
    adapter = model.apply_lora(mlx.LoRAConfig(rank=3, **settings))
    adapter.assign([rand(*x.shape, seed=i, scale=0.1) for i, x in enumerate(adapter.values())])
    return adapter


@pytest.mark.parametrize(
    "family",
    [
        "llama",
        "mistral",
        "qwen2",
        "qwen3",
        "gemma2",
        "gemma3",
        "phi3",
        "smollm3",
        "olmo3",
        "granite",
    ],
)
def test_each_family_with_left_padding(tmp_path, family):
    check(load_internal(tiny.make_model(tmp_path / "m", family, tokenizer=False)), (0, 4, 2))


@pytest.mark.parametrize("family", ["gemma4", "qwen3_moe", "gpt_oss", "lfm2"])
def test_other_families_go_layer_by_layer(tmp_path, family):
    check(load_internal(tiny.make_model(tmp_path / "m", family, tokenizer=False)), fused=False)


@pytest.mark.parametrize("name", ["layer", "mixer", "feed_forward", "rotary"])
def test_a_trait_that_the_kernel_has_not_heard_of_goes_layer_by_layer(llama, name):
    model = load_internal(llama)
    layer, rotary = model.layers[1], model.positions.rotations(0, 1, False)[1].rotary
    ({"layer": layer, "rotary": rotary} | vars(layer))[name].is_causal = False
    check(model, fused=False)


def test_another_kind_of_layer_or_norm_is_not_taken_for_the_usual(llama):
    class Doubling(Layer):
        def forward(self, *inputs):
            return 2 * super().forward(*inputs)

    model = load_internal(llama)
    model.layers[0].__class__ = Doubling
    check(model, fused=False)
    model = load_internal(llama)
    model.layers[0].before_feed = model.layers[0].before_feed._replace(eps=1.0)
    check(model, fused=False)


@pytest.mark.parametrize(
    "config",
    [
        {"attention_bias": True, "mlp_bias": True},
        {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}},
    ],
)
def test_biases_and_scaled_positions(tmp_path, config):
    check(load_internal(tiny.make_model(tmp_path / "m", tokenizer=False, **config)), (0, 3))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("rows", [1, 13])
def test_quantised_weights_with_an_adapter(llama, tmp_path, bits, rows):
    mlx.quantize_model_pack(model_path=llama, output_path=tmp_path / "q", bits=bits)
    model = load_internal(tmp_path / "q")
    adapt(model, target_keys=["q_proj", "v_proj", "up_proj", "down_proj"], dropout=0.5)
    check(model, (0,) * rows)


def test_a_context_limit(llama):
    check(load_internal(llama, LoadConfig(context_len=6)), (0, 3))


def test_updates_that_the_kernel_lacks_go_layer_by_layer(llama):
    model = load_internal(llama)
    adapt(model, method="dora")
    check(model, fused=False)
    model = load_internal(llama)
    adapt(model, dropout=0.5)
    context = prefill(model, [[5, 6]])
    for block, fused in (
        (contextlib.nullcontext, True),
        (training, False),
        (contextlib.nullcontext, True),
    ):
        with block():
            context.advance(mx.array([[7]]))
        assert (context.step.prepared is not None) == fused


def test_a_change_between_two_tokens_takes_effect(llama):
    model = load_internal(llama)
    context, norm = prefill(model, [[5, 6]]), "model.layers.1.input_layernorm.weight"
    layer = model.projections["model.layers.0.self_attn.v_proj"]
    changes = [
        lambda: None,
        lambda: adapt(model),
        lambda: setattr(layer.lora, "scale", 9.0),
        lambda: layer.lora.set_params(layer.lora.a, -layer.lora.b),
        lambda: layer.weight.__setitem__(0, 1.0),
        lambda: model.assign({norm: rand(64)}),
        layer.merge,
    ]
    for change in changes:
        change()
        twin = context.copy()
        with plainly():
            twin.advance(mx.array([[7]]))
        context.advance(mx.array([[7]]))
        close(context.logits, twin.logits, 2e-4)


@pytest.mark.parametrize("limit", [0, 5])
def test_copies_and_later_prompts_keep_their_own_keys(llama, limit):
    model = load_internal(llama, LoadConfig(context_len=limit))
    context = prefill(model, [[3, 4, 5, 6, 7, 8]])
    context.advance(mx.array([[9]]))
    twin, lent = context.copy(), context.caches[0].state()
    before = lent[0].numpy().copy()
    assert not limit or before.shape[2] == limit
    for each, token in (context, 10), (twin, 20), (context, 11), (twin, 21):
        each.advance(mx.array([[token]]))
        mx.eval(each.logits)
    close(lent[0], before, 0)
    for cache in twin.caches:
        cache.trim(1)
    for each, earlier in (context, [10, 11]), (twin, [20]):
        later = prefill(model, [[30, 31]], caches=each.caches)
        later.advance(mx.array([[32]]))
        close(later.logits[0], last_logits(model, [*range(3, 10), *earlier, 30, 31, 32]), 2e-4)


def test_a_token_is_written_in_place(llama, monkeypatch):
    monkeypatch.setattr(caches, "_BLOCK", 1 << 14)
    context = prefill(load_internal(llama), [[5, 6]])
    for _ in range(3):
        mx.synchronize(), mx.reset_peak_memory()
        held = mx.get_active_memory()
        context.advance(mx.array([[7]]))
        mx.eval(context.logits)
    assert mx.get_peak_memory() - held < context.caches[0].state()[0].num_bytes() / 2
