"""MLX's memory counters and limits, all in bytes."""

import gc as collector
import operator
from typing import Any

from pymlxc.core.native import lib, query


def get_active_memory() -> int:
    """What live arrays hold."""
    return int(query("size_t", lib.mlx_get_active_memory))


def get_cache_memory() -> int:
    """What MLX keeps of freed arrays, to reuse."""
    return int(query("size_t", lib.mlx_get_cache_memory))


def get_peak_memory() -> int:
    """The most that has been active since `reset_peak_memory`."""
    return int(query("size_t", lib.mlx_get_peak_memory))


def reset_peak_memory() -> None:
    """Start measuring the peak afresh."""
    lib.mlx_reset_peak_memory()


def clear_cache() -> None:
    """Give the cached memory back to the system."""
    lib.mlx_clear_cache()


def _set_limit(function: Any, limit: int) -> int:
    if not 0 <= operator.index(limit) < 2**64:
        raise ValueError(f"a limit is a number of bytes, got {limit}")
    return int(query("size_t", function, limit))


def set_memory_limit(limit: int) -> int:
    """Make evaluation wait for running work above `limit`. Returns the previous limit."""
    return _set_limit(lib.mlx_set_memory_limit, limit)


def set_cache_limit(limit: int) -> int:
    """Bound the cache. Returns the previous limit."""
    return _set_limit(lib.mlx_set_cache_limit, limit)


def set_wired_limit(limit: int) -> int:
    """Keep up to `limit` resident, on Metal. Returns the previous limit."""
    return _set_limit(lib.mlx_set_wired_limit, limit)


def runtime_gc() -> None:
    """Run Python's cycle collector, which frees arrays that only cycles still hold."""
    collector.collect()


def gc() -> None:
    """The same as `runtime_gc`."""
    runtime_gc()
