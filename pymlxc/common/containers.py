"""Linux's control groups, by which a container limits the process."""

import math
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_ROOT = Path("/")


def system_text(name: str) -> str:
    """A file under /proc or /sys, or nothing if this system lacks it."""
    try:
        return (_ROOT / name).read_text(errors="replace")
    except OSError:
        return ""


def groups_of(controller: str) -> Iterator[tuple[int, str]]:
    """The version and the folder of each group around the process that may have this controller."""
    for controllers, own in re.findall(r"^\d+:(.*?):/(.*)$", system_text("proc/self/cgroup"), re.M):
        if controllers and controller not in controllers.split(","):
            continue
        version, mount = (1, controller) if controllers else (2, "")
        # A container sees its own group at the top, whatever its path is.
        for group in (PurePosixPath(own), *PurePosixPath(own).parents):
            yield version, f"sys/fs/cgroup/{mount}/{group}"


def cpu_quota() -> int:
    """How many CPUs' time the process may take, rounded up, or 0 for no limit.

    More threads than that would use it up early in each period, and then all be stopped.
    """
    quotas = []
    for version, folder in groups_of("cpu"):
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if version == 1 else ("cpu.max",)
        text = "".join(system_text(f"{folder}/{name}") for name in names)
        if times := re.match(r"(\d+)\s+(\d+)", text):  # No limit is "max", or -1.
            quotas.append(math.ceil(int(times[1]) / int(times[2])))
    return min(quotas, default=0)
