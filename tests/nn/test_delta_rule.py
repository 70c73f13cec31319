"""The gated delta rule and the causal convolution, on each back end, against their definitions."""

import numpy as np
import pytest

from pymlxc import core as mx
from pymlxc.core.kernels import cuda, delta_rule as kernels, table
from pymlxc.core.native import lib
from pymlxc.nn import delta_rule as plain
from pymlxc.nn.convolution import causal_convolution
from pymlxc.nn.delta_rule import delta_rule
from support.arrays import close, normal, rand
from support.backends import pretend_cuda


def by_token(q, k, v, log_decay, beta, state, restarts=None):
    outputs = []
    for t in range(q.shape[1]):
        state = state * np.exp(log_decay[:, t, :, None, None])
        if restarts is not None:
            state = state * ~restarts[:, t, :, None, None]
        error = v[:, t] - np.einsum("bhvk,bhk->bhv", state, k[:, t])
        state = state + np.einsum("bh,bhv,bhk->bhvk", beta[:, t], error, k[:, t])
        outputs.append(np.einsum("bhvk,bhk->bhv", state, q[:, t]))
    return [np.stack(outputs, 1), state]


def make_inputs(length, keys=8, values=12):
    q, k = (normal(2, length, 3, keys, seed=seed) for seed in (1, 2))
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
    # The heads remember for about a hundred tokens, ten, and less than one.
    log_decay = -np.abs(normal(2, length, 3, seed=3)) * np.float32([0.01, 0.1, 20])
    beta = 1 / (1 + np.exp(-normal(2, length, 3, seed=4)))
    return [q, k, normal(2, length, 3, values), log_decay, beta, normal(2, 3, values, keys)]


def assert_agrees(ours, definition, inputs):
    """In value, and in each input's gradient along a random direction, by a complex step."""
    precise = [x.astype(np.float64) for x in inputs]
    wanted = definition(*precise)
    seeds = [normal(*y.shape, seed=5) for y in wanted]
    arrays = list(map(mx.array, inputs))
    outputs, grads = mx.vjp(lambda xs: ours(*xs), arrays, list(map(mx.array, seeds)))
    close(outputs, wanted, 5e-5)
    close(ours(*arrays), wanted, 5e-5)
    for place, grad in enumerate(grads):
        direction = normal(*grad.shape, seed=6).astype(np.float64)
        moved = [x + (1e-20j * direction if x is precise[place] else 0j) for x in precise]
        slope = sum((y.imag * s).sum() for y, s in zip(definition(*moved), seeds, strict=True))
        terms = grad.numpy() * direction
        assert terms.sum() == pytest.approx(slope * 1e20, abs=1e-4 * np.linalg.norm(terms))


@pytest.fixture(params=["plain", "cuda"])
def backend(request, monkeypatch):
    monkeypatch.setattr(plain, "_STRETCH", 128)
    if request.param == "plain":
        if mx.default_device() != "cpu":  # CUDA's float32 products keep only 10 bits.
            pytest.skip("the plain ops are compared on a CPU")
        monkeypatch.setattr(table, "enabled", False)
    elif not cuda.in_use():
        if mx.default_device() != "cpu":
            pytest.skip("the CUDA kernels are not in use")
        pretend_cuda(monkeypatch)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize(("length", "sizes"), [(1, ()), (37, (128, 40)), (197, ())])
def test_the_rule_and_its_gradients(length, sizes):
    assert_agrees(delta_rule, by_token, make_inputs(length, *sizes))


@pytest.mark.usefixtures("backend")
def test_a_restart_forgets_everything():
    restarts = np.zeros((2, 70, 1), bool)
    restarts[0, [0, 5, 6, 64]] = restarts[1, 63] = True
    inputs = make_inputs(70)
    assert_agrees(
        lambda *xs: delta_rule(*xs, mx.array(restarts)), lambda *xs: by_token(*xs, restarts), inputs
    )
    before = delta_rule(*map(mx.array, inputs), mx.array(restarts))[0]
    inputs[2][:, :63] *= 1e6
    after = delta_rule(*map(mx.array, inputs), mx.array(restarts))[0]
    np.testing.assert_array_equal(before[1, 63:], after[1, 63:])


@pytest.mark.usefixtures("backend")
def test_a_repeated_key_that_never_fades_stays_exact():
    q, k, v, log_decay, beta, state = make_inputs(64)
    same = np.broadcast_to(k[:, :1], k.shape).copy()
    assert_agrees(delta_rule, by_token, [q, same, v, 0 * log_decay, 0 * beta + 1, state])


@pytest.mark.skipif(not hasattr(lib, "pymlxc_gated_delta_update"), reason="this mlx-c lacks it")
def test_mlxs_own_op_is_given_what_it_expects():
    with mx.using_device("cpu"):
        assert_agrees(lambda *xs: kernels._fused(*xs, False), by_token, make_inputs(5))


def test_forward_mode_agrees_with_reverse_mode():
    with mx.using_device("cpu"):
        inputs = list(map(mx.array, make_inputs(70)))
        tangents = [rand(*x.shape, seed=8) for x in inputs]

        def total(xs):
            return [delta_rule(*xs)[0].sum()]

        grads = mx.vjp(total, inputs, [mx.array(1.0)])[1]
        wanted = sum((grad * tangent).sum() for grad, tangent in zip(grads, tangents, strict=True))
        close(mx.jvp(total, inputs, tangents)[1], [wanted], 1e-3)


def test_the_backward_pass_keeps_far_less_than_a_state_for_each_token():
    inputs = list(map(mx.array, make_inputs(4096, 64, 64)))
    mx.eval(*inputs)
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    mx.eval(*mx.vjp(lambda xs: [delta_rule(*xs)[0].sum()], inputs, [mx.array(1.0)])[1])
    assert mx.get_peak_memory() - before < 4096 * inputs[-1].size * 4 / 3


@pytest.mark.parametrize("ages", [None, np.array([[0, 1, 2, 0, 0, 1, 2, 3], range(-3, 5)])])
def test_the_convolution_and_its_gradients(ages):
    def definition(x, taps):
        out = np.zeros((2, 8, 5), x.dtype)
        for row, t, lag in np.ndindex(2, 8, 4):
            if ages is None or lag <= max(ages[row, t], 0):
                out[row, t] += x[row, t + 3 - lag] * taps[3 - lag]
        return [out]

    limits = None if ages is None else mx.array(ages[..., None])
    assert_agrees(
        lambda x, taps: [causal_convolution(x, taps, limits)],
        definition,
        [normal(2, 11, 5), normal(4, 5)],
    )
