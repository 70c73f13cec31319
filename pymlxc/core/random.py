"""Random numbers.

Every draw is a function of a key. Without one, it takes the next key of the current stream, which
is one for the whole process unless `random_stream` says otherwise.
"""

import contextlib
import contextvars
import dataclasses
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from pymlxc.core import host
from pymlxc.core.arrays import Array, live, ops
from pymlxc.core.dtype import DType, code
from pymlxc.core.native import ints
from pymlxc.core.shaping import checked_shape, normal_axis, unless_empty

_MASK = 2**64 - 1


def _mix(value: int) -> int:
    """The SplitMix64 output function, so that nearby seeds and counts give unrelated keys."""
    value = (value + 1) * 0x9E3779B97F4A7C15 & _MASK
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK
    return value ^ value >> 31


@dataclasses.dataclass(eq=False)
class _Stream:
    root: int | Array
    drawn: int = 0

    def next_key(self) -> Array:
        self.drawn += 1
        if isinstance(self.root, Array):
            return self.root ^ random_key(_mix(self.drawn))
        return random_key(_mix(self.root + self.drawn))


_process_stream = _Stream(int.from_bytes(os.urandom(8), "little"))
_stream = contextvars.ContextVar("random_stream", default=_process_stream)


def seed(value: int) -> None:
    """Make the following keyless draws, on all threads, a function of `value`."""
    _process_stream.root, _process_stream.drawn = _mix(operator.index(value)), 0


def random_key(seed: int) -> Array:
    """The key for a seed, as MLX makes it: two uint32."""
    return host.from_numpy(np.array(divmod(operator.index(seed) & _MASK, 2**32), np.uint32))


def random_split(key: Array, count: int = 2) -> list[Array]:
    """`count` independent keys from one."""
    return list(ops.mlx_random_split_num(checked_key(key), *checked_shape([count])))


def next_key() -> Array:
    return _stream.get().next_key()


@contextlib.contextmanager
def _drawing_from(stream: _Stream) -> Iterator[None]:
    token = _stream.set(stream)
    try:
        yield
    finally:
        _stream.reset(token)


def random_stream(key: Array) -> contextlib.AbstractContextManager[None]:
    """Within the block, keyless draws on this thread are a function of `key`, traced or not."""
    return _drawing_from(_Stream(checked_key(key).clone()))


@contextlib.contextmanager
def repeatable() -> Iterator[Callable[[], contextlib.AbstractContextManager[None]]]:
    """Yields a maker of blocks in which this block's draws come again."""
    current = _stream.get()
    start, own = dataclasses.replace(current), dataclasses.replace(current)
    with _drawing_from(own):
        yield lambda: _drawing_from(dataclasses.replace(start))
    current.drawn = max(current.drawn, own.drawn)


def checked_key(key: Array | None) -> Array:
    key = next_key() if key is None else live(key)
    if key.shape != (2,) or key.dtype is not DType.UINT32:
        raise ValueError(f"a key is two uint32 (see random_key), got {key.dtype} {key.shape}")
    return key


def drawn_shape(shape: Sequence[int], *parameters: Any) -> tuple[int, ...]:
    """`shape`, widened so that each element of a distribution's parameters gets its own draw."""
    return np.broadcast_shapes(checked_shape(shape), *map(np.shape, parameters))


def random_uniform(
    low: float = 0.0,
    high: float = 1.0,
    shape: Sequence[int] = (),
    dtype: DType = DType.FLOAT32,
    *,
    key: Array | None = None,
) -> Array:
    """Values drawn evenly from [low, high)."""
    bounds = host.array(float(low)), host.array(float(high))
    return ops.mlx_random_uniform(
        *bounds, *ints(checked_shape(shape)), code(dtype), checked_key(key)
    )


def random_normal(
    mean: float | Array = 0.0,
    stddev: float | Array = 1.0,
    shape: Sequence[int] = (),
    dtype: DType = DType.FLOAT32,
    *,
    key: Array | None = None,
) -> Array:
    """Values drawn from a normal distribution. Arrays of means and deviations broadcast."""
    if isinstance(mean, Array) or isinstance(stddev, Array):
        both = host.array(mean), host.array(stddev)
        dims = ints(drawn_shape(shape, *both))
        return ops.mlx_random_normal_broadcast(*dims, code(dtype), *both, checked_key(key))
    dims = ints(checked_shape(shape))
    return ops.mlx_random_normal(*dims, code(dtype), mean, stddev, checked_key(key))


def random_randint(
    low: int,
    high: int,
    shape: Sequence[int] = (),
    dtype: DType = DType.INT32,
    *,
    key: Array | None = None,
) -> Array:
    """Integers drawn evenly from [low, high)."""
    low, high = operator.index(low), operator.index(high)
    if low >= high or not DType.parse(dtype).is_integer:
        raise ValueError(f"there is no {dtype} integer from {low} up to {high}")
    host.check_fits(DType.parse(dtype), low, high - 1)
    # MLX's own draws a float32, which leaves out most integers above 2 ** 24.
    dims = checked_shape(shape)
    halves = ops.mlx_random_bits(*ints((2, *dims)), 4, checked_key(key)).astype(DType.UINT64)
    drawn = halves[0] << 32 | halves[1]
    if high - low <= _MASK:
        drawn %= high - low
    return (drawn + (low & _MASK)).astype(dtype)


def random_bernoulli(
    p: float | Array, shape: Sequence[int] = (), *, key: Array | None = None
) -> Array:
    """Booleans that are true with probability `p`. An array of probabilities broadcasts."""
    dims = drawn_shape(shape, p) if np.ndim(p) else shape
    return random_uniform(shape=dims, key=key) < p


def random_permutation(n: int | Array, axis: int = 0, *, key: Array | None = None) -> Array:
    """The numbers 0 to n - 1 in a random order, or an array shuffled along `axis`."""
    if isinstance(n, Array) and (n.ndim or not n.dtype.is_integer):
        shuffled = ops.mlx_random_permutation(n, normal_axis(axis, n.ndim), checked_key(key))
        return n.clone() if not n.size else shuffled
    normal_axis(axis, 1)
    return unless_empty(
        ops.mlx_random_permutation_arange(*checked_shape([operator.index(n)]), checked_key(key))
    )


def random_categorical(
    logprobs: Array,
    axis: int = -1,
    shape: Sequence[int] | None = None,
    num_samples: int | None = None,
    *,
    key: Array | None = None,
) -> Array:
    """A uint32 position on `axis`, drawn with probability `softmax(logprobs)`.

    For more draws, give either their `shape`, or `num_samples` for a new last axis.
    As in MLX, a row with NaN gives an arbitrary position and no error, since the draw is lazy.
    """
    given, key = (logprobs, normal_axis(axis, live(logprobs).ndim)), checked_key(key)
    if shape is not None and num_samples is not None:
        raise ValueError("give shape or num_samples, not both")
    if shape is not None:
        drawn = ops.mlx_random_categorical_shape(*given, *ints(checked_shape(shape)), key)
    elif num_samples is not None:
        drawn = ops.mlx_random_categorical_num_samples(*given, *checked_shape([num_samples]), key)
    else:
        drawn = ops.mlx_random_categorical(*given, key)
    return unless_empty(drawn)
