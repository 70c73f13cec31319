"""Gradients over dicts and lists of arrays."""

from collections import namedtuple

import numpy as np
import pytest

import pymlxc as mlx
from support.arrays import close, normal

X, Y = normal(8, 3), normal(8)


def parameters():
    return {"layers": [{"w": mlx.ones(3)}], "b": (mlx.array(0.5),), "unused": mlx.ones(2)}


def loss(params, x, y, scale=1.0):
    return scale * mlx.square(x @ params["layers"][0]["w"] + params["b"][0] - y).sum()


def test_the_gradient_has_the_form_of_the_parameters():
    errors = X.sum(1) + 0.5 - Y
    value, grads = mlx.value_and_grad(loss)(parameters(), mlx.array(X), Y, scale=2.0)
    close(value, 2 * np.square(errors).sum())
    assert (list(grads), type(grads["b"])) == (["layers", "b", "unused"], tuple)
    close([grads["layers"][0]["w"], *grads["b"]], [4 * errors @ X, 4 * errors.sum()])
    close(grads["unused"], np.zeros(2))


def test_several_argnums_and_further_results():
    pair = namedtuple("pair", "a b")(mlx.array(2.0), mlx.array(3.0))

    def fn(pair, scales):
        return pair.a * pair.b * scales[0], {"a": pair.a, "note": "text"}

    (value, more), (dscales, dpair) = mlx.value_and_grad(fn, argnums=(1, 0))(pair, [mlx.array(5.0)])
    assert (value.item(), more["a"].item(), more["note"]) == (30, 2, "text")
    assert (dscales[0].item(), dpair.a.item(), dpair.b.item()) == (6, 15, 10)


def test_grad_nests_and_takes_a_lone_array():
    close(mlx.grad(mlx.grad(mlx.sin))(mlx.array(1.0)), -np.sin(1.0))


@pytest.mark.parametrize(
    ("params", "error", "message"),
    [({"w": 1.0}, TypeError, "got float"), ({}, ValueError, "holds no arrays")],
)
def test_leaves_must_be_arrays(params, error, message):
    with pytest.raises(error, match=message):
        mlx.grad(lambda params: mlx.array(1.0))(params)


def test_trees_that_differ_are_refused():
    with pytest.raises(ValueError, match="trees differ"):
        mlx.tree_map(mlx.add, {"a": 1}, {"a": 1, "b": 2})


@pytest.mark.parametrize(("limit", "factor"), [(2.5, 0.5), (10, 1)])
def test_clipping(limit, factor):
    grads = {"a": mlx.array([3.0], mlx.DTYPE_BFLOAT16), "b": [mlx.array([[4.0]])]}
    clipped, norm = mlx.clip_grad_norm(grads, limit)
    close([norm, clipped["a"], *clipped["b"]], [5, [3 * factor], [[4 * factor]]])
    assert clipped["a"].dtype is mlx.DTYPE_BFLOAT16
    close(mlx.clip_grad_norm([mlx.zeros(2)], limit)[0], [np.zeros(2)])
    with pytest.raises(ValueError, match="positive"):
        mlx.clip_grad_norm(grads, -limit)


def test_descent_finds_the_least_squares_solution():
    params = parameters()
    for _ in range(300):
        grads, _ = mlx.clip_grad_norm(mlx.grad(loss)(params, X, Y), 5.0)
        params = mlx.tree_map(lambda p, g: p - 0.03 * g, params, grads)
        mlx.tree_map(mlx.eval, params)
    close(params["layers"][0]["w"], np.linalg.lstsq(np.c_[X, np.ones(8)], Y, None)[0][:3], 1e-3)


def test_adamw_pairs_the_gradients_of_a_tree_by_key():
    a, b = mlx.ones(2), mlx.array([2.0, 3.0])
    stepped = mlx.new_adamw(0.1).step({"a": a, "more": [b]}, {"more": [-b], "a": a})
    close([stepped["a"], *stepped["more"]], mlx.new_adamw(0.1).step([a, b], [a, -b]))


@pytest.mark.parametrize("wrap", [lambda x: {"accuracy": x, "loss": 2 * x}, lambda x: ((x,), x)])
def test_the_loss_is_not_guessed_from_a_nested_result(wrap):
    with pytest.raises(TypeError, match="tuple that begins with one"):
        mlx.grad(wrap)(mlx.array(1.0))


def test_integer_gradients_are_not_clipped_to_zero():
    with pytest.raises(TypeError, match="int32"):
        mlx.clip_grad_norm({"a": mlx.array([3, 4])}, 1.0)


def test_a_function_of_several_arrays_gets_them_apart():
    w, x = mlx.array([1.0, 2.0]), mlx.array([3.0, 4.0])
    value, slope = mlx.value_and_grad(lambda w, x: (w * x).sum())(w, x)
    assert (value.item(), slope.tolist()) == (11, [3, 4])
    # One that can take a single list keeps go-mlx's form.
    (value,), (slope,) = mlx.value_and_grad(lambda a, k=2: [k * (a[0] * a[1]).sum()])(w, x)
    assert (value.item(), slope.tolist()) == (22, [6, 8])
