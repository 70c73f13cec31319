"""Caches of attention keys and values, each [B, H, L, D], for decoding a token at a time."""

import copy
import operator
import weakref
from typing import Any, Protocol, TypeVar, runtime_checkable

from pymlxc import core as mx
from pymlxc.core import Array
from pymlxc.core.arrays import live

_BLOCK = 256
_TIME = 2
_Self = TypeVar("_Self", bound="_Buffers")


@runtime_checkable
class Cache(Protocol):
    """What a decoder layer needs of a cache."""

    def update(self, k: Array, v: Array, seq_len: int) -> tuple[Array, Array]:
        """Add `seq_len` positions, and return the keys and values that they attend to."""

    def offset(self) -> int:
        """How many positions have been added."""

    def len(self) -> int:
        """How many positions are held."""

    def state(self) -> list[Array]:
        """The key and value buffers, or nothing before the first update."""

    def reset(self) -> None:
        """Forget everything, and free the arrays that `state` gave out."""

    def detach(self) -> None:
        """Evaluate the buffers, which cuts them from the graph that filled them."""


class _Buffers:
    """Key and value buffers whose `_held` positions from `_start` are the latest of `_offset`."""

    _start = 0

    def __init__(self) -> None:
        self._lent: list[weakref.ref[Array]] = []
        self.reset()

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_lent": []}

    def offset(self) -> int:
        return self._offset

    def len(self) -> int:
        return self._held

    def state(self) -> list[Array]:
        arrays = [buffer.clone() for buffer in self._buffers]
        self._lent = [*(ref for ref in self._lent if ref() is not None), *map(weakref.ref, arrays)]
        return arrays

    def reset(self) -> None:
        mx.free(*(ref() for ref in self._lent))
        self._buffers: list[Array] = []
        self._offset = self._held = self._start = 0

    def detach(self) -> None:
        mx.detach(*self._buffers)

    def contents(self) -> tuple[Array, Array]:
        """The held keys and values, in time order."""
        if not self._buffers:
            raise ValueError("the cache is empty")
        ends = self._start, self._start + self._held
        keys, values = (mx.slice_axis(buffer, _TIME, *ends) for buffer in self._buffers)
        return keys, values

    def restore(self, k: Array, v: Array, offset: int) -> None:
        """Hold `k` and `v` as the latest of `offset` positions."""
        _check_pair(k, v, live(k).dim(_TIME))
        if k.dim(_TIME) < self._needed(offset) or k.dim(_TIME) > offset:
            raise ValueError(f"{k.dim(_TIME)} positions cannot restore a cache at offset {offset}")
        self._offset, self._held = offset, min(k.dim(_TIME), self._capacity(offset))
        self._buffers, self._start = [_latest(array, self._held) for array in (k, v)], 0

    def trim(self, count: int) -> None:
        """Forget the latest `count` positions."""
        if not 0 <= count <= self._held or self._held - count < self._needed(self._offset - count):
            raise ValueError(
                f"cannot rewind {count} positions: the cache holds only the last {self._held} "
                f"of {self._offset}"
            )
        self._offset -= count
        self._held -= count

    def select(self, rows: Array | list[int]) -> None:
        """Keep, reorder or repeat batch rows."""
        self._buffers = [mx.take(buffer, rows, 0) for buffer in self._buffers]

    def copy(self: _Self) -> _Self:
        """An independent cache with the same contents."""
        twin = copy.copy(self)
        twin._buffers = [buffer.clone() for buffer in self._buffers]
        return twin

    def _room(self) -> tuple[list[Array], int, int]:
        """For a kernel that writes the next position itself, and then calls `_filled`.

        Returns the buffers, the place in them to write, and how many positions that one sees.
        """
        if self._start + self._held == self._buffers[0].shape[_TIME]:
            spare = [(0, 0), (0, 0), (0, _BLOCK), (0, 0)]
            self._buffers, self._start = [mx.pad(held, spare) for held in self.contents()], 0
        return self._buffers, self._start + self._held, self._needed(self._offset) + 1

    def _filled(self, buffers: list[Array]) -> None:
        end, offset = self._start + self._held + 1, self._offset + 1
        held = min(self._held + 1, self._capacity(offset))
        self._buffers, self._start, self._held, self._offset = buffers, end - held, held, offset

    def _capacity(self, offset: int) -> int:
        return offset

    def _needed(self, offset: int) -> int:
        """How many earlier positions the next one attends to."""
        return offset

    def _check(self, k: Array, v: Array, seq_len: int) -> None:
        _check_pair(k, v, seq_len)
        for new, held in zip((k.shape, v.shape), (b.shape for b in self._buffers), strict=False):
            if new[:_TIME] != held[:_TIME] or new[-1] != held[-1]:
                raise ValueError(f"an update of shape {new} does not fit a cache of shape {held}")


def _check_pair(k: Array, v: Array, seq_len: int) -> None:
    keys, values = live(k).shape, live(v).shape
    if len(keys) != 4 or values[:-1] != keys[:-1] or keys[_TIME] != seq_len:
        raise ValueError(f"keys and values must be [B, H, {seq_len}, D], got {keys} and {values}")


def _latest(array: Array, count: int) -> Array:
    return mx.slice_axis(array, _TIME, array.dim(_TIME) - count, array.dim(_TIME))


class KVCache(_Buffers):
    """Keeps every position, in buffers that grow in blocks of 256."""

    def update(self, k: Array, v: Array, seq_len: int) -> tuple[Array, Array]:
        """Add `seq_len` positions, and return all the keys and values."""
        self._check(k, v, seq_len)
        start, end = self._offset, self._offset + seq_len
        if self._buffers and end <= self._buffers[0].dim(_TIME):
            self._buffers = [
                mx.slice_update_inplace(
                    old, new, (0, 0, start, 0), (*new.shape[:2], end, new.dim(3))
                )
                for old, new in zip(self._buffers, (k, v), strict=True)
            ]
            self._offset = self._held = end
            return self.contents()
        if start:
            pairs = zip(self.contents(), (k, v), strict=True)
            k, v = (mx.concatenate(pair, _TIME) for pair in pairs)
        # The padding is lazy, so a training pass that never reads the cache again never makes it.
        spare = [(0, 0), (0, 0), (0, -end % _BLOCK), (0, 0)]
        self._buffers = [mx.pad(k, spare), mx.pad(v, spare)]
        self._offset = self._held = end
        return k, v


class RotatingKVCache(_Buffers):
    """Keeps the latest `max_size` positions, for sliding-window attention."""

    def __init__(self, max_size: int) -> None:
        if operator.index(max_size) < 1:
            raise ValueError(f"a rotating cache must hold at least 1 position, got {max_size}")
        self.max_size = max_size
        super().__init__()

    def update(self, k: Array, v: Array, seq_len: int) -> tuple[Array, Array]:
        """Add `seq_len` positions, and return them after up to `max_size - 1` earlier ones."""
        self._check(k, v, seq_len)
        if earlier := self._needed(self._offset):
            pairs = zip(self.contents(), (k, v), strict=True)
            k, v = (mx.concatenate([_latest(old, earlier), new], _TIME) for old, new in pairs)
        self._offset += seq_len
        self._held = min(earlier + seq_len, self.max_size)
        self._buffers, self._start = [_latest(k, self._held), _latest(v, self._held)], 0
        return k, v

    def state(self) -> list[Array]:
        if self._buffers and self._buffers[0].dim(_TIME) > self._held:
            self._buffers, self._start = list(self.contents()), 0
        return super().state()

    def _capacity(self, offset: int) -> int:
        return self.max_size

    def _needed(self, offset: int) -> int:
        return min(offset, self.max_size - 1)


def is_writable(cache: Any) -> bool:
    """Whether a kernel may use its `_room`. A subclass may do more in `update`."""
    return type(cache) in (KVCache, RotatingKVCache) and bool(cache._buffers)


def new_kv_cache() -> KVCache:
    """An empty cache that keeps every position."""
    return KVCache()


def new_rotating_kv_cache(max_size: int) -> RotatingKVCache:
    """An empty cache that keeps the latest `max_size` positions."""
    return RotatingKVCache(max_size)
