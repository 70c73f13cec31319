"""Evaluation in which the calling thread runs the CPU's kernels."""

import gc

import numpy as np
import pytest

from pymlxc import core as mx
from pymlxc.common.errors import MLXError
from pymlxc.core.evaluation import is_available
from pymlxc.core.kernels.cpu import eval_directly
from pymlxc.nn.fused import kept_and_normed, residual_sum
from pymlxc.train.loop import gradients
from support import tiny
from support.arrays import close, normal
from support.chains import times
from support.memory import run_method

pytestmark = [
    pytest.mark.cpu_only,
    pytest.mark.skipif(mx.provider_info()["kernels"] == "off", reason="there are no CPU kernels"),
]
X = normal(64, 96)


@pytest.mark.parametrize(
    ("between", "in_numpy"),
    [
        (lambda x: x.reshape(-1), None),
        (lambda x: x.T.reshape(-1), None),  # which must copy
        (lambda x: mx.split(x, 2, 0)[1].reshape(-1), lambda x: x[512:].reshape(-1)),
        (lambda x: mx.split(x, 2, 1)[1].reshape(-1), lambda x: x[:, 2048:].reshape(-1)),
        (lambda x: (x + x).reshape(-1), None),
    ],
)
def test_views_and_plain_ops_may_lie_between_kernels(between, in_numpy):
    x = normal(1024, 4096)  # A kernel would overtake a queued copy of this size.
    first = times(4, mx.from_numpy(x))
    last = times(4, between(first))
    eval_directly(last, last)
    assert is_available(last)
    close([first, last], [4 * x, 4 * (in_numpy or between)(4 * x)], 1e-4)


def test_it_makes_views_itself_but_leaves_copies_to_mlx():
    x = times(2, mx.from_numpy(X))
    view, copy = (mx.copy(mx.split(x, 2, axis)[1]).reshape(-1) for axis in (0, 1))
    eval_directly(view, copy)
    assert (is_available(view), is_available(copy)) == (True, False)
    close([view, copy], [2 * X[32:].reshape(-1), 2 * X[:, 48:].reshape(-1)])


def test_a_kernel_gives_all_its_results_though_one_is_asked_for():
    kept, normed = kept_and_normed(times(3, mx.from_numpy(X)), mx.from_numpy(X[0]), 0.0)
    eval_directly(normed)
    assert is_available(kept)
    close([kept, normed], [3 * X, X / np.sqrt((X * X).mean(-1, keepdims=True)) * X[0]])


def test_it_waits_for_inputs_that_are_running_or_unread(tmp_path):
    mx.save_safetensors(tmp_path / "x.safetensors", {"x": mx.from_numpy(X)})
    running = mx.sum(mx.ones((2000, 64, 96)), 0)
    mx.eval_async(running)
    unread = mx.load_all_safetensors(tmp_path / "x.safetensors")["x"]
    total = residual_sum(times(3, running.reshape(-1)), times(3, unread.reshape(-1)))
    eval_directly(total)
    assert is_available(total)
    close(total, 6000 + 3 * X.reshape(-1), 1e-3)


def test_it_runs_the_kernels_however_many_plain_ops_there_are():
    x = y = times(2, mx.from_numpy(X))
    for _ in range(50):
        y = mx.negative(y)
    eval_directly(y)
    assert is_available(x)
    close(y, 2 * X)


def test_it_cuts_no_graph_that_a_gradient_needs():
    def total(xs):
        eval_directly(y := times(5, xs[0]))
        return [y.sum()]

    close(mx.value_and_grad(total)(mx.from_numpy(X))[1][0], np.full_like(X, 5))


def test_after_a_failure_what_it_had_begun_can_be_read():
    begun = times(9, mx.from_numpy(X))
    wide = begun.astype(mx.DTYPE_FLOAT64).reshape(-1, 2, 2)
    refused = mx.gather_mm(wide, wide, None, mx.array([0, 1] * 768)).astype(mx.DTYPE_FLOAT32)
    last = times(9, refused)
    for _ in range(2):
        with pytest.raises(MLXError, match="GatherMM"):
            eval_directly(last)
    close(begun, 9 * X)


def test_a_chain_holds_only_what_one_kernel_reads_and_writes():
    x = mx.from_numpy(normal(256, 1024))
    last = times(30, x)
    gc.collect()
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    eval_directly(last)
    assert round((mx.get_peak_memory() - before) / x.numpy().nbytes) == 2


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        *((method, {}) for method in ("sft", "dpo", "kto", "distill", "grpo")),
        ("sft", {"method": "full"}),
        ("sft", {"gradient_checkpointing": True, "dropout": 0.1}),
    ],
)
def test_a_run_has_the_same_bits_as_through_mlxs_queue(tmp_path, monkeypatch, method, settings):
    folder, done = tiny.make_model(tmp_path), []

    def watched(*outputs):
        is_whole = eval_directly(*outputs)
        done.append(is_available(outputs[-1]))
        return is_whole

    monkeypatch.setattr(gradients, "eval_directly", watched)
    report, logits = run_method(method, folder, **settings)
    monkeypatch.setattr(gradients, "eval_directly", lambda *_: None)
    queued, expected = run_method(method, folder, **settings)
    assert any(done)
    assert [step.loss for step in report.history] == [step.loss for step in queued.history]
    np.testing.assert_array_equal(logits, expected)


@pytest.mark.parametrize("architecture", ["qwen3_moe", "lfm2"])
def test_experts_and_other_mixers_stay_in_mlxs_queue(tmp_path, monkeypatch, architecture):
    calls = []
    monkeypatch.setattr(gradients, "eval_directly", lambda *outputs: calls.append(outputs))
    report, _ = run_method("sft", tiny.make_model(tmp_path, architecture))
    assert report.history
    assert not calls
