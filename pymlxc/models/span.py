"""The positions that one forward pass gives all its layers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from pymlxc import core as mx
from pymlxc.core import Array
from pymlxc.models.positions import Rotate
from pymlxc.nn.attention import Masks, take_tokens


@dataclass
class Span:
    """The `rows` x `length` tokens of one forward pass, which follow `offset` cached ones.

    `first` and `mask` count keys from the start of the sequence, dropped ones included.
    """

    rows: int
    length: int
    offset: int
    rotations: Sequence[Rotate]  # by layer
    first: Array | None = None  # int32 [B, L]: the first position that each token may see
    mask: Array | None = None  # [B or 1, H or 1, L, offset + L], in place of causality
    max_window: int = 0  # above 0, no layer looks further back
    trace: list[tuple[Array, Array]] | None = None  # receives each layer's queries and keys
    # As in `TokenBatch`. With them, all but the mixing itself runs on the distinct tokens alone.
    distinct: Array | None = None
    sources: Array | None = None
    lent: dict[int, list[Array]] = field(default_factory=dict)  # by layer, for later ones to read
    masks: Masks = field(default_factory=dict)  # those that layers have built so far
    _shifted: dict[int, tuple[Array | None, Array | None]] = field(default_factory=dict)

    @cached_property
    def ages(self) -> Array | None:
        """int32 [B, L, 1]: how many tokens of its own row precede each, if not all that do."""
        if self.first is None:
            return None
        return (mx.arange(self.offset, self.offset + self.length) - self.first)[..., None]

    def at_all(self, x: Array) -> Array:
        """x at the distinct tokens [B, U, D] -> at every position [B, L, D]."""
        return x if self.sources is None else take_tokens(x, self.sources)

    def at_distinct(self, x: Array) -> Array:
        """The inverse of `at_all`."""
        return x if self.distinct is None else take_tokens(x, self.distinct)

    def visible(self, keys: Array) -> tuple[Array | None, Array | None]:
        """`first` and `mask` for the keys that a rotating cache still holds."""
        if self.first is None and self.mask is None:
            return None, None
        dropped = self.offset + self.length - keys.shape[2]
        if not dropped:
            return self.first, self.mask
        if dropped not in self._shifted:
            self._shifted[dropped] = (
                None if self.first is None else mx.maximum(self.first - dropped, 0),
                None if self.mask is None else self.mask[..., dropped:],
            )
        return self._shifted[dropped]
