"""Bounds the buffers that MLX keeps for reuse, and reports its memory."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from pymlxc import core as mx
from pymlxc.core.kernels.cpu import keep_pages

# Batches of new lengths need buffers of new sizes, so MLX's cache would grow without end.
# A CPU allocates cheaply. A GPU does not, and needs room for a whole step's buffers.
_CPU_CACHE_BYTES = 128 << 20
_GPU_CACHE_BYTES = 8 << 30


@contextmanager
def bounded_cache(limit: int, on_gpu: bool) -> Iterator[None]:
    """Hold the cache to `limit` bytes. 0 takes the device's default, or a lower limit in force."""
    default = _GPU_CACHE_BYTES if on_gpu else _CPU_CACHE_BYTES
    previous = mx.set_cache_limit(default)
    mx.set_cache_limit(limit or min(default, previous))
    # The CPU's kernels reuse memory at any size, so they never keep more than a step needed.
    kept = keep_pages(0 if on_gpu else limit or sys.maxsize)
    try:
        yield
    finally:
        keep_pages(kept)
        mx.set_cache_limit(previous)


def memory_figures() -> dict[str, int]:
    """Bytes in live arrays, in the cache, and in live arrays at their peak."""
    return {
        "active_memory": mx.get_active_memory(),
        "cache_memory": mx.get_cache_memory(),
        "peak_memory": mx.get_peak_memory(),
    }
