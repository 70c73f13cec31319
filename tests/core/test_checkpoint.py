"""`checkpoint` gives the gradients that the plain function gives, whatever it captures."""

import pytest

from pymlxc import core as mx, nn
from support.arrays import close, gradient, rand


def same_as_plain(loss, *inputs):
    """`loss(wrap, *inputs)` has the same gradients, none all zero, with and without checkpoints."""
    results = []
    for wrap in (lambda fn: fn, mx.checkpoint):
        mx.seed(0)
        results.append(gradient(lambda *arrays: mx.square(loss(wrap, *arrays)), *inputs))
    assert all(grad.numpy().any() for grad in results[0])
    close(*results)


def lora_layer(dropout=0.0):
    return nn.new_lora_linear(nn.new_linear(rand(4, 4, scale=0.5)), 2, 4, dropout=dropout)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("restore", [False, True])
def test_captured_lora_weights_even_if_restored_before_the_backward_pass(dropout, restore):
    layer = lora_layer(dropout)
    real = layer.trainable_params()

    def loss(wrap, x, a, b):
        layer.set_params(a, b)
        block = wrap(lambda xs: [mx.tanh(layer.forward(xs[0]))])
        (output,) = block(block([x]))
        if restore:
            layer.set_params(*real)
        return output

    same_as_plain(loss, rand(8, 4), rand(2, 4), rand(4, 2))


def test_a_loop_variable_that_has_moved_on():
    def loss(wrap, x, *weights):
        for weight, shift in zip(weights, [rand(4), rand(4, seed=1)], strict=True):
            (x,) = wrap(lambda xs: [mx.tanh(xs[0] @ weight + shift)])([x])
        return x

    same_as_plain(loss, rand(3, 4), rand(4, 4), rand(4, 4, seed=1))


def test_a_loop_variable_that_selects_arrays_in_the_same_list():
    def loss(wrap, x, *weights):
        for i in range(2):
            (x,) = wrap(lambda xs: [mx.tanh(xs[0] @ weights[i]) @ weights[1]])([x])
        return x

    same_as_plain(loss, rand(3, 4), rand(4, 4), rand(4, 4, seed=1))


def test_a_python_number_that_has_moved_on():
    def loss(wrap, x):
        for scale in (2.0, 3.0):
            (x,) = wrap(lambda xs: [xs[0] * scale])([x])
        return x

    same_as_plain(loss, rand(3))


def test_a_function_that_reaches_other_arrays_the_second_time_raises():
    def loss(x):
        factors = [x, x * 2]
        (output,) = mx.checkpoint(lambda _: [mx.stack(factors)[0]])([])
        factors.pop()
        return output

    with pytest.raises(RuntimeError, match="must do the same on both runs"):
        gradient(loss, mx.ones(2))


def test_captures_that_are_derived_passed_as_well_or_returned():
    def loss(wrap, x, w):
        derived = mx.sin(w)
        outputs = wrap(lambda xs: [xs[0] * derived * x, w, xs[0], rand(3)])([x])
        return sum(outputs) + wrap(lambda _: [w * w])([])[0]

    same_as_plain(loss, rand(3), rand(3, seed=1))


def test_nested_checkpoints_with_draws_and_integer_inputs():
    def loss(wrap, x, w):
        def outer(xs):
            noisy = w * mx.random_normal(shape=(3,))
            inner = wrap(lambda ys: [mx.tanh(ys[0] * noisy * w) * mx.random_uniform(shape=(3,))])
            return [inner(xs[:1])[0][xs[1]]]

        return wrap(outer)([x, mx.argsort(x)])[0] * mx.random_normal(shape=(3,))

    same_as_plain(loss, rand(3), rand(3, seed=1))


def test_under_other_transforms():
    def loss(wrap, x, w):
        def inner(x):
            return wrap(lambda xs: [mx.sin(xs[0] * w)])([x])[0]

        tangent = mx.jvp(lambda xs: inner(*xs), [x], [x])[1][0]
        return gradient(inner, x)[0] + tangent + mx.vmap(lambda xs: inner(*xs))([x])[0].sum(0)

    same_as_plain(loss, rand(3), rand(3, seed=1))


def test_a_cache_made_inside_works_and_a_stored_one_raises():
    def attend(cache, x):
        return [mx.tanh(cache.update(x, x, 2)[0])]

    def loss(wrap, x):
        return wrap(lambda xs: attend(nn.new_kv_cache(), *xs))([x])[0]

    x, stored = rand(1, 1, 2, 4), nn.new_kv_cache()
    same_as_plain(loss, x)
    with pytest.raises(RuntimeError, match="such as a cache"):
        gradient(lambda x: mx.checkpoint(lambda xs: attend(stored, *xs))([x])[0], x)


def test_an_intermediate_that_escapes_still_gets_its_gradient():
    def loss(wrap, x):
        kept = []
        (output,) = wrap(lambda xs: kept.append(mx.sin(xs[0])) or [kept[-1] * 2])([x])
        return output + kept[0]

    same_as_plain(loss, rand(3))


@pytest.mark.cpu_only
def test_it_saves_memory():
    def block(xs):
        for _ in range(12):
            xs = [mx.abs(*xs) * xs[0]]
        return xs

    def peak(fn):
        def loss(x):
            for _ in range(12):
                (x,) = fn([x])
            return x

        mx.reset_peak_memory()
        mx.eval(*gradient(loss, mx.ones(2**15)))
        return mx.get_peak_memory() - mx.get_active_memory()

    assert peak(mx.checkpoint(block)) < peak(block) / 2


def test_a_recomputed_function_may_start_evaluating_a_constant():
    def scaled(xs):
        mx.eval_async(constant := mx.ones(2) + 1)
        return xs[0] * constant

    close(gradient(lambda x: mx.checkpoint(scaled)([x])[0], rand(2)), [[2, 2]])
