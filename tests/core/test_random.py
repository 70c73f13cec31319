"""Seeded random numbers."""

import math

import numpy as np
import pytest

from pymlxc import core as mx
from pymlxc.core import extra
from support.arrays import close

COUNT = 20_000


def draw():
    return mx.random_normal(shape=(4,)).tolist()


def test_a_seed_repeats_a_sequence():
    runs = []
    for seed in (1, 1, 2):
        mx.seed(seed)
        runs.append([draw(), draw()])
    assert runs[0] == runs[1] != runs[2]
    assert runs[0][0] != runs[0][1]


def test_a_stream_depends_on_its_key_alone_and_leaves_the_seeded_one_be():
    mx.seed(0)
    expected = draw()
    mx.seed(0)
    runs = []
    for key in (5, 5, 6):
        with mx.random_stream(mx.random_key(key)):
            runs.append([draw(), draw()])
    assert runs[0] == runs[1] != runs[2]
    assert draw() == expected


def test_keys_fix_draws_and_split_into_different_ones():
    keys = [mx.random_key(3), mx.random_key(3), *mx.random_split(mx.random_key(3), 3)]
    assert len({mx.random_uniform(key=key).float() for key in keys}) == 4
    with pytest.raises(ValueError, match="two uint32"):
        mx.random_uniform(key=mx.array([1, 2]))


def test_distributions():
    mx.seed(0)
    uniform, normal = mx.random_uniform(2, 5, (COUNT,)), mx.random_normal(2, 3, (COUNT,))
    close([uniform.min(), uniform.mean(), uniform.max()], [2, 3.5, 5], 0.01)
    close([normal.mean(), mx.std(normal)], [2, 3], 0.03)
    close(mx.random_bernoulli(0.2, (COUNT,)).mean(), 0.2, 0.01)
    logits = mx.broadcast_to(mx.log(mx.array([0.2, 0.0, 0.8])), (COUNT, 3))
    close(np.bincount(mx.random_categorical(logits).numpy()) / COUNT, [0.2, 0, 0.8], 0.01)
    shuffled = mx.random_permutation(50).tolist()
    assert sorted(shuffled) == list(range(50)) != shuffled
    assert mx.random_permutation(0).tolist() == []


@pytest.mark.parametrize(("low", "dtype"), [(-2, "int8"), (2**30, "int32"), (-(2**60), "int64")])
def test_every_integer_of_a_range_is_as_likely(low, dtype):
    drawn = mx.random_randint(low, low + 4, (COUNT,), dtype, key=mx.random_key(0)).numpy()
    close(np.bincount(drawn - low) / COUNT, [0.25] * 4, 0.01)


def test_an_integer_range_must_be_filled_and_fit():
    with pytest.raises(ValueError, match="no int32 integer"):
        mx.random_randint(3, 3)
    with pytest.raises(OverflowError, match="999 does not fit"):
        mx.random_randint(0, 1000, dtype=mx.DTYPE_UINT8)


MANY = (40_000,)


@pytest.mark.parametrize(
    ("draw", "mean", "variance"),
    [
        (lambda: extra.random_gumbel(MANY), np.euler_gamma, np.pi**2 / 6),
        (lambda: extra.random_laplace(MANY, loc=1, scale=0.5), 1, 0.5),
        (lambda: extra.random_truncated_normal(0, 9, MANY), np.sqrt(2 / np.pi), 1 - 2 / np.pi),
        (lambda: mx.random_normal(mx.array([1.0, 2]), 0.5, (*MANY, 1)), [1, 2], [0.25, 0.25]),
        (lambda: mx.random_categorical(mx.log(mx.array([1, 3])), shape=MANY), 0.75, 3 / 16),
        (lambda: mx.random_categorical(mx.log(mx.array([1, 3])), 0, None, *MANY), 0.75, 3 / 16),
        (
            lambda: (
                extra.random_multivariate_normal(mx.ones(2), mx.array([[1, 0.5], [0.5, 1]]), MANY)
                @ mx.array([1.0, -1])
            ),
            0,
            1,
        ),
    ],
)
def test_the_moments_of_more_distributions(draw, mean, variance):
    with mx.random_stream(mx.random_key(0)):
        values = draw().numpy().astype(np.float64)
    np.testing.assert_allclose([values.mean(0), values.var(0)], [mean, variance], atol=0.04)


def test_an_array_is_shuffled_along_an_axis():
    key, values = mx.random_key(1), np.arange(20).reshape(2, 10)
    order = mx.random_permutation(10, key=key).numpy()
    assert mx.random_permutation(mx.array(values), 1, key=key).tolist() == values[:, order].tolist()


def test_each_probability_gets_its_own_draw():
    close(mx.random_bernoulli(mx.full((COUNT,), 0.2), key=mx.random_key(0)).mean(), 0.2, 0.01)


@pytest.mark.parametrize("bounds", [(2, 1), (6, 7), (-np.inf, -5), (np.nan, 1)])
def test_a_truncation_that_cannot_be_drawn_is_refused(bounds):
    with pytest.raises(ValueError, match="bounds must"):
        extra.random_truncated_normal(*bounds)


@pytest.mark.parametrize("dtype", [mx.DTYPE_FLOAT32, mx.DTYPE_BFLOAT16])
def test_an_open_tail_has_its_mean(dtype):
    drawn = extra.random_truncated_normal(4, np.inf, (COUNT,), dtype, key=mx.random_key(0))
    assert drawn.dtype is dtype
    density, mass = math.exp(-8) / math.sqrt(2 * math.pi), math.erfc(math.sqrt(8)) / 2
    close(drawn.numpy().mean(), density / mass, 0.01)


@pytest.mark.parametrize("cov", [[[1, 2], [2, 1]], [[-1, 0], [0, -1]], [[1, 0.5], [0, 1]]])
def test_a_matrix_that_is_no_covariance_is_refused(cov):
    with pytest.raises(ValueError, match="semidefinite"):
        extra.random_multivariate_normal(mx.zeros(2), mx.array(cov))


def test_a_covariance_may_be_singular():
    drawn = extra.random_multivariate_normal(mx.zeros(2), mx.ones((2, 2)), (5,))
    close(drawn[:, 0], drawn[:, 1], 0.01)
