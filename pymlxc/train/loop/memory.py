"""Bounds the buffers that MLX keeps for reuse, and reports its memory."""

import itertools
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pymlxc import core as mx
from pymlxc.core.kernels.cpu import keep_pages

# Batches of new lengths need buffers of new sizes, so MLX's cache would grow without end.
# A CPU allocates cheaply. A GPU does not, and needs room for a whole step's buffers.
_CPU_CACHE_BYTES = 128 << 20
_GPU_CACHE_BYTES = 8 << 30

#: Sets one of the process's limits, and returns the earlier value.
Setter = Callable[[int], int]
# For each limit, what each open block would restore, in the order in which they began.
_earlier: defaultdict[Setter, dict[object, int]] = defaultdict(dict)
_lock = threading.Lock()


@contextmanager
def limited(setter: Setter, most: int, or_lower: bool = False) -> Iterator[int]:
    """Set a limit for a block, which is given the earlier one. `or_lower` keeps a lower one.

    Blocks on several threads may end in any order, and the last restores what the first found.
    """
    block = object()
    with _lock:
        blocks = _earlier[setter]
        blocks[block] = previous = setter(most)
        if or_lower:
            setter(min(most, previous))
    try:
        yield previous
    finally:
        with _lock:
            successor = dict(itertools.pairwise(blocks)).get(block)
            if successor is None:
                setter(blocks.pop(block))
            else:
                blocks[successor] = blocks.pop(block)


@contextmanager
def bounded_cache(limit: int, on_gpu: bool) -> Iterator[None]:
    """Hold the cache to `limit` bytes. 0 takes the device's default, or a lower limit in force."""
    default = _GPU_CACHE_BYTES if on_gpu else _CPU_CACHE_BYTES
    with (
        limited(mx.set_cache_limit, limit or default, or_lower=not limit),
        # The CPU's kernels reuse memory at any size, so they never keep more than a step needed.
        limited(keep_pages, 0 if on_gpu else limit or sys.maxsize),
    ):
        yield


def memory_figures() -> dict[str, int]:
    """Bytes in live arrays, in the cache, and in live arrays at their peak."""
    return {
        "active_memory": mx.get_active_memory(),
        "cache_memory": mx.get_cache_memory(),
        "peak_memory": mx.get_peak_memory(),
    }
