"""The cache in which a runner with its own callbacks keeps the teacher's logits."""

import hashlib
import json
from typing import Protocol, runtime_checkable

import numpy as np

from pymlxc.api.batches import SFTBatch
from pymlxc.api.distill.batch_loss import DistillLogits
from pymlxc.common.array_store import ArrayStore
from pymlxc.core import Array
from pymlxc.train.methods.distill.settings import DistillSettings

DEFAULT_CACHE_BYTES = DistillSettings.teacher_cache_bytes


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
