"""A recorded function against the same function run op by op."""

import numpy as np
import pytest

from pymlxc import core as mx
from pymlxc.core.kernels import cuda
from pymlxc.core.kernels.cuda_replay import Replays
from support.arrays import close, rand
from support.backends import choose

pytestmark = pytest.mark.skipif(not cuda.is_running(), reason="there is no CUDA GPU")
WIDTH = 256


def layers(weight, count=6):
    def function(arrays):
        x, other = arrays
        for _ in range(count):
            left, right = mx.split(x @ weight, 2, axis=-1)
            x = mx.tanh(mx.concatenate([right, left], -1) + other)
        return [x.sum(), x, x.T[1:, ::2], arrays[1], weight]

    return function


@pytest.fixture(autouse=True)
def cache_limit():
    limit = mx.set_cache_limit(0)
    yield
    mx.set_cache_limit(limit)


def inputs(rows, seed=0):
    return [rand(rows, WIDTH, seed=seed), rand(WIDTH, rows, seed=seed + 1).T]


@pytest.fixture
def weight():
    mx.eval(made := rand(WIDTH, WIDTH, seed=9) * 0.1)
    return made


def test_shapes_take_turns_in_one_block_and_earlier_results_stay(weight):
    replays, function = Replays(), layers(weight)
    calls = [inputs(rows, seed) for seed, rows in enumerate([64, 2, 64, 512, 64, 2, 512, 96])]
    found = [replays.run(function, arrays) for arrays in calls]
    assert replays.memory > 512 * WIDTH * 4
    for arrays, results in zip(calls, found, strict=True):
        close(results, function(arrays), 1e-5)


def test_python_runs_once_for_a_shape(weight):
    replays, traced = Replays(), []

    def function(arrays):
        traced.append(arrays[0].shape)
        return layers(weight)(arrays)

    for rows in (64, 32, 64, 32):
        replays.run(function, inputs(rows))
    assert traced == [(64, WIDTH), (32, WIDTH)]


def test_memory_is_reused_along_the_way_and_given_back(weight):
    arrays, sizes = inputs(4096), []
    mx.eval(*arrays)
    mx.synchronize()
    before = mx.get_active_memory()
    for count in (2, 40):
        replays = Replays()
        mx.eval(*replays.run(layers(weight, count), arrays))
        sizes.append(replays.memory)
    del replays
    mx.synchronize()
    assert sizes[1] < 1.5 * sizes[0]
    assert mx.get_active_memory() == before


def test_an_array_that_is_given_twice_or_captured_is_still_an_input(weight):
    replays, function = Replays(), layers(weight)
    replays.run(function, [weight, weight])
    close(replays.run(function, inputs(WIDTH)), function(inputs(WIDTH)), 1e-5)


def test_reading_a_constant_on_the_host_moves_it_and_does_no_harm(weight):
    replays, function = Replays(), layers(weight)
    wanted = [each.numpy().copy() for each in replays.run(function, inputs(64))]
    weight.numpy()
    mx.clear_cache()
    mx.eval(*[mx.full((WIDTH, WIDTH), np.nan) for _ in range(8)])
    for found, same in zip(replays.run(function, inputs(64)), wanted, strict=True):
        np.testing.assert_array_equal(found.numpy(), same)


def test_random_draws_follow_the_key():
    def function(arrays):
        with mx.random_stream(arrays[0]):
            return [mx.random_normal(0, 1, (128, 128))]

    replays = Replays()
    for seed in (1, 2):
        key = [mx.random_key(seed)]
        close(replays.run(function, key), function(key), 1e-6)


def test_work_on_the_cpu_and_large_inputs_are_not_recorded(weight, monkeypatch):
    def partly_on_the_cpu(arrays):
        with mx.using_device("cpu"):
            doubled = arrays[0] * 2
        return [doubled + 1]

    replays, arrays = Replays(), inputs(64)
    close(replays.run(partly_on_the_cpu, arrays), [arrays[0] * 2 + 1], 1e-6)
    choose(monkeypatch, replay_bytes=1000)
    close(replays.run(layers(weight), arrays), layers(weight)(arrays), 1e-6)
    assert replays.memory == 0
