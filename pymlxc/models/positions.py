"""The rotary positions of a decoder's layers."""

from collections.abc import Callable

import numpy as np

from pymlxc import core as mx
from pymlxc.core import Array
from pymlxc.nn.rotary import Rotary
from pymlxc.packs.config import DecoderConfig

Rotate = Callable[[Array], Array]
Long = bool | Array  # whether all rows are long, or [B, L or 1]: whether each token's is


class Positions:
    """Under `longrope`, a row of more than `switch` positions turns at other rates throughout."""

    def __init__(self, config: DecoderConfig, context_limit: int) -> None:
        kinds = [(layer.rope, layer.head_dim) for layer in config.layers]
        distinct = list(dict.fromkeys(kinds))
        self._of_layer = [distinct.index(kind) for kind in kinds]
        self._long = [
            Rotary(rope.for_long_rows().inverse_frequencies(size), rope.magnitude)
            for rope, size in distinct
        ]
        self._short = [Rotary(r.inverse_frequencies(size), r.magnitude) for r, size in distinct]
        self.switch = max(r.original_length if r.factors != r.long_factors else 0 for r, _ in kinds)
        if context_limit > self.switch:
            self._short, self.switch = self._long, 0

    def rotations(self, offset: int, length: int, long: Long) -> list[Rotate]:
        """What rotates each layer's [B, H, length, D] from position `offset` on."""
        turns: list[Rotate]
        if isinstance(long, bool):
            turns = [each.at(offset, length) for each in (self._long if long else self._short)]
        else:
            turns = [
                _either(long, far.at(offset, length), near.at(offset, length))
                for far, near in zip(self._long, self._short, strict=True)
            ]
        return [turns[kind] for kind in self._of_layer]

    def long_at(self, end: int, earlier_end: int, first: Array | None) -> Long:
        """The rows that are long if they reach `end`. A cache was filled for `earlier_end`."""
        if not self.switch or end <= self.switch:
            return False
        starts = np.zeros((1, 1), np.int32) if first is None else first.numpy()[:, :1]
        long = end - starts > self.switch
        if earlier_end and (long != (earlier_end - starts > self.switch)).any():
            raise ValueError(
                f"this model changes its rotary positions in rows of more than {self.switch:,} "
                "tokens, which a cache cannot follow; to use the long form throughout, load it "
                f"with a context_length above {self.switch:,} (--context-length)"
            )
        return True if long.all() else mx.from_numpy(long)

    def long_in_batch(self, tokens: Array, first: Array | None, scored: Array) -> Long:
        """The rows of a `TokenBatch` that are long, counting to their last target."""
        rows, length = tokens.shape
        if not self.switch or length < self.switch:
            return False
        starts = mx.arange(0, rows * length, length).reshape(rows, 1)
        starts = mx.flatten(
            mx.broadcast_to(starts if first is None else starts + first, (rows, length))
        )
        own = mx.take(starts, scored, 0)
        # Each far target marks its row's start, and the others a spare place.
        marked = mx.where(scored - own + 2 > self.switch, own, tokens.size)
        marks = mx.zeros((tokens.size + 1,), mx.DTYPE_INT32)
        marks = mx.put_along_axis(marks, marked, mx.ones((1,), mx.DTYPE_INT32), 0)
        return mx.take(marks, starts, 0).reshape(rows, length) > 0


def _either(where: Array, first: Rotate, second: Rotate) -> Rotate:
    where = where.reshape(where.dim(0), 1, -1, 1)
    return lambda x: mx.where(where, first(x), second(x))
