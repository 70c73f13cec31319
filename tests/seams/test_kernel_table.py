"""A backend of the tests' own enters the kernel table with no edit to the package."""

import numpy as np
import pytest

from pymlxc import core as mx, nn
from pymlxc.core.kernels import table
from pymlxc.nn import delta_rule, fused  # noqa: F401
from pymlxc.nn.attention import attention  # noqa: F401
from support.arrays import close, gradient, normal, rand

X, W = normal(3, 8), normal(5, 8)


@pytest.fixture
def calls(monkeypatch):
    """Enters a product that takes three rows and has no gradient for the weight."""
    monkeypatch.setattr(table, "enabled", True)
    calls = []

    @table.kernel("linear", lambda x, _: x.dim(0) == 3, gradients=(0,))
    def product(x, weight):
        calls.append(x.shape)
        return x @ mx.stop_gradient(weight).T

    yield calls
    del table.TABLE["linear"][0]


def forward(x, weight):
    return nn.Linear(weight).forward(x)


def test_a_kernel_runs_on_what_it_accepts(calls):
    close(forward(mx.array(X), mx.array(W)), X @ W.T)
    close(forward(mx.array(X[:2]), mx.array(W)), X[:2] @ W.T)
    assert calls == [(3, 8)]


def test_it_is_passed_over_for_a_gradient_that_it_lacks(calls):
    d_x, d_weight = np.tile(W.sum(0), (3, 1)), np.tile(X.sum(0), (5, 1))
    close(gradient(forward, mx.array(X), mx.array(W)), [d_x, d_weight])
    assert not calls
    close(gradient(lambda x: forward(x, mx.array(W)), mx.array(X)), [d_x])
    assert calls


def test_it_is_passed_over_in_forward_mode_and_when_kernels_are_off(calls, monkeypatch):
    slopes = mx.jvp(lambda xs: [forward(xs[0], mx.array(W))], [rand(3, 8, seed=1)], [mx.array(X)])
    close(slopes[1], [X @ W.T])
    monkeypatch.setattr(table, "enabled", False)
    close(forward(mx.array(X), mx.array(W)), X @ W.T)
    assert not calls


def test_every_op_ends_with_plain_ops():
    """A kernel under a misspelt name would never run."""
    for name, (*kernels, plain) in table.TABLE.items():
        assert plain.gradients is None, name
        assert all(entry.gradients is not None for entry in kernels), name
