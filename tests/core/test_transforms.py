"""`custom_vjp`, `vmap` and `compile_shapeless`."""

import operator

import numpy as np
import pytest

from pymlxc import core as mx
from pymlxc.core.native import IS_MLX_0_31
from support.arrays import close, gradient, normal, output_of, rand
from support.functions import FUNCTIONS

straight_through = mx.custom_vjp(lambda xs: [mx.round(xs[0])], lambda xs, seeds, _: seeds)


def test_a_custom_rule_replaces_the_gradient_but_not_the_value():
    x = mx.array([0.4, 1.6])
    close(straight_through([x]), [[0, 2]])
    close(gradient(lambda x: straight_through([x * 3])[0], x), [[3, 3]])
    close(mx.vmap(lambda xs: gradient(lambda x: straight_through([x])[0], *xs))([x]), [[1, 1]])


def test_a_custom_rule_sees_outputs_and_may_be_differentiated():
    exp = mx.custom_vjp(lambda xs: mx.exp(*xs), lambda xs, seeds, outs: seeds[0] * outs[0] * 2)
    x = mx.array(0.5)
    close(gradient(lambda x: gradient(lambda y: exp([y])[0], x)[0], x), [4 * np.exp(0.5)])
    close(mx.jvp(exp, [x], [x])[1], [0.5 * np.exp(0.5)])


def test_a_custom_rule_for_one_of_several_inputs():
    product = mx.custom_vjp(lambda xs: xs[0] * xs[1], lambda xs, s, _: [s[0] * 10, s[0] * 20])
    close(gradient(lambda y: product([mx.array(1.0), y])[0], mx.array(1.0)), [20.0])


def test_a_custom_rule_is_never_silently_wrong():
    x = mx.ones(2)
    with pytest.raises(ValueError, match="captured a traced array"):
        gradient(lambda x: mx.custom_vjp(lambda xs: xs[0] * x, lambda *a: a[1])([x])[0], x)
    with pytest.raises(ValueError, match="returned shapes"):
        gradient(lambda x: mx.custom_vjp(list, lambda *_: mx.ones(3))([x])[0], x)
    with pytest.raises(NotImplementedError, match="take the gradient inside vmap"):
        gradient(lambda x: mx.vmap(straight_through)([x])[0], x)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_vmap_equals_a_loop(name):
    if name == "pad" and IS_MLX_0_31:
        pytest.skip("this MLX has no vmap rule for it, and says so")
    fn, batch = FUNCTIONS[name], mx.tanh(rand(3, 2, 4))
    expected = mx.stack([fn(batch[:, i]) for i in range(2)], -1)
    close(mx.vmap(lambda xs: fn(*xs), 1, -1)([batch]), [expected], 1e-4)


@pytest.mark.parametrize("name", ["ne", "eq", "le", "ge", "and_", "xor", "lshift", "mod", "pow"])
@pytest.mark.parametrize("axes", [(0, None), (None, 0), (None, 1), (1, 0)])
def test_vmap_with_a_shared_operand(name, axes):
    op, (x, y) = getattr(operator, name), np.random.default_rng(0).integers(1, 4, (2, 3, 3))
    rows = [a[None] if n is None else a.swapaxes(0, n) for a, n in zip((x, y), axes, strict=True)]
    rows = [a if a.ndim == 3 else a[:, None] for a in rows]
    (mapped,) = mx.vmap(lambda xs: op(*xs), axes)([mx.array(x, "int32"), mx.array(y, "int32")])
    close(mapped, op(*rows).reshape(mapped.shape))


def test_vmap_over_indices_keys_and_grouped_kernels():
    table, x, kernels = rand(5), rand(1, 3, 3, 4), rand(2, 2, 2, 2, 2)
    cases = [
        (lambda xs: table[xs[0]], mx.array([[4, 0], [1, 1]])),
        (lambda xs: mx.random_normal(key=xs[0]), mx.stack(mx.random_split(mx.random_key(0)))),
        (lambda xs: mx.conv2d(x, xs[0], groups=2), kernels),
    ]
    for fn, batch in cases:
        close(mx.vmap(fn)([batch]), [mx.stack([fn([row]) for row in batch])])


def test_per_example_gradients():
    x, w = normal(5, 3), normal(3)
    each = mx.vmap(lambda xs: gradient(lambda w: mx.square(xs[0] @ w), xs[1]), [0, None])
    close(each([mx.array(x), mx.array(w)]), [2 * (x @ w)[:, None] * x])


def test_vmap_misuse_is_named():
    x = mx.ones((2, 3))
    with pytest.raises(ValueError, match="at least one input"):
        mx.vmap(list, [None])([x])
    with pytest.raises(RuntimeError, match="Inconsistent axis sizes"):
        mx.vmap(list)([x, x.T])
    with pytest.raises(RuntimeError, match="compile or vmap"):
        mx.vmap(lambda xs: xs[0] * xs[0].sum().float())([x])


@pytest.mark.parametrize(("shapeless", "traces"), [(False, 2), (True, 1)])
def test_a_compiled_function_is_traced_once_for_each_kind_of_input(shapeless, traces):
    calls = []
    compiled = mx.compile_shapeless(lambda xs: calls.append(1) or [mx.sin(*xs) * xs[0]], shapeless)
    for x in (normal(3), normal(3, seed=1), normal(5)):
        close(compiled.call(mx.array(x)), [np.sin(x) * x])
    assert len(calls) == traces


def test_an_empty_input_does_not_spoil_a_shapeless_trace():
    compiled = mx.compile_shapeless(lambda xs: mx.sort(*xs), True)
    close([compiled(mx.zeros(0)), compiled(mx.array([2.0, 1.0]))], [[np.zeros(0)], [[1, 2]]])


def test_compile_inside_and_outside_a_gradient():
    x = rand(2, 2)
    compiled = mx.compile_shapeless(lambda xs: gradient(lambda x: x @ x, *xs))
    close(compiled(x), gradient(lambda x: x @ x, x))
    for _ in range(2):
        close(gradient(lambda w: mx.compile_shapeless(lambda xs: xs[0] * w)(x)[0], x), [x])


def test_a_compiled_function_draws_afresh_and_follows_the_seed():
    compiled, runs = mx.compile_shapeless(lambda _: mx.random_uniform()), []
    for _ in range(2):
        mx.seed(1)
        runs.append([compiled()[0].float(), compiled()[0].float()])
    assert runs[0] == runs[1]
    assert runs[0][0] != runs[0][1]


@pytest.mark.cpu_only
def test_compile_works_or_says_why_without_a_compiler(tmp_path):
    program = """
        from pymlxc import core as mx
        try:
            print(mx.compile_shapeless(lambda xs: xs[0] * xs[0] + xs[0])(mx.ones(2))[0].tolist())
        except RuntimeError as error:
            print(error)
    """
    printed = output_of(program, PATH=str(tmp_path), TMPDIR=str(tmp_path))
    assert printed == "[2.0, 2.0]" or "Failed to compile" in printed
