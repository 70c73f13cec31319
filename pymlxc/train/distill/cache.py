"""Caches of what the teacher said, bounded in bytes."""

import hashlib
import json
import threading
from collections.abc import Hashable
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from pymlxc.common.checks import check_count
from pymlxc.core import Array
from pymlxc.train.data.batches import SFTBatch
from pymlxc.train.distill.batch_loss import DistillLogits
from pymlxc.train.distill.config import DEFAULT_CACHE_BYTES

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


@runtime_checkable
class DistillTeacherLogitCache(Protocol):
    """Where a runner with its own callbacks keeps the teacher's logits between epochs."""

    def get_teacher_logits(self, key: str) -> tuple[DistillLogits, bool]:
        """The logits under `key` and True, or anything and False."""

    def put_teacher_logits(self, key: str, logits: DistillLogits) -> None:
        """Offer the logits of the batch that has this key."""


class MemoryDistillLogitCache:
    """Holds copies of logits, up to `max_bytes`. Lists come back as lists, arrays as NumPy's."""

    def __init__(self, max_bytes: int = DEFAULT_CACHE_BYTES) -> None:
        self._store = ArrayStore(max_bytes)

    @property
    def num_bytes(self) -> int:
        """The size of what is held."""
        return self._store.num_bytes

    def get_teacher_logits(self, key: str) -> tuple[DistillLogits, bool]:
        """A copy of the logits under `key` and True, or an empty list and False."""
        held = self._store.get(key)
        if held is None:
            return [], False
        if len(held) == 1 and held[0].ndim == 3:
            return held[0].copy(), True
        return [row.tolist() for row in held], True

    def put_teacher_logits(self, key: str, logits: DistillLogits) -> None:
        """Keep a copy of the logits, if there is room."""
        if isinstance(logits, Array | np.ndarray):
            self._store.put(key, (np.asarray(logits).copy(),))
        else:
            self._store.put(key, tuple(np.asarray(row).copy() for row in logits))


def new_memory_distill_logit_cache(max_bytes: int = DEFAULT_CACHE_BYTES) -> MemoryDistillLogitCache:
    """An empty cache."""
    return MemoryDistillLogitCache(max_bytes)


def distill_batch_cache_key(batch: SFTBatch) -> str:
    """The SHA-256 that go-mlx gives the batch's tokens, targets and mask."""
    # Go writes the float 1 as "1", and an absent list as null.
    mask = [[int(w) if w == int(w) else float(w) for w in row] for row in batch.batch.loss_mask]
    payload = {
        "tokens": [list(map(int, row)) for row in batch.batch.tokens] or None,
        "targets": [list(map(int, row)) for row in batch.targets] or None,
        "mask": mask or None,
    }
    if batch.segments:
        payload["segments"] = [list(row) for row in batch.segments]
    return hashlib.sha256(json.dumps(payload, separators=(",", ":")).encode()).hexdigest()
