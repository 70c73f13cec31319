"""The source of CUDA's attention kernels, and their launches, on a CPU against float64 NumPy."""

import shutil
import sys

import numpy as np
import pytest

from pymlxc import core as mx
from pymlxc.core.arrays import list_ops
from pymlxc.core.kernels import cuda, table
from pymlxc.nn.attention import attention
from support.arrays import close, rand
from support.attention_cases import assert_near, decoded, exact, problem
from support.backends import pretended_cuda_machine
from support.emulated_cuda import Machine

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("g++"), reason="the emulator needs Linux and g++"
)


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    return Machine(tmp_path_factory.mktemp("warps"))


def check(machine, dtype, arrays, window=0, softcap=0.0, gain=1.0, **how):
    options = gain * arrays[0].shape[3] ** -0.5, window, softcap
    found = machine.attend(dtype, arrays, *options, **how)
    assert_near([decoded(x) for x in found], exact(arrays, *options), dtype)
    return found


@pytest.mark.parametrize(
    ("dtype", "sizes", "kind", "has_sinks", "options"),
    [
        ("bfloat16", (2, 150, 4, 2, 64), "packed", False, {}),
        ("bfloat16", (1, 201, 1, 1, 64), "whole", False, {"window": 70}),
        ("bfloat16", (1, 128, 1, 1, 64), "whole", False, {"window": 1}),
        ("bfloat16", (1, 130, 1, 1, 64), "whole", False, {"gain": 30}),
        ("float16", (2, 333, 3, 1, 16), "wild", True, {}),
        ("float16", (1, 270, 2, 2, 16), "wild", True, {"window": 130}),
        ("float16", (3, 2, 2, 1, 16), "whole", True, {"window": 2**31 - 1}),
        ("float16", (1, 131, 2, 1, 80), "wild", False, {"softcap": 1.5}),
        ("float16", (1, 65, 1, 1, 80), "whole", False, {"softcap": 50.0, "shift": 1}),
        ("bfloat16", (1, 163, 2, 1, 128), "packed", True, {"window": 90}),
        ("float16", (2, 99, 2, 1, 256), "packed", False, {"softcap": 3.0}),
        ("float16", (1, 140, 2, 2, 256), "wild", False, {"softcap": 3.0, "shift": 4}),
    ],
)
def test_values_and_gradients(machine, dtype, sizes, kind, has_sinks, options):
    arrays = problem(dtype, sizes, kind, has_sinks)
    results = check(machine, dtype, arrays, **options)
    again = check(machine, dtype, arrays, **options, backwards=True)
    assert [x.tobytes() for x in results] == [x.tobytes() for x in again]


def test_the_work_on_packed_rows_grows_only_with_their_number(machine):
    counts = []
    for rows in (1, 5):
        arrays = problem("bfloat16", (1, 64 * rows, 1, 1, 64), "whole")
        arrays[3][:] = np.arange(64 * rows) // 64 * 64
        check(machine, "bfloat16", arrays)
        counts.append(machine.products)
    assert counts[1] == 5 * counts[0]


@pytest.mark.parametrize("width", range(16, 257, 16))
def test_shared_memory_fits_consumer_cards(machine, width):
    launches, _ = machine.plan("bfloat16", (1, 100, 2, width), 1, 1.0)
    assert max(launch.shared_bytes for launch in launches) <= 99 << 10


@pytest.fixture
def calls(monkeypatch):
    """Takes the CUDA entry, with plain ops for its two functions, and lists their calls."""
    made = []

    def results(q, k, v, first, sinks, scale, window, softcap):
        q, k, v = (mx.swapaxes(x, 1, 2).astype("float32") for x in (q, k, v))
        options = {"first": first, "window": window, "softcap": softcap, "sinks": sinks}
        return mx.swapaxes(attention(q, k, v, scale, **options), 1, 2)

    def forward(inputs, *settings):
        q, k, v, first, *sinks = inputs
        assert first.shape == q.shape[:2] and first.dtype is mx.DTYPE_INT32
        made.append("forward")
        # What stands for the log-sum-exp brings the sinks to the backward pass.
        logits = sinks[0] if sinks else mx.full((q.dim(2),), -1e4)
        out = results(q, k, v, first, sinks[0] if sinks else None, *settings)
        return [out.astype(q.dtype), mx.broadcast_to(logits, q.shape[:3])]

    def backward(inputs, *settings):
        q, k, v, first, out, lse, seed = inputs
        assert (out.shape, out.dtype) == (seed.shape, seed.dtype) == (q.shape, q.dtype)
        made.append("backward")
        rest = first, lse[0, 0], *settings
        return mx.vjp(lambda xs: [results(*xs, *rest)], [q, k, v], [seed.astype("float32")])[1]

    monkeypatch.setattr(table, "enabled", True)
    monkeypatch.setattr(cuda, "in_use", lambda: True)
    monkeypatch.setattr(cuda, "capability", lambda: 8)
    monkeypatch.setattr(list_ops, "pymlxc_cuda_attend", forward, raising=False)
    monkeypatch.setattr(list_ops, "pymlxc_cuda_attend_backward", backward, raising=False)
    return made


@pytest.mark.parametrize("wrap", [lambda fn: fn, mx.checkpoint], ids=["kept", "checkpoint"])
@pytest.mark.parametrize("first", [None, [[0, 0, 0, 3, 3]], [[0], [2]]])
def test_the_entry_in_the_table(calls, wrap, first):
    inputs = [rand(2, heads, 5, 16, seed=i).astype("float16") for i, heads in enumerate([4, 2, 2])]
    options = {"first": first and mx.array(first), "window": 4, "sinks": rand(4)}
    found = mx.vjp(wrap(lambda xs: [attention(*xs, 0.3, **options)]), inputs, inputs[:1])
    assert calls[-2:] == ["forward", "backward"]
    options["first"] = first and mx.broadcast_to(options["first"], (2, 5))
    wide = [x.astype("float32") for x in inputs]
    wanted = mx.vjp(lambda xs: [attention(*xs, 0.3, **options)], wide, wide[:1])
    close([*found[0], *found[1]], [*wanted[0], *wanted[1]], 5e-3)


@pytest.mark.parametrize("wrap", [lambda fn: fn, mx.checkpoint], ids=["kept", "checkpoint"])
def test_a_compiled_gradient_follows_its_inputs(calls, monkeypatch, wrap):
    def slopes(arrays):
        q, first = arrays
        attend = wrap(lambda xs: [attention(xs[0], xs[0], xs[0], 0.3, first=first, sinks=sinks)])
        return mx.vjp(attend, [q], [q])[1]

    q, sinks = rand(1, 2, 4, 16).astype("float16"), rand(2)
    with pretended_cuda_machine(monkeypatch):
        compiled = mx.compile_shapeless(slopes, False)
        for first in ([0, 0, 2, 2], [0, 1, 1, 1]):
            arrays = [q, mx.array([first])]
            close(compiled.call(*arrays), slopes(arrays), 5e-3)
    assert calls.count("backward") == 3


@pytest.mark.parametrize(
    ("length", "keys", "width", "options", "is_taken"),
    [
        (1000, 1000, 64, {}, True),
        (1024, 1024, 64, {}, False),
        (1024, 1024, 64, {"window": 9}, True),
        (1024, 1024, 256, {}, True),
        (8, 9, 64, {}, False),
        (1, 1, 64, {}, False),
        (8, 8, 72, {}, False),
        (8, 8, 272, {}, False),
    ],
)
def test_which_calls_it_takes(calls, length, keys, width, options, is_taken):
    q, k = (mx.zeros((1, 1, count, width), mx.DTYPE_BFLOAT16) for count in (length, keys))
    attention(q, k, k, 1.0, **options)
    assert bool(calls) == is_taken
