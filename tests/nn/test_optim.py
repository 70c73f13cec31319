"""AdamW against go-mlx and closed forms."""

import numpy as np
import pytest

from pymlxc import core as mx, nn
from pymlxc.core import DType
from pymlxc.nn import joined
from pymlxc.nn.optim import global_norm
from support.arrays import close, rand
from support.golden import small_cases


@pytest.mark.parametrize("run_elements", [3, 100], ids=["apart", "joined"])
def test_gos_cases(golden, monkeypatch, run_elements):
    monkeypatch.setattr(joined, "_RUN_ELEMENTS", run_elements)
    for case in small_cases(golden)["adamw"]:
        settings = (case[name] for name in ("lr", "beta1", "beta2", "eps", "weight_decay"))
        optimizer, params = nn.new_adamw(nn.AdamWConfig(*settings)), case["params"]
        for step in case["steps"]:
            params = optimizer.step(params, step["grads"])
            close(params, step["params_after"], 2e-6)


def test_defaults_and_that_zero_means_zero():
    assert nn.default_adamw_config() == nn.AdamWConfig(1e-5, 0.9, 0.999, 1e-8, 0.01)
    assert (nn.new_adamw().lr, nn.new_adamw(0).lr) == (1e-5, 0)
    assert nn.new_adamw(nn.AdamWConfig(weight_decay=0)).weight_decay == 0


def test_the_first_step_moves_by_the_learning_rate_and_so_does_one_after_reset():
    optimizer = nn.AdamW(0.1, weight_decay=0)
    close(optimizer.step([mx.array(1.0)], [mx.array(1.0)]), [0.9])
    optimizer.reset()
    close(optimizer.step([mx.ones(2)], [mx.array([-5.0, 0.0])]), [[1.1, 1]])


@pytest.mark.parametrize("dtype", [DType.FLOAT16, DType.BFLOAT16], ids=str)
def test_narrow_parameters_stay_narrow_with_float32_moments(dtype):
    optimizer, params = nn.AdamW(0.125, weight_decay=0), [mx.ones(2, dtype), mx.ones(1)]
    for _ in range(3):
        params = optimizer.step(params, [mx.array([0, 1e-4], dtype), mx.ones(1)])
    assert [param.dtype for param in params] == [dtype, DType.FLOAT32]
    close(params, [[1, 0.625], [0.625]], 1e-3)
    assert {m.dtype for m in optimizer.state().m + optimizer.state().v} == {DType.FLOAT32}


@pytest.mark.parametrize("dtype", [DType.FLOAT16, DType.BFLOAT16], ids=str)
@pytest.mark.parametrize("between", ["nothing", "copies", "a reload"])
def test_updates_below_a_narrow_parameters_last_place_add_up(dtype, between):
    optimizer, params = nn.AdamW(1e-4, weight_decay=0), [mx.ones(2, dtype)]
    for _ in range(80):
        params = optimizer.step(params, [mx.ones(2, dtype)])
        if between == "copies":
            params = [params[0] * 1]
        if between == "a reload":
            state, optimizer = optimizer.state(), nn.AdamW(1e-4, weight_decay=0)
            optimizer.load_state(state)
    close(optimizer.state().master, [[0.992, 0.992]], 1e-5)
    assert params[0].bytes() == mx.full((2,), 0.992).astype(dtype).bytes()
    params[0][0] = 0.5  # An element that the caller changes loses its master.
    optimizer.step(params, [mx.ones(2, dtype)])
    close(optimizer.state().master, [[0.4999, 0.9919]], 1e-5)


def test_a_saved_state_goes_on_exactly_and_scaling_is_multiplying():
    optimizer, resumed, grads = nn.new_adamw(0.1), nn.new_adamw(0.1), [rand(2, 3), rand(4)]
    params = optimizer.step([mx.ones((2, 3)), mx.ones(4)], grads)
    resumed.load_state(optimizer.state())
    close(resumed.step(params, [g * 0.25 for g in grads]), optimizer.step(params, grads, 0.25), 0)
    close(global_norm(grads), np.sqrt(sum((g.numpy() ** 2).sum() for g in grads)))


def test_a_parameter_changed_between_steps_is_the_one_updated():
    optimizer = nn.AdamW(0.1, weight_decay=0)
    params = optimizer.step([mx.ones(2)], [mx.ones(2)])
    params[0][0] = 5
    close(optimizer.step(params, [mx.ones(2)]), [[4.9, 0.8]])


def test_refusals_say_what_to_do_and_change_nothing():
    optimizer, x = nn.new_adamw(0.1), mx.ones(2)
    optimizer.step([x], [x])
    for params, grads, message in [
        ([x, x], [x], r"\*range\(len\(params\)\)"),
        ([x], [x[:1]], "gradient's shape"),
        ([x > 0], [x], "must be floating"),
        ([x, x], [x, x], "reset"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.step(params, grads)
    assert optimizer.state().step == 1
    with pytest.raises(ValueError, match="beta1"):
        nn.AdamW(beta1=1)
    with pytest.raises(TypeError, match="must be a number"):
        nn.new_adamw("fast")
