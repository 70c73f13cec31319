"""Kernels that wait in the CPU's queue while later ones are planned, or a graph is still built."""

import gc
import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pymlxc import core as mx, nn
from pymlxc.core.evaluation import is_available
from pymlxc.core.kernels.cpu import eval_directly, keep_pages
from pymlxc.core.kernels.precision import cpu_precision
from pymlxc.nn.fused import residual_sum
from pymlxc.train.loop import gradients
from support import tiny
from support.arrays import close, normal
from support.chains import times
from support.memory import run_method

pytestmark = [
    pytest.mark.cpu_only,
    pytest.mark.skipif(mx.provider_info()["kernels"] == "off", reason="there are no CPU kernels"),
]
MIB = 1 << 20
X = normal(256, 256)  # which is large enough to be cut from a slab


@pytest.fixture
def slabs():
    """Memory as in a run whose steps take 256 MiB, beside which the queue may hold 2."""
    kept = keep_pages(sys.maxsize)
    column = mx.ones((8192, 1))
    mx.eval(nn.Linear(column).forward(column))
    mx.synchronize()
    yield
    keep_pages(kept)


def doubled(x):
    return residual_sum(x, x)


@pytest.fixture
def slow_zeros():
    """Makes zeros like X by a kernel that is still running when the next ones are planned."""
    # They stay alive, or the queue would have to run the kernel to be rid of them.
    deep = mx.from_numpy(np.zeros((256, 16384), np.float32))
    return lambda: nn.Linear(deep).forward(deep)


def growth_of(action):
    """By how much the peak passes the memory in use before."""
    gc.collect()
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    action()
    return mx.get_peak_memory() - before


@pytest.mark.usefixtures("slabs")
@pytest.mark.parametrize("rows", [1, 256])
def test_a_chain_may_have_more_kernels_than_the_queue_has_places(rows):
    whole = np.round(8 * X[:rows])
    last = times(2500, mx.from_numpy(whole))
    eval_directly(last)
    np.testing.assert_array_equal(last.numpy(), 2500 * whole)


@pytest.mark.usefixtures("slabs")
def test_the_queue_holds_little_memory_that_would_otherwise_be_free():
    last = times(600, mx.from_numpy(X[:100]))  # 60 MB in buffers that are too small for a slab
    assert MIB < growth_of(lambda: eval_directly(last)) < 3 * MIB
    close(last, 600 * X[:100], 1e-3)


@pytest.mark.usefixtures("slabs")
@pytest.mark.parametrize("late", ["gain", "weight", "bias", "a", "b"])
def test_what_is_read_early_is_awaited_if_a_queued_kernel_writes_it(slow_zeros, late):
    """Gains and biases are read in planning, and weights may be packed before their turn."""
    shapes = {"gain": (256,), "weight": (256, 256), "bias": (256,), "a": (8, 256), "b": (256, 8)}

    def result(is_late):
        parts = {name: mx.from_numpy(normal(*shape)) for name, shape in shapes.items()}
        if is_late:
            zeros = mx.split(slow_zeros().reshape(-1), [parts[late].size])[0]
            parts[late] = residual_sum(parts[late], zeros.reshape(shapes[late]))
        base = nn.Linear(parts["weight"], bias=parts["bias"])
        layer = nn.LoRALinear(base, parts["a"], parts["b"], 2.0, 8, 16.0)
        with cpu_precision("bfloat16"):
            eval_directly(y := layer.forward(mx.rms_norm(mx.from_numpy(X), parts["gain"], 0.0)))
        return y.numpy()

    np.testing.assert_array_equal(result(True), result(False))


@pytest.mark.usefixtures("slabs")
def test_a_small_plain_op_waits_for_a_queued_kernel_that_it_reads(slow_zeros):
    row = mx.split(slow_zeros(), [1])[0]
    eval_directly(last := doubled(doubled(residual_sum(row, mx.from_numpy(X[:1]))) + 1))
    close(last, 4 * X[:1] + 2)


@pytest.mark.usefixtures("slabs")
def test_weights_that_are_packed_ahead_never_replace_those_in_use():
    widths = [256, 1024, 64, 1024, 1024, 32, 512, 1024, 256] * 3
    weights = [
        mx.from_numpy(normal(n, k, seed=i) / np.float32(k**0.5))
        for i, (k, n) in enumerate(itertools.pairwise(widths))
    ]

    def result(evaluate):
        x = mx.from_numpy(X)
        with cpu_precision("bfloat16"):
            for weight in weights:
                x = nn.Linear(weight).forward(x)
        evaluate(x)
        return x.numpy()

    np.testing.assert_array_equal(result(eval_directly), result(mx.eval))


def started(x):
    """`4 * x` by kernels that are started inside a gradient, and the gradient of its sum."""
    made = []

    def total(xs):
        made.append(doubled(doubled(xs[0])))
        eval_directly(made[0])
        return [made[0].sum()]

    (slope,) = mx.value_and_grad(total)(x)[1]
    return made[0], slope


def test_kernels_start_inside_a_gradient_and_a_later_call_takes_up_their_results():
    x, results = mx.from_numpy(X), []
    assert growth_of(lambda: results.extend(started(x))) >= 2 * X.nbytes
    y, slope = results
    assert not is_available(y)
    assert growth_of(lambda: eval_directly(y)) < X.nbytes
    assert is_available(y)
    close([y, slope], [4 * X, np.full_like(X, 4)])


@pytest.mark.usefixtures("slabs")
@pytest.mark.parametrize("inside", [False, True])
def test_mlx_never_reads_what_is_only_started(inside):
    seen = []
    x = mx.from_numpy(X)

    def total(xs):
        heavy = nn.Linear(mx.zeros((256, 16384))).forward
        wide = nn.Linear(mx.ones((16384, 256))).forward(xs[0])
        eval_directly(y := doubled(residual_sum(heavy(wide), xs[0])))
        seen.append((y + 0).numpy() if inside else y)
        return [y.sum()]

    slope = mx.value_and_grad(total)(x)[1][0]
    close([seen[0], slope], [2 * X, np.full_like(X, 2)])


def test_no_kernel_starts_behind_a_plain_op_that_needs_a_gradient():
    x = mx.from_numpy(X)

    def total(xs):
        eval_directly(y := doubled(doubled(doubled(xs[0]) * 3)))
        return [y.sum()]

    found = []
    assert growth_of(lambda: found.extend(mx.value_and_grad(total)(x))) // X.nbytes == 1
    close(found[0][0], 24 * X.sum(), 1e-3)


@pytest.mark.usefixtures("slabs")
@pytest.mark.parametrize("limit", [1, sys.maxsize])  # With the first, no empty slab stays.
def test_a_graph_may_be_dropped_while_its_kernels_run(limit):
    x = mx.from_numpy(X)
    gc.collect()
    keep_pages(0)
    before = mx.get_active_memory()
    keep_pages(limit)

    def fails(xs):
        eval_directly(nn.Linear(mx.ones((65536, 256))).forward(doubled(xs[0])))
        raise KeyError

    with pytest.raises(KeyError):
        mx.value_and_grad(fails)(x)
    gc.collect()
    mx.clear_cache()
    mx.eval(later := times(2, 3 * x))
    mx.synchronize()
    keep_pages(0)  # as at the end of a run, which lets the jobs end
    close(later, 6 * X)
    del later
    assert mx.get_active_memory() == before


@pytest.mark.usefixtures("slabs")
def test_threads_may_share_the_queue():
    def work(factor):
        for _ in range(30):
            y, _ = started(mx.from_numpy(factor * X))
            other = times(3, mx.from_numpy(X))  # through MLX's own queue
            mx.eval_async(other)
            eval_directly(y)
            close([y, other], [4 * factor * X, 3 * X])

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(work, (1, 2, 3)))


@pytest.mark.usefixtures("slabs")
@pytest.mark.parametrize(
    ("architecture", "method", "settings"),
    [
        ("llama", "sft", {}),
        ("llama", "sft", {"dropout": 0.1, "gradient_accumulation_steps": 2, "batch_size": 2}),
        ("llama", "sft", {"method": "full"}),
        ("llama", "dpo", {}),
        ("qwen2", "sft", {}),
        ("qwen3", "sft", {"method": "dora"}),
        ("gemma3", "sft", {}),
        ("granite", "sft", {}),
    ],
)
def test_a_run_has_the_same_bits_as_without_the_queue(
    tmp_path, monkeypatch, architecture, method, settings
):
    sizes = {"hidden_size": 192, "intermediate_size": 320, "num_hidden_layers": 4}
    folder = tiny.make_model(tmp_path, architecture, "bfloat16", **sizes)
    report, logits = run_method(method, folder, 6, precision="bfloat16", **settings)
    monkeypatch.setattr(gradients, "in_use", lambda: False)
    plain, expected = run_method(method, folder, 6, precision="bfloat16", **settings)
    assert [step.loss for step in report.history] == [step.loss for step in plain.history]
    np.testing.assert_array_equal(logits, expected)


@pytest.mark.parametrize(
    ("settings", "starts"),
    [
        ({}, [True, True, True]),
        ({"layers": 5}, [True]),  # The others need no gradient.
        ({"method": "dora"}, [False]),
        ({"gradient_checkpointing": True}, []),
        ({"loss": nn.token_cross_entropy}, []),
    ],
)
def test_the_first_half_of_the_layers_start_early(tmp_path, monkeypatch, settings, starts):
    found = []

    def watched(*outputs):
        is_whole = eval_directly(*outputs)
        found.extend([is_whole] * mx.trace.is_tracing())
        return is_whole

    monkeypatch.setattr(gradients, "eval_directly", watched)
    report, _ = run_method("sft", tiny.make_model(tmp_path, num_hidden_layers=7), **settings)
    assert found == starts * len(report.history)


# One thread has no workers, and AMX packs ahead only on a thread that has nothing else to do.
@pytest.mark.parametrize(("threads", "level"), [(1, ""), (7, "amx_emulated")])
def test_on_other_threads(threads, level):
    chosen = "not other_threads and not (same_bits and not llama-sft)"
    command = [sys.executable, "-m", "pytest", "-q", "-k", chosen, __file__]
    settings = {"PYMLXC_CPU_LEVEL": level, "PYMLXC_NUM_THREADS": str(threads)}
    done = subprocess.run(command, env={**os.environ, **settings}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
