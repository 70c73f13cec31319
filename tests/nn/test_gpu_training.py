"""CUDA's Python branches, compiled, against plain ops: a whole model's loss and gradients."""

import contextlib

import numpy as np
import pytest

import pymlxc as mlx
from pymlxc import core as mx
from pymlxc.core import random
from pymlxc.core.kernels import cuda, cuda_gate, table
from pymlxc.core.kernels.cuda_replay import Replays
from pymlxc.models.batch import TokenRow
from pymlxc.nn import attention, chunked, joined, low_rank, stack
from pymlxc.train.loop import updater
from support import tiny
from support.arrays import close, normal, rand
from support.backends import choose, pretended_cuda_machine

pytestmark = pytest.mark.bundled_only


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    if not (cuda.in_use() or mx.default_device() == "cpu"):
        pytest.skip("the CUDA kernels are not in use")
    with contextlib.nullcontext() if cuda.in_use() else pretended_cuda_machine(monkeypatch):
        choose(monkeypatch, pad_multiple=8, chunk_logits=16 * tiny.VOCAB_SIZE)
        yield


@pytest.fixture
def compare(tmp_path, monkeypatch):
    """Returns the inputs of each call of a watched function on the fast path."""

    def check(
        watched,
        architecture="llama",
        bits=0,
        checkpoint=False,
        dropout=0.0,
        loaded=None,
        rank=2,
        **config,
    ):
        folder = tiny.make_model(tmp_path / "dense", architecture, tokenizer=False, **config)
        if bits:
            mlx.quantize_model_pack(model_path=folder, output_path=(folder := tmp_path / "codes"))
        model = mlx.training_model(mlx.load_model(folder, dtype=loaded))
        adapter = model.apply_lora(
            mlx.LoRAConfig(rank, target_keys=["all-linear"], dropout=dropout)
        )
        params = [rand(*p.shape, seed=i, scale=0.1) for i, p in enumerate(adapter.values())]
        rows = [normal(length).argsort().astype("int32") for length in (25, 14)]
        batch = model.make_batch([TokenRow(ids, ids * 0 + 1.0) for ids in rows])

        def loss(arrays):
            with adapter.using(arrays), mx.random_stream(random.random_key(3)):
                return [model.loss_sum(batch, checkpoint) / 37]

        def both(arrays):
            values, grads = mx.value_and_grad(loss, *range(len(params))).apply(*arrays)
            return values + grads

        calls, real = [], getattr(*watched)
        monkeypatch.setattr(*watched, lambda *call: calls.append(call) or real(*call))
        found = mx.compile_shapeless(both)(*params)
        fast = list(calls)
        monkeypatch.setattr(table, "enabled", False)
        if model.dtype is mx.DTYPE_BFLOAT16:
            ours, plain = (
                mx.concatenate(list(map(mx.flatten, x))) for x in (found[1:], both(params)[1:])
            )
            assert np.linalg.norm((ours - plain).numpy()) < 0.1 * np.linalg.norm(plain.numpy())
        else:
            close(found, both(params), 2e-4)
        assert calls == fast
        return fast

    return check


@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize(("architecture", "bits"), [("llama", 0), ("qwen2", 0), ("qwen2", 4)])
def test_stacks_with_biases_and_codes(compare, architecture, bits, checkpoint):
    calls = compare((low_rank, "product"), architecture, bits, checkpoint)
    assert [len(blocks) for _, _, blocks, *_ in calls[:4]] == [3, 1, 2, 1]
    assert {base.bits for _, base, *_ in calls} == {bits}
    assert (calls[0][1].bias is not None) == (architecture == "qwen2")


@pytest.mark.parametrize(("bits", "checkpoint"), [(0, False), (4, True)])
def test_every_projection_of_a_bfloat16_model_is_stacked(compare, bits, checkpoint):
    calls = compare((low_rank, "product"), "qwen2", bits, checkpoint, dtype="bfloat16")
    assert [len(blocks) for _, _, blocks, *_ in calls[:8]] == [3, 1, 2, 1] * 2


@pytest.mark.parametrize(("bits", "checkpoint"), [(0, False), (4, True)])
def test_the_gate_adds_the_adapters_of_its_projections(compare, bits, checkpoint):
    if not cuda_gate.AdaptedGate.serves(mx.DTYPE_BFLOAT16, 8, "silu"):
        pytest.skip("this card is too old")
    calls = compare((cuda_gate, "_run"), "llama", bits, checkpoint, rank=8, dtype="bfloat16")
    assert {len(matrices) for matrices, *_ in calls} == {3, 4}  # Forward and backward.


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_weights_of_another_dtype(compare, architecture):
    kinds = {"dtype": "float16", "loaded": "float32"}
    calls = compare((cuda.gpu, "_dense_for"), architecture, checkpoint=True, **kinds)
    assert max(w.ndim for _, w, *_ in calls) == (2 if architecture == "llama" else 3)


@pytest.mark.parametrize("checkpoint", [False, True])
def test_stacks_with_dropout(compare, monkeypatch, checkpoint):
    choose(monkeypatch, tile_elements=4096)
    assert compare((stack, "dropped"), bits=4, checkpoint=checkpoint, dropout=0.3)


def test_a_large_weight_is_dequantised_in_pieces(compare, monkeypatch):
    choose(monkeypatch, dense_elements=8192)
    calls = compare((cuda.gpu, "_dense_for"), bits=4)
    assert max(scales.size * 64 for _, _, scales, *_ in calls) == 8192
    assert tiny.VOCAB_SIZE % 64 in {scales.dim(0) for _, _, scales, *_ in calls}


@pytest.mark.parametrize(
    ("architecture", "bits"), [("llama", 4), ("gemma3", 0), ("qwen3_5_moe", 0)]
)
def test_tiles_of_the_mlp(compare, monkeypatch, architecture, bits):
    choose(monkeypatch, tile_elements=2048)
    assert compare((chunked, "checkpoint_in_turn"), architecture, bits, checkpoint=True)


@pytest.mark.parametrize("checkpoint", [False, True])
def test_windows_and_wide_heads(compare, monkeypatch, checkpoint):
    monkeypatch.setattr(attention, "_MOST_SCORES", 0)
    assert compare((attention, "_in_blocks"), "gemma3", checkpoint=checkpoint, head_dim=256)


def test_an_update_in_parts_equals_a_whole_one(tmp_path, monkeypatch):
    folder = tiny.make_model(tmp_path, tokenizer=False)
    monkeypatch.setattr(joined, "_RUN_ELEMENTS", 1024)
    waits, synchronize = [], mx.synchronize
    monkeypatch.setattr(mx, "synchronize", lambda: waits.append(synchronize()))

    def trained():
        adapter = mlx.train_sft(mlx.load_model(folder), [{"input_ids": [5, 6, 7]}] * 2).adapter
        return adapter.values(), len(waits)

    whole, before = trained()
    monkeypatch.setattr(updater, "_UPDATE_PART", 1)
    in_parts, after = trained()
    close(in_parts, whole, 1e-6)
    assert after - before >= before + 4


def test_validation_calls_the_users_loss_each_time(tmp_path, monkeypatch):
    monkeypatch.setattr(Replays, "takes", staticmethod(lambda _: True))
    monkeypatch.setattr(Replays, "run", lambda _, function, arrays: function(arrays))
    folder, rows, gains = (
        tiny.make_model(tmp_path, tokenizer=False),
        [{"input_ids": [5, 6, 7]}],
        [1.0],
    )

    def validated(**more):
        run = mlx.train_sft(
            mlx.load_model(folder), rows, valid=rows, epochs=2, eval_every=1, **more
        ).run
        return [each.metrics["loss"] for each in run.validations]

    def fading(logits, targets):
        return gains[-1] * mlx.token_cross_entropy(logits, targets)

    first, second = validated()
    own = validated(loss=fading, events={"batchEnd": lambda _: gains.append(gains[-1] / 2)})
    assert second < first
    assert own[-1] == pytest.approx(second / 2, rel=1e-3)  # It comes before the last batchEnd.
