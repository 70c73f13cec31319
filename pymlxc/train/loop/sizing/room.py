"""The memory that a run may use: what the device has, and what a limit leaves."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from pymlxc import core as mx
from pymlxc.common.host_memory import host_room, resident_memory
from pymlxc.common.sizes import size_in_bytes, size_text
from pymlxc.core import device
from pymlxc.train.loop.memory import Setter, limited

# What a process gains in its first steps beside arrays: graphs, threads' buffers, the heap's gaps.
_GROWTH = 48 << 20
# Of a limit, the share for MLX's cache on a CPU, and that left for the differences between steps.
_CACHE_SHARE, _MARGIN = 0.02, 0.03


class Room(NamedTuple):
    """Bytes for arrays, counting those that exist. Past `free` work is slow or at risk."""

    free: int
    most: int  # Past this it cannot go on.
    beside: int = 0  # what the process holds beside arrays, if they share its memory
    limit: int = 0  # the user's, if that is what sets `free`
    raises: bool = False  # whether the system refuses too much, and does not end the process

    def counted(self, peak: int) -> int:
        """The least memory limit under which arrays may reach `peak`."""
        return round((peak + self.beside) / self.usable_share)

    def needed(self, peak: int) -> int:
        """What to set beside `available` for arrays that reach `peak`."""
        return self.counted(peak) if self.limit else peak + self.beside

    @property
    def usable_share(self) -> float:
        """The share of a memory limit that is left after the cache and the margin."""
        return 1 - (_MARGIN + (_CACHE_SHARE if self.beside else 0))

    @property
    def available(self) -> int:
        return self.limit or self.free + self.beside

    def __str__(self) -> str:
        size = size_text(self.available)
        return f"the memory limit is {size}" if self.limit else f"{size} is available"


def find_room(limit: int = 0, on_host: int = 0) -> Room:
    """That of the default device, now. The run will also keep `on_host` bytes outside MLX."""
    held = mx.get_active_memory() + mx.get_cache_memory()
    if mx.default_device() == mx.DEVICE_CPU:
        coming = on_host + _GROWTH
        free, most = (held + more - coming for more in host_room())
        room = Room(free, most, max(resident_memory() - held, 0) + coming)
    elif working_set := (info := device.get_device_info()).max_recommended_working_set_size:
        # Metal can go past that, and macOS then swaps, as it does for a CPU.
        room = Room(working_set, 2 * max(info.memory_size, working_set))
    else:
        # Other programs may hold part of the card, and so do CUDA's own libraries.
        left = device.free_device_memory()
        free = held + left if left else info.memory_size or 2**62
        room = Room(free, free, raises=True)
    allowed = round(limit * room.usable_share) - room.beside
    if limit and allowed <= room.free:
        return room._replace(free=allowed, most=allowed, limit=limit)
    return room


@contextmanager
def held_to(size: float | str) -> Iterator[None]:
    """Keep MLX's cache, and the work that it queues, within a memory limit. 0 is the card's."""
    with ExitStack() as stack:

        def lower(setter: Setter, most: int) -> None:
            stack.enter_context(limited(setter, most, or_lower=True))

        if limit := size_in_bytes(size):
            room = find_room(limit)
            # Past this, MLX waits for the work that it has queued, and a GPU empties its cache.
            lower(mx.set_memory_limit, max(room.free, 0))
            if room.beside:
                lower(mx.set_cache_limit, round(limit * _CACHE_SHARE))
        elif device.free_device_memory():
            # MLX goes by the card's whole size, and would keep its cache until an allocation fails.
            lower(mx.set_memory_limit, round(find_room().free * (1 - _MARGIN)))
        yield
