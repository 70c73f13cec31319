"""Token rows, and the arrays that carry them through the decoder."""

import enum
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pymlxc import core as mx
from pymlxc.core import Array, DeviceType, kernels
from pymlxc.core.indexing import ids_in_range

_LEAST_SAVING = 0.03
# Up to this many tokens, tracing a new shape costs as much as many steps, so shapes are fewer.
_FEW_TOKENS = 4096
_LONG_ROW = 2048  # From here, a backend's attention on whole sequences is worth some padding.

_Ids = NDArray[np.int32]


class TokenRow(NamedTuple):
    """One sequence. `weights[i]` weighs predicting `ids[i]`, so `weights[0]` is 0."""

    ids: NDArray[np.int32]
    weights: NDArray[np.float32]


class ShiftedRow(NamedTuple):
    """One sequence whose targets are given: `weights[i]` weighs `inputs[i]` -> `targets[i]`."""

    inputs: ArrayLike
    targets: ArrayLike
    weights: ArrayLike


class TokenBatch(NamedTuple):
    """Rows as the decoder takes them, with the N positions that are in the loss, in row order."""

    tokens: Array  # int32 [B, L]
    first: Array | None  # int32 [B, L]: where each token's row starts, if rows are joined
    positions: Array  # int32 [N]: indices into the flattened tokens
    targets: Array  # int32 [N]
    weights: Array  # float32 [N]; 0 for the entries that fill a bucket
    # Where joined rows begin alike (a system prompt, a group's question), those tokens have the
    # same activations in each, and need computing only once.
    distinct: Array | None = None  # int32 [U]: the tokens to compute
    sources: Array | None = None  # int32 [L]: which of those each token equals
    rows: Array | None = None  # int32 [N]: each target's index in the rows as given, if asked for

    def row_sums(self, values: Array, count: int) -> Array:
        """values [N] -> their weighted sum in each of the `count` rows: [count]."""
        if self.rows is None:
            raise ValueError("sums by row need a batch that was made with by_row=True")
        # A mask, since a scatter adds in another order each time on a GPU.
        own = ids_in_range(self.rows, count, "row") == mx.arange(count).reshape(count, 1)
        return mx.sum(mx.where(own & (self.weights != 0), values, 0.0) * self.weights, -1)


class Layout(enum.Enum):
    """How rows become a batch. In each, no row sees another."""

    JOINED = enum.auto()  # one sequence without padding, whose rows may share their beginnings
    PACKED = enum.auto()  # a few standard shapes; consecutive rows are joined up to a pack length
    PADDED = enum.auto()  # the same shapes, with a sequence for each row
    RAGGED = (
        enum.auto()
    )  # one sequence of a few standard sizes; long or equal rows may lie as in PACKED

    @classmethod
    def choose(cls, device: DeviceType, can_join: bool = True, skips: bool = False) -> "Layout":
        """A GPU gets standard shapes, so that its compiled graphs are used again.

        `skips` says that its attention does no work between joined rows.
        """
        if not can_join:
            return cls.PADDED
        return cls.JOINED if device == mx.DEVICE_CPU else cls.RAGGED if skips else cls.PACKED

    @property
    def pads(self) -> bool:
        """Whether batches are rectangles."""
        return self is not Layout.JOINED

    @property
    def pads_each_row(self) -> bool:
        """Whether short rows are filled to the length of the longest."""
        return self in (Layout.PACKED, Layout.PADDED)


class Arrangement(NamedTuple):
    """The shape of a batch's `tokens`, and where each row starts in their flat order."""

    shape: tuple[int, int]
    starts: list[int]

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]


def arranged(lengths: Sequence[int], pack_length: int, layout: Layout) -> Arrangement:
    """Where rows of these lengths lie in a batch."""
    if layout is Layout.RAGGED:
        return _ragged(lengths, pack_length)
    limit = pack_length if layout is Layout.PACKED else 0
    filled: list[int] = []  # of each sequence
    places = []
    for length in lengths:
        if not filled or (layout.pads and filled[-1] + length > limit):
            filled.append(0)
        places.append((len(filled) - 1, filled[-1]))
        filled[-1] += length
    if 1 < len(filled) < len(lengths) and kernels.choices().splits_rows:
        return arranged(lengths, sum(lengths), layout)  # Attention can then part it again.
    width = bucket(max(filled)) if layout.pads else filled[0]
    return Arrangement((len(filled), width), [index * width + start for index, start in places])


def _ragged(lengths: Sequence[int], pack_length: int) -> Arrangement:
    *starts, total = itertools.accumulate(lengths, initial=0)
    joined = Arrangement((1, _coarse_bucket(total)), starts)
    apart = arranged(lengths, pack_length, Layout.PACKED)
    suits = len(set(lengths)) == 1 or apart.shape[1] >= _LONG_ROW
    return apart if suits and apart.size <= joined.size else joined


def make_batch(rows: Sequence[TokenRow], vocab_size: int, pack_length: int = 0) -> TokenBatch:
    """Lay out rows for next-token prediction on the default device.

    A CPU gets one sequence without padding, in which no row sees another. A GPU gets padded rows
    in a few standard shapes, so that its compiled graphs are used again; with `pack_length`,
    consecutive rows are first joined up to that length.
    """
    return make_shifted_batch(shifted(rows), vocab_size, pack_length)


def shifted(rows: Sequence[TokenRow]) -> list[ShiftedRow]:
    """The rows with each token's target being the next."""
    return [ShiftedRow(row.ids[:-1], row.ids[1:], row.weights[1:]) for row in rows]


def make_shifted_batch(
    rows: Sequence[ShiftedRow],
    vocab_size: int,
    pack_length: int = 0,
    layout: Layout | None = None,
    by_row: bool = False,
) -> TokenBatch:
    """As `make_batch`, for rows that come with their own targets, and in any layout."""
    layout = layout or Layout.choose(mx.default_device())
    inputs, places, targets, weights, owners = [], [], [], [], []
    for index, row in enumerate(rows):
        row_weights = np.asarray(row.weights, np.float32)
        row_inputs, row_targets = np.asarray(row.inputs), np.asarray(row.targets)
        if not row_inputs.shape == row_targets.shape == row_weights.shape:
            raise ValueError(f"row {index} needs one target and one weight for each token")
        if not np.isfinite(row_weights).all():
            raise ValueError(f"row {index} has a loss weight that is not finite")
        scored = np.flatnonzero(row_weights)
        if scored.size:
            # Nothing after the last target can reach the loss.
            inputs.append(checked_ids(row_inputs[: scored[-1] + 1], vocab_size))
            places.append(scored)
            targets.append(checked_ids(row_targets[scored], vocab_size))
            weights.append(row_weights[scored])
            owners.append(np.full(scored.size, index, np.int32))
    if not inputs:
        raise ValueError("the batch has no token in the loss")

    shape, starts = arranged(list(map(len, inputs)), pack_length, layout)
    tokens, first = _laid_out(inputs, shape, starts)
    positions = np.concatenate([start + place for start, place in zip(starts, places, strict=True)])
    filler = (0, _target_slots(len(positions), tokens.size, layout) - len(positions))
    # Handing an array to a GPU costs the same whatever its size, so these go as one.
    ids = [tokens.ravel(), np.pad(positions, filler), np.pad(np.concatenate(targets), filler)]
    joined = mx.from_numpy(np.concatenate(ids, dtype=np.int32))
    flat_tokens, scored_places, target_ids = mx.split(
        joined, [tokens.size, tokens.size + len(ids[1])]
    )
    return TokenBatch(
        flat_tokens.reshape(tokens.shape),
        mx.from_numpy(first) if first.any() else None,
        scored_places,
        target_ids,
        mx.from_numpy(np.pad(np.concatenate(weights), filler)),
        *((None, None) if layout.pads else _shared_beginnings(inputs, starts)),
        mx.from_numpy(np.pad(np.concatenate(owners), filler)) if by_row else None,
    )


def checked_ids(ids: ArrayLike, vocab_size: int) -> NDArray[np.int32]:
    """A row of token ids as int32. MLX does not check indices, so this does."""
    values = np.asarray(ids)
    if values.ndim != 1 or (values.size and values.dtype.kind not in "iu"):
        raise TypeError(f"expected a row of whole token ids, got {ids!r:.60}")
    outside = values[(values < 0) | (values >= vocab_size)]
    if outside.size:
        raise IndexError(f"token id {outside[0]} is outside the vocabulary of {vocab_size}")
    return values.astype(np.int32)


def bucket(size: int) -> int:
    """Round up to the backend's multiple, and past 8 of those to four sizes in each doubling."""
    step = max(kernels.choices().pad_multiple, 1 << max((size - 1).bit_length() - 3, 0))
    return -(-size // step) * step


def _coarse_bucket(size: int) -> int:
    """As `bucket`, with half as many sizes for few tokens."""
    if size > _FEW_TOKENS:
        return bucket(size)
    step = max(2 * kernels.choices().pad_multiple, 1 << max((size - 1).bit_length() - 2, 0))
    return -(-size // step) * step


def _target_slots(targets: int, tokens: int, layout: Layout) -> int:
    if layout is Layout.RAGGED:  # Most batches of one size then have one count.
        return min(_coarse_bucket(max(targets, min(tokens, _FEW_TOKENS) // 2)), tokens)
    return bucket(targets) if layout.pads else targets


def _shared_beginnings(rows: list[_Ids], starts: list[int]) -> tuple[Array | None, Array | None]:
    """`distinct` and `sources` for joined rows, if they save enough to pay for the gathers."""
    origins = np.arange(sum(map(len, rows)))
    # In sorted order, a row shares most with its neighbour.
    order = sorted(range(len(rows)), key=lambda row: rows[row].tobytes())
    for earlier, later in itertools.pairwise(order):
        length = min(len(rows[earlier]), len(rows[later]))
        shared = int(np.append(rows[earlier][:length] == rows[later][:length], False).argmin())
        origins[starts[later] :][:shared] = origins[starts[earlier] :][:shared]
    distinct, sources = np.unique(origins, return_inverse=True)
    if len(distinct) > (1 - _LEAST_SAVING) * len(origins):
        return None, None
    return mx.array(distinct, mx.DTYPE_INT32), mx.array(sources, mx.DTYPE_INT32)


def _laid_out(rows: list[_Ids], shape: tuple[int, int], starts: list[int]) -> tuple[_Ids, _Ids]:
    """`tokens` and `first`. Causal attention never sees right padding."""
    tokens, first = np.zeros((2, *shape), np.int32)
    for row, flat in zip(rows, starts, strict=True):
        index, start = divmod(flat, shape[1])
        tokens[index, start : start + len(row)] = row
        first[index, start:] = start
    return tokens, first
