"""Ops that rearrange elements, against NumPy."""

import numpy as np
import pytest
from hypothesis import given, strategies as st

from pymlxc import core as mx
from support.arrays import close, normal, rand
from support.strategies import filled_shapes, seeded, views

# Each takes the library, an array and one of its axes.
REARRANGEMENTS = [
    lambda lib, a, axis: lib.reshape(a, (-1, a.shape[axis])),
    lambda lib, a, axis: lib.transpose(a),
    lambda lib, a, axis: lib.swapaxes(a, 0, axis),
    lambda lib, a, axis: lib.moveaxis(a, axis, 0),
    lambda lib, a, axis: lib.expand_dims(a, axis),
    lambda lib, a, axis: lib.squeeze(a),
    lambda lib, a, axis: lib.broadcast_to(a, (2, *a.shape)),
    lambda lib, a, axis: lib.concatenate([a, a * 2], axis),
    lambda lib, a, axis: lib.concatenate([a, a[:1]], None),
    lambda lib, a, axis: lib.stack([a, a * 2], axis),
    lambda lib, a, axis: lib.split(a, [0, 1], axis),
    lambda lib, a, axis: lib.split(a, a.shape[axis], axis),
    lambda lib, a, axis: [lib.repeat(a, 2, axis), lib.repeat(a, 3), lib.repeat(a, 0, axis)],
    lambda lib, a, axis: [lib.tile(a, 2), lib.tile(a, (2, 1, 1, 3))],
    lambda lib, a, axis: [lib.flip(a, axis), lib.flip(a)],
    lambda lib, a, axis: [lib.roll(a, -5, axis), lib.roll(a, 2)],
    lambda lib, a, axis: [lib.pad(a, 1), lib.pad(a, [(0, 2)] * a.ndim)],
    lambda lib, a, axis: [lib.diagonal(a[None], k, 0, -1) for k in (-9, 0, 1)],
    lambda lib, a, axis: [op(a[None], k) for op in (lib.tril, lib.triu) for k in (-1, 0, 2)],
]


@seeded(30)
@given(filled_shapes.flatmap(views), st.integers(-3, 2))
def test_rearrangements(pair, axis):
    a, x = pair
    axis = max(-x.ndim, min(axis, x.ndim - 1))
    for rearrange in REARRANGEMENTS:
        close(rearrange(mx, a, axis), rearrange(np, x, axis), 0)


def test_shapes_and_axes_may_be_spread_or_listed():
    a = rand(2, 3, 1)
    for shape in [(3, 2), ((3, 2),), ([3, -1],), (np.array([3, 2]),), (np.int64(3), 2)]:
        assert a.reshape(*shape).shape == (3, 2)
    assert a.transpose(1, 2, 0).shape == a.transpose([1, 2, 0]).shape == (3, 1, 2)
    assert (mx.flatten(a, 1).shape, mx.squeeze(a, -1).shape) == ((2, 3), (2, 3))


def test_as_strided_counts_row_major_elements_and_stays_inside():
    x = normal(3, 4)
    a = mx.array(x).T
    windows = np.lib.stride_tricks.sliding_window_view(x.T.ravel()[1:], 3)[::2]
    close(mx.as_strided(a, (5, 3), (2, 1), 1), windows, 0)
    with pytest.raises(IndexError, match="element 12 of an array of 12"):
        mx.as_strided(a, (5, 3), (2, 1), 2)
    with pytest.raises(ValueError, match="negative"):
        mx.as_strided(a, (2,), (-1,))


def test_far_diagonals_and_a_padding_value():
    ones = mx.ones((2, 2))
    close([mx.triu(ones, -(2**31)), mx.tril(ones, 2**40)], [ones, ones])
    assert mx.pad(mx.array([1]), [(1, 2)], 7).tolist() == [7, 1, 7, 7]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: a.reshape(4), "Cannot reshape"),
        (lambda a: a.reshape(-2, -3), "each of 0 to"),
        (lambda a: a[:0].reshape(*[2**16] * 4), "does not fit in memory"),
        (lambda a: a.transpose(0, 0), "Repeat axes"),
        (lambda a: mx.squeeze(a, 0), "Cannot squeeze"),
        (lambda a: mx.concatenate([]), "at least one"),
        (lambda a: mx.split(a, 2, 1), "equal parts"),
        (lambda a: mx.split(a, [2, 1], 1), "ascend"),
        (lambda a: mx.pad(a, -1), "each of 0 to"),
        (lambda a: mx.repeat(a, 2**30, 1), "each of 0 to"),
        (lambda a: mx.tile(a, 2**30), "each of 0 to"),
    ],
)
def test_impossible_shapes_are_refused(call, message):
    with pytest.raises((ValueError, RuntimeError, MemoryError), match=message):
        call(rand(2, 3))
