"""A cache of host arrays, bounded in bytes."""

import threading
from collections.abc import Hashable
from typing import Any

from numpy.typing import NDArray

from pymlxc.common.checks import check_count

Arrays = tuple[NDArray[Any], ...]


class ArrayStore:
    """Host arrays by key. Once it is full it takes no more and evicts nothing.

    Every epoch reads every entry once, so evicting the oldest would leave none to be hit.
    """

    def __init__(self, max_bytes: int) -> None:
        check_count("max_bytes", max_bytes)
        self.max_bytes = max_bytes
        self.num_bytes = 0
        self._entries: dict[Hashable, Arrays] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Arrays | None:
        return self._entries.get(key)

    def put(self, key: Hashable, arrays: Arrays) -> None:
        with self._lock:
            self.num_bytes -= _size(self._entries.pop(key, ()))
            if self.num_bytes + _size(arrays) <= self.max_bytes:
                self._entries[key] = arrays
                self.num_bytes += _size(arrays)


def _size(arrays: Arrays) -> int:
    return sum(array.nbytes for array in arrays)
