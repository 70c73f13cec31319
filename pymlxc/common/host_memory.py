"""How much of the computer's memory this process holds, and how much more it can get."""

import os
import re
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from pymlxc.common.containers import groups_of, system_text

# By the version of control groups: the files of limit and use, and the caches.
_GROUPS_V1 = (
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ["total_active_file", "total_inactive_file"],
)
_GROUPS_V2 = (
    "memory.max",
    "memory.current",
    ["active_file", "inactive_file", "slab_reclaimable"],
)
_ZFS_FIGURES = "proc/spl/kstat/zfs/arcstats"


class HostRoom(NamedTuple):
    """Bytes that the process can still take: `free` without swapping, and `most` with it."""

    free: int
    most: int


def resident_memory() -> int:
    """The bytes that the process holds. macOS tells only the most that it has held."""
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return _figures("proc/self/status").get("VmRSS", 0)


def host_room() -> HostRoom:
    """The least of what the computer, a container and `ulimit` leave."""
    machine, status = _figures("proc/meminfo"), _figures("proc/self/status")
    if "MemAvailable" not in machine:  # macOS, whose swap grows as it is needed
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return HostRoom(total - resident_memory(), 2 * total)
    free = min([machine["MemAvailable"] + _zfs_cache(), *_group_room()])
    left = [
        limit - status.get(used, 0)
        for kind, used in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData"))
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY
    ]
    return HostRoom(min([free, *left]), min([free + machine.get("SwapFree", 0), *left]))


def _zfs_cache() -> int:
    """What ZFS gives back on demand. It may be most of the memory, and is not in MemAvailable."""
    sizes = dict(re.findall(r"^(size|c_min) +\d+ +(\d+)$", system_text(_ZFS_FIGURES), re.M))
    return max(int(sizes.get("size", 0)) - int(sizes.get("c_min", 0)), 0)


def _group_room() -> Iterator[int]:
    """What each control group around the process leaves. Its caches can be taken back."""
    for version, folder in groups_of("memory"):
        limit, used, caches = _GROUPS_V1 if version == 1 else _GROUPS_V2
        with suppress(ValueError):  # There is no such group, or its limit is "max".
            room = int(system_text(f"{folder}/{limit}")) - int(system_text(f"{folder}/{used}"))
            pages = _figures(f"{folder}/memory.stat")
            yield room + sum(pages.get(cache, 0) for cache in caches)


def _figures(name: str) -> dict[str, int]:
    lines = re.findall(r"^(\w+):?\s+(\d+)( kB)?$", system_text(name), re.M)
    return {key: int(number) * (1024 if unit else 1) for key, number, unit in lines}
