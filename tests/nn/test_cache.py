"""KV caches against a plain list of positions."""

import numpy as np
import pytest
from hypothesis import given, strategies as st

from pymlxc import core as mx, nn
from support.arrays import close, gradient
from support.strategies import seeded


def positions(start, end):
    """Keys [2, 1, L, 1] that hold their position, negated in the second row, and wider values."""
    keys = np.arange(start, end, dtype=np.float32).reshape(1, 1, -1, 1) * [[[[1]]], [[[-1]]]]
    return [mx.array(array, "float32") for array in (keys, keys.repeat(2, -1) + 0.5)]


def feed(cache, count):
    return list(cache.update(*positions(cache.offset(), cache.offset() + count), count))


@seeded(40)
@given(st.lists(st.sampled_from([1, 1, 3, 255, 256, 300, -1, -3]), max_size=6))
def test_a_cache_grows_and_rewinds(changes):
    cache, length = nn.new_kv_cache(), 3
    feed(cache, 3)
    for change in changes:
        if change > 0:
            close(feed(cache, change), positions(0, length + change), 0)
        else:
            cache.trim(-(change := max(change, -length)))
        length += change
        assert cache.offset() == cache.len() == length
        close(list(cache.contents()), positions(0, length), 0)


@seeded(40)
@given(st.integers(1, 5), st.lists(st.integers(1, 7), min_size=1, max_size=6))
def test_a_rotating_cache_returns_its_window_in_time_order(window, counts):
    cache = nn.new_rotating_kv_cache(window)
    for count in counts:
        start = cache.offset()
        close(feed(cache, count), positions(max(0, start - window + 1), start + count), 0)
        assert cache.len() == min(window, start + count)


@pytest.fixture(
    params=[nn.new_kv_cache, lambda: nn.new_rotating_kv_cache(4)], ids=["all", "window"]
)
def new_cache(request):
    return request.param


def test_copies_and_restored_caches_go_on_independently(new_cache):
    cache, restored = new_cache(), new_cache()
    assert isinstance(cache, nn.Cache)
    feed(cache, 10)
    cache.detach()
    twin = cache.copy()
    restored.restore(*cache.contents(), 10)
    expected = feed(cache, 3)
    close([feed(twin, 3), feed(restored, 3)], [expected, expected], 0)
    twin.select([1, 1, 0])
    close(twin.contents()[0], cache.contents()[0][[1, 1, 0]], 0)
    cache.reset()
    assert (cache.state(), cache.offset(), len(twin.state())) == ([], 0, 2)


def test_a_refused_change_leaves_the_cache_as_it_was(new_cache):
    cache = new_cache()
    feed(cache, 10)
    before, (keys, values) = list(cache.contents()), positions(0, 2)
    for change, message in [
        (lambda: cache.update(keys, values, 3), "must be"),
        (lambda: cache.update(keys[:1], values[:1], 2), "does not fit"),
        (lambda: cache.restore(keys, values, 9), "cannot restore"),
        (lambda: cache.trim(11), "cannot rewind"),
    ]:
        with pytest.raises(ValueError, match=message):
            change()
        close(list(cache.contents()), before, 0)


def test_rewinding_beyond_the_window_raises():
    cache = nn.new_rotating_kv_cache(4)
    feed(cache, 10)
    with pytest.raises(ValueError, match="only the last 4 of 10"):
        cache.trim(2)


def test_the_caller_may_free_what_it_gave_and_got(new_cache):
    cache = new_cache()
    for start in range(3):
        given = positions(start, start + 1)
        mx.free(*given, *cache.update(*given, 1), *cache.state())
    close(list(cache.contents()), positions(0, 3), 0)


def test_gradients_flow_through_earlier_updates(new_cache):
    def total(x):
        cache = new_cache()
        return sum(cache.update(x, x, 1)[0].sum() for _ in range(3))

    close(gradient(total, mx.ones((1, 1, 1, 1))), [[[[[6]]]]])
