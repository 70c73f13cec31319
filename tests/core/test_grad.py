"""Derivatives against go-mlx's numbers, closed forms and finite differences."""

import numpy as np
import pytest
from hypothesis import given, strategies as st

from pymlxc import core as mx
from support.arrays import close, gradient, normal, rand
from support.functions import FUNCTIONS
from support.golden import small_cases
from support.strategies import seeded, views


def layer(inputs):
    return [mx.tanh(inputs[0] @ inputs[1])]


def test_gos_value_and_grad_cases(golden):
    for case in small_cases(golden)["value_and_grad"]:

        def fn(inputs):
            return [mx.square(*layer(inputs)).sum(), *layer(inputs)][: len(case["values"])]

        values, grads = mx.value_and_grad(fn, *case["argnums"]).apply(*case["inputs"])
        close(values + grads, case["values"] + case["grads"])


def test_gos_vjp_jvp_and_checkpoint_cases(golden):
    cases = small_cases(golden)
    for name, seeds in [("vjp", "cotangents"), ("jvp", "tangents")]:
        case = cases[name]
        results = getattr(mx, name)(layer, case["primals"], case[seeds])
        close(list(results), [case["outputs"], case[f"{name}s"]])
    case, saving = cases["checkpoint"], mx.checkpoint(layer)
    grad = mx.value_and_grad(lambda inputs: [mx.square(*saving(inputs)).sum()], *case["argnums"])
    close(list(grad.apply(*case["inputs"])), [case["values"], case["grads"]])
    close(saving(case["inputs"]), case["checkpointed_outputs"])


def slope(fn, x, direction, step=4e-3):
    """The central difference of `fn` at `x`."""
    return (fn(x + direction * step).numpy() - fn(x - direction * step).numpy()) / (2 * step)


# Far enough apart that a finite difference crosses no tie.
SPREAD = np.float32([[0.3, -1.2, 0.8, 1.7], [-0.6, 1.1, -1.6, 0.55], [1.4, -0.25, -0.9, 0.15]])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_both_modes_match_finite_differences(name):
    fn, x, direction = FUNCTIONS[name], mx.array(SPREAD), rand(3, 4)
    expected = slope(fn, x, direction)
    seed = rand(*expected.shape, seed=1)
    (pulled,) = mx.vjp(lambda xs: fn(*xs), [x], [seed])[1]
    close((pulled * direction).sum(), (expected * seed.numpy()).sum(), 1e-2)
    close(mx.jvp(lambda xs: fn(*xs), [x], [direction])[1], [expected], 1e-2)


STEPS = [mx.tanh, mx.sin, mx.softmax, mx.cumsum, mx.gelu, mx.flip]
STEPS += [lambda a: a @ a.T @ a / 9, lambda a: a - a.mean(0), lambda a: a * mx.roll(a, 1)]


@seeded(40)
@given(views((3, 4)), st.lists(st.sampled_from(STEPS), min_size=1, max_size=4))
def test_first_and_second_derivatives_of_random_programs(pair, program):
    def fn(x):
        for step in program:
            x = step(x)
        return mx.tanh(x).mean()

    def first(x):
        return gradient(fn, x)[0]

    x, direction = pair[0], rand(3, 4)
    close((first(x) * direction).sum(), slope(fn, x, direction), 5e-3)
    curvature = slope(first, x, direction)
    close(mx.jvp(lambda xs: first(*xs), [x], [direction])[1], [curvature], 1e-2)
    close(gradient(lambda x: first(x) * direction, x), [curvature], 1e-2)


def test_transforms_nest_in_any_order():
    def reverse(fn):
        return lambda x: gradient(fn, x)[0]

    def forward(fn):
        return lambda x: mx.jvp(lambda xs: fn(*xs), [x], [mx.ones_like(x)])[1][0]

    for outer in (reverse, forward):
        for middle in (reverse, forward):
            for inner in (reverse, forward):
                close(outer(middle(inner(lambda x: x * x * x * x)))(mx.array(2.0)), 48.0)


def test_an_inner_derivative_keeps_the_outer_variable_apart():
    close(gradient(lambda x: x * gradient(lambda y: x * y + y, x)[0], mx.array(3.0)), [7.0])


def test_a_variable_that_one_inner_derivative_captured_may_be_the_input_of_the_next():
    def fn(x):
        (captured,) = gradient(lambda y: x * y, mx.array(1.0))
        (cube,) = gradient(lambda y: y * y * y, x)
        return captured + cube + mx.jvp(lambda ys: ys[0] * ys[0], [x], [mx.array(1.0)])[1][0]

    close(gradient(fn, mx.array(2.0)), [1 + 12 + 2])


def test_gradients_come_in_the_order_asked_for():
    inputs = [mx.array(value) for value in (2.0, 3.0, 5.0)]
    for argnums, expected in [((), [15]), ((2, 0), [6, 15]), ((1, -1, 1), [10, 6, 10])]:
        grad = mx.value_and_grad(lambda xs: [xs[0] * xs[1] * xs[2]], *argnums)
        assert [g.float() for g in grad.apply(*inputs)[1]] == expected


def test_what_carries_no_gradient():
    x = mx.array([1.5, 2.5])
    close(gradient(lambda x, unused: x * mx.stop_gradient(x), x, x), [x, [0, 0]])
    close(gradient(lambda x: x.astype("int32") * x, x), [[1, 2]])
    whole = mx.array([2, 0])
    assert mx.vjp(lambda xs: xs[0] ** xs[0], [whole], [whole])[1][0].tolist() == [0, 0]

    def detached(x):
        doubled = x * 2
        mx.detach(doubled)
        return doubled * x

    close(gradient(detached, x), [[3, 5]])


def test_vjp_pairs_repeated_and_constant_outputs_with_their_cotangents():
    seeds = [mx.array(value) for value in (1.0, 10.0, 100.0)]
    _, grads = mx.vjp(lambda xs: [mx.stop_gradient(xs[0]), xs[0], xs[0]], [mx.array(2.0)], seeds)
    close(grads, [110.0])


def test_a_value_may_be_read_inside_a_gradient():
    close(gradient(lambda x: x * x if (x * 2).sum().float() > 0 else x, mx.ones(2)), [[2, 2]])


@pytest.mark.parametrize("read", [mx.eval, mx.eval_async, float, repr])
def test_reading_after_an_inner_derivative_keeps_the_outer_gradient(read):
    def fn(x):
        total = gradient(lambda y: y * y * y, x)[0] + x * x
        read(total)
        return total

    close(gradient(fn, mx.array(2.0)), [12 + 4])


def test_a_gradient_has_its_inputs_dtype():
    (grad,) = gradient(lambda x: x * normal(2), mx.ones(2, mx.DTYPE_BFLOAT16))
    assert grad.dtype is mx.DTYPE_BFLOAT16


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: mx.value_and_grad(list)(x), ValueError, "must be a scalar"),
        (lambda x: mx.value_and_grad(lambda _: [])(x), ValueError, "no arrays"),
        (lambda x: mx.value_and_grad(lambda _: [1.0])(x), TypeError, "got float"),
        (lambda x: mx.value_and_grad(list, 1)(x), IndexError, "argnum 1"),
        (lambda x: mx.value_and_grad(list).apply([x]), TypeError, "spread a list"),
        (lambda x: mx.value_and_grad(list)(x > 0), TypeError, "array of bool"),
        (lambda x: mx.value_and_grad(None), TypeError, "expected a function"),
        (lambda x: mx.vjp(list, [x], [x[:1]]), ValueError, "cotangents have shapes"),
        (lambda x: mx.jvp(list, [x], []), ValueError, "tangents have shapes"),
    ],
)
def test_misuse_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(mx.ones(2))


def test_a_freed_gradient_function_raises():
    grad = mx.value_and_grad(list)
    grad.free()
    grad.free()
    with pytest.raises(ValueError, match="freed"):
        grad.apply(mx.array(1.0))


@pytest.mark.parametrize("count", [10, 11, 20, 100, 237])
def test_a_split_into_many_parts_has_numpys_parts_and_a_gradient(count):
    cuts = np.sort(np.random.default_rng(0).integers(0, 501, count)).tolist()
    x = np.arange(1000, dtype=np.float32).reshape(2, 500)
    expected = np.split(x, cuts, 1)
    seeds = [mx.array(part) for part in expected]
    parts, (grad,) = mx.vjp(lambda xs: mx.split(xs[0], cuts, 1), [mx.array(x)], seeds)
    assert [part.tolist() for part in parts] == [part.tolist() for part in expected]
    assert grad.tolist() == x.tolist()
