"""Models whose layers keep a running state: rows stay apart, and a cache changes nothing."""

import numpy as np
import pytest

import pymlxc as mlx
from pymlxc import core as mx
from pymlxc.models.batch import Layout, make_shifted_batch, shifted
from pymlxc.packs.config import parse_config
from support import tiny
from support.arrays import close
from support.decoding import active_adapter, greedy_by_full_passes, logits_of, random_ids

MIXERS = pytest.mark.parametrize("architecture", ["qwen3_5", "lfm2"])


def load(folder, architecture, **settings):
    return mlx.load_model(tiny.make_model(folder, architecture), **settings)


@pytest.mark.parametrize("architecture", ["qwen3_5", "qwen3_next", "lfm2"])
@pytest.mark.parametrize(("layout", "checkpoint"), [(Layout.JOINED, False), (Layout.PACKED, True)])
def test_rows_do_not_see_each_other(tmp_path, architecture, layout, checkpoint):
    model = load(tmp_path, architecture)
    net, adapter = mlx.training_model(model), active_adapter(model, target_keys=["all-linear"])
    params = adapter.all_trainable_params()
    # Shorter than the convolution, across a chunk's edge, and with the same beginning.
    ids = [random_ids(2, seed=1), random_ids(70), random_ids(70)[:30] + (np.arange(30) == 20)]
    rows = [mlx.TokenRow(row, np.arange(len(row), dtype=np.float32).clip(0, 1)) for row in ids]

    def of(groups):
        batches = [make_shifted_batch(shifted(group), 288, 128, layout) for group in groups]

        def loss(arrays):
            with adapter.using(arrays):
                return [sum(net.loss_sum(batch, checkpoint) for batch in batches) / 100]

        values, grads = mlx.value_and_grad(loss, *range(len(params))).apply(*params)
        return [*values, *grads]

    close(of([rows]), of([[row] for row in rows]), 2e-5)


@MIXERS
def test_a_cache_gives_the_logits_of_one_pass(tmp_path, architecture):
    model, ids = load(tmp_path, architecture), random_ids(2, 80)
    caches = mlx.training_model(model).new_cache()
    pieces = [logits_of(model, piece, caches) for piece in np.split(ids, [1, 3, 70, 71], axis=1)]
    close(np.concatenate(pieces, 1), logits_of(model, ids), 5e-5)
    with pytest.raises(ValueError, match="the cache holds arrays of shapes"):
        logits_of(model, ids[:1], caches)
    with pytest.raises(TypeError, match="cannot use a KVCache; use the model's new_cache"):
        logits_of(model, ids, [mlx.new_kv_cache() for _ in caches])


@MIXERS
def test_prompts_of_different_lengths_generate_as_they_do_alone(
    tmp_path, architecture, monkeypatch
):
    from pymlxc.generation import generate

    monkeypatch.setattr(generate, "PREFILL_CHUNK", 8)
    model = load(tmp_path, architecture)
    prompts = [random_ids(length, seed=length).tolist() for length in (1, 19, 12, 19)]
    config = generate.GenerateConfig(max_tokens=4)
    together = generate.sample_batch(mlx.training_model(model), prompts, config)
    assert together == [greedy_by_full_passes(model, prompt, 4) for prompt in prompts]


@MIXERS
def test_a_session_forks_and_refuses_what_needs_each_token(tmp_path, architecture):
    model = load(tmp_path, architecture)
    session = model.new_session()
    session.prefill([5, 6, 7])
    fork = session.fork()
    session.append([8, 9])
    fork.append([10])
    close(session.logits(), logits_of(model, [5, 6, 7, 8, 9])[0, -1], 5e-5)
    close(fork.logits(), logits_of(model, [5, 6, 7, 10])[0, -1], 5e-5)
    net, tokens = mlx.training_model(model), mx.array([[5, 6]])
    for refused in (
        session.capture_kv,
        lambda: session.save_kv(tmp_path / "kv.bin"),
        lambda: session.rewind(1),
        lambda: model.inspect_attention("the"),
        lambda: net.forward_masked(tokens, mx.zeros((2, 2))),
    ):
        with pytest.raises(ValueError, match="layer 0 keeps a running state"):
            refused()


@pytest.mark.parametrize("architecture", tiny.HYBRIDS)
def test_a_four_bit_base_learns_in_every_layer_by_default(tmp_path, architecture):
    dense = tiny.make_model(tmp_path / "dense", architecture)
    mlx.quantize_model_pack(model_path=dense, output_path=tmp_path / "base")
    model, ids = mlx.load_model(tmp_path / "base"), random_ids(12)
    before = logits_of(model, ids)[0, np.arange(11), ids[1:]].mean()
    config = mlx.SFTConfig(epochs=3, learning_rate=1e-2)
    model.train_sft([{"input_ids": ids.tolist()}], config)
    assert logits_of(model, ids)[0, np.arange(11), ids[1:]].mean() > before + 0.5
    adapted = mlx.training_model(model).adapter.sorted_names()
    assert {name.split(".")[2] for name in adapted} == {"0", "1", "2"}


@pytest.mark.parametrize(
    ("architecture", "key", "value"),
    [
        ("qwen3_5", "hidden_act", "gelu_new"),
        ("qwen3_5", "linear_num_key_heads", 3),
        ("qwen3_5", "linear_conv_kernel_dim", 1),
        ("qwen3_5", "layer_types", ["sliding_attention"] * 3),
        ("qwen3_5", "attention_dropout", 0.1),
        ("qwen3_5_moe", "norm_topk_prob", False),
        ("qwen3_next", "output_router_logits", True),
        ("lfm2", "layer_types", ["conv"]),
        ("lfm2", "full_attn_idxs", "1"),
        ("lfm2", "sliding_window", 4),
        ("lfm2", "norm_eps", "small"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused_by_name(architecture, key, value):
    with pytest.raises(ValueError, match=key):
        parse_config(tiny.make_config(architecture, **{key: value}))


@MIXERS
def test_grpo_raises_the_reward(tmp_path, architecture):
    model, rows = load(tmp_path, architecture), [{"prompt": "the cat"}] * 8
    mlx.seed(0)
    config = mlx.GRPOConfig(
        reward_funcs=[lambda context: -np.mean(context.rollout.token_ids) / tiny.VOCAB_SIZE],
        lora=mlx.LoRAConfig(target_keys=["all-linear"]),
        group_size=16,
        max_tokens=2,
        learning_rate=2e-2,
    )
    before = mlx.mean_grpo_reward(model, rows, config)
    mlx.train_grpo(model, rows, config)
    assert mlx.mean_grpo_reward(model, rows, config) > before + 0.05
