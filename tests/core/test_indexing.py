"""Subscripts, gathers and scatters against NumPy, and what out-of-range indices do."""

import numpy as np
import pytest
from hypothesis import given, strategies as st
from hypothesis.extra import numpy as hnp

from pymlxc import core as mx
from pymlxc.core import DType, extra
from support.arrays import close, gradient, normal
from support.strategies import seeded, shapes, views

ROWS, MASK = np.array([[2], [-3]]), np.array([True, False, True])
ADVANCED_KEYS = [
    np.s_[[2, 0]],
    np.s_[[]],
    np.s_[:, ROWS],
    np.s_[ROWS, [0, 1, -1]],
    np.s_[ROWS, :, [0, 4]],
    np.s_[1, :, [0, 4]],
    np.s_[..., 1, [0, 4]],
    np.s_[None, [1, 2], None, 2],
    np.s_[::-1, [3, 1], 1:],
    np.s_[MASK],
    np.s_[MASK, 1:, 0],
    np.s_[:, normal(4, 5) > 0],
]


def check_subscript(a, x, key):
    close(a[key], x[key], 0)
    values, changed, twin = normal(*np.shape(x[key]), seed=5), x.copy(), a.clone()
    changed[key] = twin[key] = values
    close([twin, a], [changed, x], 0)
    chosen = np.zeros_like(x)
    chosen[key] = values
    close(gradient(lambda a: a[key] * values, a), [chosen], 0)


@seeded(120)
@given(st.data())
def test_basic_subscripts_read_write_and_differentiate(data):
    a, x = data.draw(shapes.flatmap(views))
    check_subscript(a, x, data.draw(hnp.basic_indices(x.shape, allow_newaxis=True)))


@pytest.mark.parametrize("key", ADVANCED_KEYS, ids=range(len(ADVANCED_KEYS)))
def test_advanced_subscripts_read_write_and_differentiate(key):
    check_subscript(mx.array(normal(3, 4, 5)), normal(3, 4, 5), key)


@pytest.mark.parametrize(
    ("key", "error"),
    [
        (3, IndexError),
        ((0, 0, 0), IndexError),
        ([0, -4], IndexError),
        ([True], IndexError),
        (1.5, TypeError),
        ([0.5], TypeError),
        ("a", TypeError),
        (slice(0, 1, 0), ValueError),
    ],
)
def test_bad_subscripts_raise(key, error):
    with pytest.raises(error):
        mx.zeros((3, 2))[key]


def test_gathers_and_scatters():
    x, picks = normal(3, 4), np.int32([[3, 0], [1, 2], [-1, 0]])
    a, indices, put, added = mx.array(x), mx.array(picks), x.copy(), x.copy()
    close([mx.take(a, indices, 1), mx.take(a, [11, 0])], [x.take(picks, 1), x.take([11, 0])])
    close(mx.take_along_axis(a, indices, 1), np.take_along_axis(x, picks, 1))
    np.put_along_axis(put, picks, 9, 1)
    close(mx.put_along_axis(a, indices, 9, 1), put)
    added[:, 1] += 4
    close(mx.scatter_add_axis(a, mx.ones((3, 2), DType.INT32), 2, 1), added)


def test_slices_as_go_takes_them():
    x = normal(3, 4)
    a, changed = mx.array(x), x.copy()
    close([mx.slice(a, [1, 0], [3, 2]), mx.slice_axis(a, -1, 1, 99)], [x[1:, :2], x[:, 1:]])
    changed[1:, :2] = 0
    close([mx.slice_update_inplace(a, mx.zeros((2, 2)), [1, 0], [3, 2]), a], [changed, x])
    with pytest.raises(ValueError, match="needs 2 starts"):
        mx.slice(a, [0], [1])


GATHERS = [
    lambda a, i: a[i],
    lambda a, i: a[None][[0], i],
    lambda a, i: mx.take_along_axis(a, i, 0),
    lambda a, i: mx.put_along_axis(a, i, 7, 0),
    lambda a, i: mx.scatter_add_axis(a, i, 7, 0),
]


@pytest.mark.parametrize("gather", GATHERS)
@pytest.mark.parametrize(
    ("index", "dtype", "nearest"),
    [(3, "int8", 2), (-100, "int32", 0), (2**40, "int64", 2), (2**32 - 1, "uint32", 2)],
)
def test_a_bad_index_raises_if_known_and_is_clamped_if_not(gather, index, dtype, nearest):
    a, known = mx.array([1.0, 2.0, 3.0]), mx.array([index], dtype)
    with pytest.raises(IndexError, match=f"index {index} is out of range"):
        gather(a, known)
    close(gather(a, known + 0), gather(a, mx.array([nearest])))
    expected = gradient(lambda a: gather(a, mx.array([nearest])), a)
    close(gradient(lambda a: gather(a, known + 0), a), expected)


def test_an_empty_axis_has_nothing_to_clamp_to():
    with pytest.raises(IndexError, match="empty axis"):
        mx.take(mx.zeros(0), mx.array([0]) + 0)


@pytest.mark.parametrize(("value", "update"), [(2, 1.5), (2.0, 1j)])
@pytest.mark.parametrize(
    "call",
    [
        lambda a, update: extra.scatter_prod(a, mx.array(0), update, 0),
        lambda a, update: extra.slice_update(a, update, mx.array([0]), 0),
        lambda a, update: extra.masked_scatter(a, mx.array([True]), update),
    ],
)
def test_updates_are_not_cut_down_to_a_lower_kind(call, value, update):
    with pytest.raises(TypeError, match="cannot hold"):
        call(mx.array([value]), mx.array([update]))


@pytest.mark.parametrize("shape", [(0, 1), (2,), (3, 1)])
def test_a_scatter_needs_a_slice_for_each_index(shape):
    with pytest.raises(ValueError, match="that of the indices"):
        extra.scatter(mx.zeros(3), mx.array([1, 2]), mx.zeros(shape), 0)
