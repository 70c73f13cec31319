from unittest.mock import Mock

import numpy as np
import pytest

import pymlxc as mlx
from pymlxc.core.kernels import table
from pymlxc.models.batch import Layout, TokenRow
from pymlxc.nn import attention
from pymlxc.nn.loss import linear_token_cross_entropy
from support import tiny
from support.arrays import close
from support.decoding import active_adapter, logits_of, random_ids

IDS = random_ids(2, 14)
ROWS = [random_ids(length, seed=length) for length in (13, 3, 8)]


def assert_close(ours, expected, tolerance=2e-5):
    np.testing.assert_allclose(ours, expected, atol=tolerance, rtol=0)


def token_rows():
    """Rows with an unscored prompt of two tokens, and unequal weights after it."""
    weights = [np.arange(-1, len(row) - 1, dtype=np.float32).clip(0, 2) for row in ROWS]
    return [mlx.TokenRow(row, weight) for row, weight in zip(ROWS, weights, strict=True)]


def loss_and_gradients(adapter, checkpoint):
    batch, params = adapter.model.make_batch(token_rows()), adapter.all_trainable_params()

    def loss(values):
        with adapter.using(values):
            return [adapter.model.loss_sum(batch, checkpoint)]

    with mlx.random_stream(mlx.random_key(1)):
        values, grads = mlx.value_and_grad(loss, *range(len(params))).apply(*params)
    return [array.astype(mlx.DTYPE_FLOAT32).numpy() for array in (*values, *grads)]


@pytest.mark.parametrize("pieces", [[1] * 14, [6, 1, 5, 2]])
def test_cached_decoding_equals_a_full_pass(any_model, pieces):
    caches = mlx.training_model(any_model).new_cache()
    parts = np.split(IDS, np.cumsum(pieces)[:-1], axis=1)
    stepwise = np.concatenate([logits_of(any_model, part, caches) for part in parts], axis=1)
    assert_close(stepwise, logits_of(any_model, IDS))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("additive", [False, True])
def test_a_masked_padded_batch_equals_each_row_alone(any_model, side, additive):
    tokens, real = np.zeros((3, 13), np.int32), np.zeros((3, 13), bool)
    for index, row in enumerate(ROWS):
        place = slice(-len(row), None) if side == "left" else slice(len(row))
        tokens[index, place], real[index, place] = row, True
    mask = np.tri(13, dtype=bool) & real[:, None, None, :]
    if additive:
        mask = np.where(mask, 0, -np.inf).astype(np.float32)
    net = mlx.training_model(any_model)
    logits = net.forward_masked(mlx.from_numpy(tokens), mlx.from_numpy(mask), net.new_cache())
    for index, row in enumerate(ROWS):
        assert_close(logits.numpy()[index, real[index]], logits_of(any_model, row)[0], 1e-4)


def test_a_mask_covers_cached_positions_that_a_window_has_dropped(pack):
    net = mlx.training_model(mlx.load_model(pack("gemma3")))
    mask = np.tri(14, dtype=bool)
    mask[9:, [1, 7]] = False
    whole = net.forward_masked(mlx.from_numpy(IDS), mlx.from_numpy(mask)).numpy()
    caches = net.new_cache()
    logits_of(net, IDS[:, :9], caches)
    rest = net.forward_masked(mlx.from_numpy(IDS[:, 9:]), mlx.from_numpy(mask[9:]), caches)
    assert_close(rest.numpy(), whole[:, 9:])
    assert np.abs(whole - logits_of(net, IDS)).max() > 0.01


def test_the_batch_loss_is_that_of_each_row_alone(any_model, layout):
    expected = 0.0
    for row in token_rows():
        logits = logits_of(any_model, row.ids[:-1])[0].astype(np.float64)
        losses = np.log(np.exp(logits).sum(-1)) - logits[np.arange(len(logits)), row.ids[1:]]
        expected += losses @ row.weights[1:]
    net = mlx.training_model(any_model)
    assert net.loss_sum(net.make_batch(token_rows())).float() == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize("architecture", ["llama", "gemma4"])
def test_row_gradients_are_those_of_each_row_alone(pack, architecture, layout):
    adapter = active_adapter(mlx.load_model(pack(architecture)))
    net, params = adapter.model, adapter.all_trainable_params()
    rows, factors = token_rows(), [0.1, -0.2, 0.05]

    def together():
        batch = net.make_batch(rows, by_row=True)
        return (net.row_log_probs(batch, 3) * mlx.array(factors)).sum()

    def recomputed():
        batch = net.make_batch(rows, by_row=True)
        hidden = net.hidden_states(batch, checkpoint=True)
        losses = linear_token_cross_entropy(hidden, net.head, batch.targets, net.logit_softcap)
        return (batch.row_sums(-losses, 3) * mlx.array(factors)).sum()

    def alone():
        batches = [mlx.make_batch([row], tiny.VOCAB_SIZE) for row in rows]
        return -sum(net.loss_sum(b) * factor for b, factor in zip(batches, factors, strict=True))

    def gradients(total):
        def loss(values):
            with adapter.using(values):
                return [total()]

        return mlx.value_and_grad(loss, *range(len(params))).apply(*params)[1]

    for total in (together, recomputed):
        close(gradients(total), gradients(alone), 5e-5)


@pytest.mark.skipif(mlx.metal_available(), reason="packed rows need no mask on Metal")
def test_layers_share_their_masks(model, monkeypatch):
    monkeypatch.setattr(table, "enabled", False)  # a kernel needs no mask
    monkeypatch.setattr(attention, "_visible", build := Mock(wraps=attention._visible))
    net = mlx.training_model(model)
    rows = [TokenRow([5, 6, 7], [1, 1, 1])] * 4
    net.layout = Layout.PACKED  # a single sequence of joined rows needs no mask either
    net.loss_sum(net.make_batch(rows, 4))
    assert build.call_count == 1 < net.num_layers()


def test_training_attends_in_one_op_a_layer(model, monkeypatch):
    offered = Mock(return_value=False)
    monkeypatch.setattr(table, "enabled", True)
    table.TABLE["self_attention"].insert(0, table.Entry(offered, None, ()))
    try:
        net = mlx.training_model(model)
        net.loss_sum(net.make_batch(token_rows()))
    finally:
        del table.TABLE["self_attention"][0]
    assert offered.call_count == net.num_layers()


def test_checkpointing_changes_no_gradient_under_dropout(any_model):
    net = mlx.training_model(any_model)
    adapter = active_adapter(net, rank=2, dropout=0.5, target_keys=list(net.projections))
    plain, recomputed = (loss_and_gradients(adapter, checkpoint) for checkpoint in (False, True))
    for ours, expected in zip(recomputed, plain, strict=True):
        assert np.abs(expected).max() > 0
        np.testing.assert_allclose(ours, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("stored", "activations"), [("bfloat16", None), ("bfloat16", "bfloat16"), ("float16", None)]
)
def test_a_residual_beyond_float16_stays_finite(stored, activations, tmp_path):
    folder = tiny.make_model(tmp_path, "gemma3", stored, tokenizer=False)
    weights = tiny.load_weights(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][:, 0] = 1e5 / 8  # times the root of the hidden size
    weights["model.norm.weight"][0] = -1  # that feature stays out of the logits
    tiny.save_weights(folder / "model.safetensors", weights, stored)
    net = mlx.training_model(mlx.load_model(folder, dtype=activations))
    tokens = mlx.from_numpy(IDS)
    residuals = net.residuals(tokens, net.span(tokens, None), None).astype(mlx.DTYPE_FLOAT32)
    assert residuals.numpy().max() == pytest.approx(1e5, rel=0.02)
    assert str(net.embedding.weight.dtype) == stored
    results = loss_and_gradients(active_adapter(net), checkpoint=False)
    assert all(np.isfinite(result).all() and result.any() for result in results)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("architecture", ["qwen2", "gemma2", "gemma4"])
def test_narrow_activations_stay_narrow_under_a_float32_mask(pack, architecture, dtype):
    narrow = mlx.training_model(mlx.load_model(pack(architecture), dtype=dtype))
    mask = mlx.from_numpy(np.where(np.tri(14), 0, -np.inf).astype(np.float32))
    logits = narrow.forward_masked(mlx.from_numpy(IDS), mask)
    assert str(logits.dtype) == dtype
    wide = logits_of(mlx.load_model(pack(architecture)), IDS)
    assert np.abs(logits.astype(mlx.DTYPE_FLOAT32).numpy() - wide).mean() < 0.05


@pytest.mark.parametrize(
    ("tokens", "mask", "error", "message"),
    [
        ([[5, tiny.VOCAB_SIZE]], None, IndexError, "token id 288 is outside"),
        ([[-1]], None, IndexError, "token id -1"),
        ([5, 6], None, ValueError, r"\[batch, length\]"),
        ([[5.0]], None, TypeError, "whole ids"),
        ([[5, 6, 7]], [[True, True, False]], ValueError, r"shape \[1, 1, 3, 3\]"),
        ([[5, 6]], [[1, 0], [1, 1]], TypeError, "boolean or additive"),
    ],
)
def test_bad_inputs_are_refused_before_the_cache_moves(model, tokens, mask, error, message):
    net = mlx.training_model(model)
    caches = net.new_cache()
    with pytest.raises(error, match=message):
        net.forward_masked(mlx.array(tokens), mask and mlx.array(mask), caches)
    assert caches[0].offset() == 0


def test_too_few_caches_are_refused(model):
    with pytest.raises(ValueError, match="needs 2 caches, got 1"):
        logits_of(model, IDS, [mlx.new_kv_cache()])
