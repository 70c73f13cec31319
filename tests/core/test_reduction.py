"""Reductions, scans and sorting against NumPy."""

import numpy as np
import pytest
from hypothesis import given, strategies as st

from pymlxc import core as mx
from pymlxc.core import DType
from support.arrays import close, gradient, normal, softmax
from support.strategies import filled_shapes, seeded, views

SCANS = {
    mx.cumsum: np.add,
    mx.cumprod: np.multiply,
    mx.cummax: np.maximum,
    mx.cummin: np.minimum,
    mx.logcumsumexp: np.logaddexp,
}


@st.composite
def views_with_axis(draw):
    ours, values = draw(filled_shapes.flatmap(views))
    return ours, values, draw(st.integers(-values.ndim, values.ndim - 1))


@seeded(40)
@given(views_with_axis(), st.booleans())
def test_reductions(case, keep):
    a, x, axis = case
    for axes in (None, axis, tuple({0, axis % x.ndim})):
        for name in ("sum", "mean", "prod", "max", "min", "median", "var", "std"):
            close(getattr(mx, name)(a, axes, keep), getattr(np, name)(x, axes, keepdims=keep))
        close(mx.logsumexp(a, axes, keep), np.log(np.exp(x).sum(axes, keepdims=keep)))
        close(mx.any(a > 1, keep, axis=axes), (x > 1).any(axes, keepdims=keep))
        close(mx.all(a > -1, keep, axis=axes), (x > -1).all(axes, keepdims=keep))
    for along in (None, axis):
        close(mx.argmax(a, along, keep), x.argmax(along, keepdims=keep))
        close(mx.argmin(a, along, keep), x.argmin(along, keepdims=keep))


@seeded(40)
@given(views_with_axis())
def test_scans_softmax_and_sorting(case):
    a, x, axis = case
    for scan, ufunc in SCANS.items():
        close(scan(a, axis), ufunc.accumulate(x, axis))
        close(scan(a, axis, True), np.flip(ufunc.accumulate(np.flip(x, axis), axis), axis))
    close(mx.cumsum(a, axis, False, False), x.cumsum(axis) - x)
    close(mx.softmax(a, axis), softmax(x, axis))
    close(mx.log_softmax(a, axis), np.log(softmax(x, axis)))
    ordered, k = np.sort(x, axis), x.shape[axis] // 2
    close([mx.sort(a, axis), mx.argsort(a, axis)], [ordered, x.argsort(axis, kind="stable")])
    parted = np.take_along_axis(x, mx.argpartition(a, k, axis).numpy(), axis)
    for values in (parted, mx.partition(a, k, axis).numpy()):
        close(values.take(k, axis), ordered.take(k, axis))
    largest = ordered.take(range(x.shape[axis] - k, x.shape[axis]), axis)
    close(np.sort(mx.top_k(a, k, axis).numpy(), axis), largest)


def test_the_forms_that_go_has_and_the_methods():
    x = normal(3, 4)
    a = mx.array(x)
    close([mx.sum_all(a), mx.mean_all(a), mx.max_axis(a, 1)], [x.sum(), x.mean(), x.max(1)])
    close([mx.any_axis(a > 1, 0), mx.var(a, 0, ddof=1)], [(x > 1).any(0), x.var(0, ddof=1)])
    close([a.sum(0), a.mean(1), a.max(), a.min(0)], [x.sum(0), x.mean(1), x.max(), x.min(0)])
    with pytest.raises(TypeError, match="axis=1"):
        mx.any(a, 1)
    with pytest.raises(IndexError, match="axis 2 is out of range"):
        mx.sum(a, 2)


@pytest.mark.parametrize("dtype", [DType.FLOAT16, DType.BFLOAT16], ids=str)
def test_16_bit_floats_accumulate_in_float32(dtype):
    ones = mx.ones((4096, 2), dtype)
    results = [ones.sum(0), mx.cumsum(ones, 0)[-1], mx.softmax(ones, 0)[0], mx.var(ones * [1, 0])]
    assert [result.max().float() for result in results] == [4096, 4096, 1 / 4096, 0.25]
    assert {result.dtype for result in results[:3]} == {dtype}
    assert mx.mean(mx.ones(70_000, dtype)).float() == 1


def test_narrow_integers_do_not_wrap():
    assert mx.cumsum(mx.array([200, 200], DType.UINT8)).tolist() == [200, 400]
    assert mx.mean(mx.array([2**30] * 3)).float() == pytest.approx(2**30)


@pytest.mark.parametrize("shape", [(3_000_001,), (1500, 2000), (1_500_001, 2)])
def test_long_sums_stay_accurate(shape):
    a, size = mx.full(shape, 0.1), np.prod(shape)
    assert a.sum().float() == pytest.approx(0.1 * size, rel=5e-4)
    close(a.mean(0, True), np.full((1, *shape[1:]), 0.1), 5e-5)


def test_long_reductions_match_numpy_in_value_and_gradient():
    x = normal(2, 40_001)
    close(mx.var(mx.array(x), 1, ddof=1), x.var(1, ddof=1), 1e-4)
    close(gradient(lambda a: mx.square(a).sum(1), mx.array(x)), [2 * x])


def test_empty_arrays():
    empty = mx.zeros((2, 0))
    close([empty.sum(1), mx.prod(empty, 1)], [[0, 0], [1, 1]])
    for op in (*SCANS, mx.sort, mx.argsort):
        assert op(empty).tolist() == [[], []]
    with pytest.raises(RuntimeError, match="Cannot max reduce"):
        empty.max()
