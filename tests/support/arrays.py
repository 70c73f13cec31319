"""Seeded arrays, comparisons and child processes for the binding's tests."""

import os
import subprocess
import sys
import textwrap

import numpy as np

from pymlxc import core as mx


def normal(*shape, seed=0, scale=1.0):
    """Float32 NumPy values that differ with the seed and the shape."""
    values = np.random.default_rng([seed, *shape]).normal(0, scale, shape)
    return np.asarray(values, np.float32)


def rand(*shape, seed=0, scale=1.0):
    return mx.from_numpy(normal(*shape, seed=seed, scale=scale))


def close(actual, expected, tolerance=1e-5):
    """Equal shapes and values, NaN included. Lists of arrays are compared in pairs."""
    if isinstance(actual, list):
        for pair in zip(actual, expected, strict=True):
            close(*pair, tolerance)
        return
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def run_python(source, **environment):
    """Run a program in a new interpreter, where a crash or a hang is only a failed test."""
    return subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=120,
    )


def output_of(source, **environment):
    done = run_python(source, **environment)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def gradient(fn, *inputs):
    """The gradients of `sum(fn(*inputs))` for all inputs."""
    return mx.value_and_grad(lambda xs: [fn(*xs).sum()], *range(len(inputs)))(*inputs)[1]


def softmax(x, axis=-1):
    """NumPy's answer, in float64."""
    weights = np.exp(np.float64(1) * x - np.max(x, axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)
