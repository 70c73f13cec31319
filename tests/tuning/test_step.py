import math

import numpy as np

from pymlxc import core as mx
from pymlxc.nn.adamw import Moments
from pymlxc.nn.optim import AdamWConfig
from pymlxc.tuning.step import Step

STEP = Step(AdamWConfig(weight_decay=0.1), max_grad_norm=2.0, penalty=0.3, shapes=[(2, 3), (4,)])
RATES = [0.1 * (1 + math.cos(math.pi * step / 10)) / 2 for step in range(10)]
START, *GRADS = np.random.default_rng(0).normal(0, 2, (11, 10)).astype(np.float32)
GRADS[4][7] = np.inf


def flat_step(arrays):
    p, updates, m, v, g, rate = arrays
    (p,), state, norm, _ = STEP([p], Moments(updates, [m], [v]), [g], rate, mx.array(3.0))
    return [p, state.updates, *state.m, *state.v, norm]


def ten_steps(step):
    state, finite = [mx.array(START), mx.array(0), mx.zeros(10), mx.zeros(10)], []
    for grad, rate in zip(GRADS, RATES, strict=True):
        *new, norm = step([*state, mx.array(grad), mx.array(rate)])
        finite.append(math.isfinite(norm.item()))
        state = new if finite[-1] else state
    assert finite == [step != 4 for step in range(10)] and state[1].item() == 9
    return state[0].numpy()


def test_the_penalty_clipping_and_the_skip_are_numpys():
    p, m, v, t = START.astype(np.float64), 0, 0, 0
    for grad, rate in zip(GRADS, RATES, strict=True):
        g = grad / 3 + 0.3 * 2 * p / np.repeat([6, 4], [6, 4])
        if np.isfinite(g).all():
            g, t = g * min(1, 2 / np.linalg.norm(g)), t + 1
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
            move = m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
            p = p * (1 - rate * 0.1) - rate * move
    np.testing.assert_allclose(ten_steps(flat_step), p, atol=2e-6)


def test_compiled_steps_equal_eager_ones_and_are_traced_once():
    traces = []
    compiled = mx.compile_shapeless(lambda arrays: traces.append(1) or flat_step(arrays), False)
    found = ten_steps(lambda arrays: compiled.call(*arrays))
    np.testing.assert_allclose(found, ten_steps(flat_step), atol=1e-6)
    assert len(traces) == 1
