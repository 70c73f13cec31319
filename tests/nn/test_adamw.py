"""The update's kernels against NumPy, and its memory."""

import numpy as np
import pytest

from pymlxc import core as mx
from pymlxc.common.adamw_config import AdamWConfig
from pymlxc.core.kernels import gpu
from pymlxc.nn.adamw import Moments, advance, norm_of
from support.arrays import close, rand

CONFIG = AdamWConfig(beta1=0.8, beta2=0.95, eps=1e-3, weight_decay=0.1)


@pytest.mark.parametrize("route", ["own", "compiled"])
def test_an_update_is_numpys_and_leaves_held_arrays_alone(route, monkeypatch):
    if route == "compiled":
        monkeypatch.setattr(gpu, "in_use", lambda: True)
    arrays = [rand(3, 20_001, seed=seed) for seed in range(4)]
    arrays[2], arrays[3] = mx.abs(arrays[2]), arrays[3][:, ::-1].astype(mx.DTYPE_BFLOAT16)
    before = [array.numpy() for array in arrays]
    p, m, v, g = ([array] for array in arrays)
    new, state = advance(p, Moments(2, m, v), g, 0.1, CONFIG, 0.5)
    close(norm_of(g) / np.linalg.norm(before[3].astype(np.float64)), 1)
    p, m, v, g = (array.astype(np.float64) for array in before)
    m, v = 0.8 * m + 0.2 * g / 2, 0.95 * v + 0.05 * (g / 2) ** 2
    p = 0.99 * p - 0.1 * m / (1 - 0.8**3) / (np.sqrt(v / (1 - 0.95**3)) + 1e-3)
    close([*new, *state.m, *state.v], [p, m, v])
    close(arrays, before, 0)


@pytest.mark.cpu_only
@pytest.mark.skipif(mx.provider_info()["kernels"] == "off", reason="needs the CPU kernels")
def test_an_update_overwrites_what_nothing_else_holds():
    p, m, v, g = ([mx.full((2**18,), float(n))] for n in range(4))
    mx.eval(*p, *m, *v, *g)
    p, state = advance(p, Moments(0, m, v), g, 0.1, CONFIG)
    del m, v
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(*p, *state.m, *state.v)
    assert mx.get_peak_memory() - before < 2**18
