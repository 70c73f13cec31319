"""Dropout's draws, which for a part of a batch are those that its tokens get in the whole."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence

import numpy as np

from pymlxc.core import host
from pymlxc.core.arrays import Array
from pymlxc.core.dtype import DType
from pymlxc.core.elementwise import where
from pymlxc.core.random import next_key, random_bernoulli
from pymlxc.core.shaping import concatenate

_places = contextvars.ContextVar[Array | None]("places", default=None)
_TURNS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = 0x1BD11BDA


@contextlib.contextmanager
def drawn_at(places: Array | None) -> Iterator[None]:
    """`places` is uint32 [1 + T]: how many tokens the whole has, and where each of ours lies."""
    token = _places.set(places)
    try:
        yield
    finally:
        _places.reset(token)


def dropout_key() -> Array:
    """For a kernel: the next key, followed by any places."""
    places = _places.get()
    return next_key() if places is None else concatenate([next_key(), places])


def kept(keep: float, shape: Sequence[int]) -> Array:
    """Booleans [..., width] that are true with probability `keep`."""
    if (places := _places.get()) is None:
        return random_bernoulli(keep, shape)
    # MLX's draw i gives element i of each half. Of an odd count, the first half has the middle.
    width = shape[-1]
    count = places[0] * width
    half = (count + 1) >> 1
    index = places[1:, None] * width + host.from_numpy(np.arange(width, dtype=np.uint32))
    is_first = index < half
    low = where(is_first, index, index - half)
    first, second = _threefry(next_key(), low, where(low + half < count, low + half, 0))
    bits = where(is_first, first, second)
    return (bits.astype(DType.FLOAT32) * 2.0**-32 < keep).reshape(*shape)


def _threefry(key: Array, a: Array, b: Array) -> tuple[Array, Array]:
    """Threefry-2x32 with 20 rounds (Salmon and others, 2011), which is MLX's generator."""
    keys = key[0], key[1], key[0] ^ key[1] ^ _PARITY
    a, b = a + keys[0], b + keys[1]
    for number in range(1, 21):
        turn, (injection, left) = _TURNS[(number - 1) % 8], divmod(number, 4)
        a = a + b
        b = (b << turn | b >> (32 - turn)) ^ a
        if not left:
            a, b = a + keys[injection % 3], b + (keys[(injection + 1) % 3] + injection)
    return a, b
