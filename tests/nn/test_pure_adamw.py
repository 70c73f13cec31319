"""The pure AdamW against go-mlx's numbers and the stateful one, in every kind of trace."""

import pytest

from pymlxc import core as mx, nn
from pymlxc.core import DType
from pymlxc.core.export import export_traces
from support.arrays import close, rand
from support.golden import small_cases


def test_gos_cases_as_lists_and_as_dicts_in_any_order(golden):
    def by_name(arrays):
        return {f"p{index}": array for index, array in enumerate(arrays)}

    for case in small_cases(golden)["adamw"]:
        config = nn.AdamWConfig(*(case[n] for n in ("lr", "beta1", "beta2", "eps", "weight_decay")))
        params, named = case["params"], by_name(case["params"])
        state, named_state = nn.adamw_init(params), nn.adamw_init(named)
        for step in case["steps"]:
            params, state = nn.adamw_update(params, step["grads"], state, config)
            grads = dict(reversed(by_name(step["grads"]).items()))
            named_state = dict(sorted(named_state.items()))
            named, named_state = nn.adamw_update(named, grads, named_state, config)
            close([*params, *named.values()], step["params_after"] * 2, 2e-6)


@pytest.mark.parametrize("how", ["eager", "compiled", "shapeless", "exported"])
def test_a_traced_step_follows_the_stateful_optimiser_and_its_rate(how, tmp_path):
    def step(arrays):
        rate, grads, params, state = arrays[0], arrays[1:3], arrays[3:5], arrays[5:]
        params, state = nn.adamw_update(params, grads, state, learning_rate=rate)
        return params + state

    params, optimizer = [mx.ones(3, DType.BFLOAT16), rand(2, 2)], nn.AdamW()
    arrays = params + nn.adamw_init(params)
    call = mx.compile_shapeless(step, how == "shapeless") if how != "eager" else lambda *a: step(a)
    if how == "exported":
        export_traces(tmp_path / "f", step, [[mx.array(0.1), rand(3), rand(2, 2), *arrays]])
        call = mx.import_function(tmp_path / "f")
    for seed in range(1, 9):
        grads, optimizer.lr = [rand(3, seed=seed) + 3, rand(2, 2, seed=seed)], 2e-4 * seed
        params, arrays = (
            optimizer.step(params, grads),
            call(mx.array(optimizer.lr), *grads, *arrays),
        )
    state = optimizer.state()
    close(arrays, [*params, state.step, *state.m, *state.v, state.master[0]], 1e-6)
    assert arrays[0].dtype is DType.BFLOAT16 and (arrays[0].numpy() < 1).all()


def test_mismatches_are_named():
    x = mx.ones(2)
    state, named = nn.adamw_init([x]), nn.adamw_init({"w": x})
    for arguments, message in [
        (([x], [x], state[:2]), "state has 2 arrays, and these params need 3"),
        (([x], [x], state[::-1]), r"adamw.step has shape \(2,\)"),
        (([x], [x[:1]], state), "gradient's shape"),
        (([x], [x], named), "both be lists"),
        (({"w": x}, {"v": x}, named), "grads has no 'w'"),
        (([x], [x], state, 0.1), "set learning_rate"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            nn.adamw_update(*arguments)
    for rate in (x, -1):
        with pytest.raises(ValueError, match="learning_rate"):
            nn.adamw_update([x], [x], state, learning_rate=rate)


def test_a_trace_refuses_a_stateful_optimiser_from_outside_it():
    optimizer, both = nn.AdamW(0.5, weight_decay=0), [mx.ones((1, 1))] * 2
    for traced in (lambda fn: mx.compile_shapeless(fn)(*both), lambda fn: mx.vmap(fn)(both)):
        with pytest.raises(RuntimeError, match="adamw_update"):
            traced(lambda xs: optimizer.step(xs[:1], xs[1:]))
        close(traced(lambda xs: nn.AdamW(0.5, weight_decay=0).step(xs[:1], xs[1:])), [[[0.5]]])
    assert optimizer.state().step == 0
