"""A dataset as token rows that fit the length limit, with an account of what did not."""

import hashlib
import threading
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from pymlxc.common.cancel import check_cancel
from pymlxc.common.progress import progress_bar
from pymlxc.models.batch import TokenRow
from pymlxc.train.data.blocks import TOKEN, encode_block
from pymlxc.train.data.dataset import Data, open_data
from pymlxc.train.data.encoding import SampleEncoder
from pymlxc.train.data.notices import Tally, warn_of
from pymlxc.train.data.order import Lazy
from pymlxc.train.data.reading import BLOCK_ROWS
from pymlxc.train.data.record import DataError
from pymlxc.train.data.splits import held_out
from pymlxc.train.data.spool import Spool
from pymlxc.train.data.workers import ordered_map


@dataclass
class DataReport:
    """What became of a dataset's samples.

    `tokens` counts the model's input positions and `target_tokens` those in the loss. `truncated`
    samples lost some targets to the length limit; `left_out` ones have none, for any reason.
    `padding_share` is the part of the first epoch's batches that is padding: 0 for joined rows.
    """

    samples: int = 0
    rows: int = 0
    tokens: int = 0
    target_tokens: int = 0
    truncated: int = 0
    left_out: int = 0
    padding_share: float = 0.0


@dataclass
class EncodedData:
    """Rows that each have at least one target. Their tokens are read when a batch needs them."""

    tokens: Spool
    #: A `blocks.ROW` for each row.
    index: NDArray[np.void]
    #: For each sample, its hash and whether it lost targets.
    hashes: NDArray[np.uint64]
    cut: NDArray[np.bool_]
    notices: list[str]
    #: The fixed templates of the chats, and "" for the model's own.
    chat_formats: list[str]

    @property
    def rows(self) -> Sequence[TokenRow]:
        return Lazy(self._row, range(len(self.index)))

    @property
    def lengths(self) -> NDArray[np.int32]:
        """Each row's `input_length`."""
        lengths: NDArray[np.int32] = self.index["size"] - 1
        return lengths

    @cached_property
    def report(self) -> DataReport:
        return DataReport(
            samples=len(self.hashes),
            rows=len(self.index),
            tokens=int(self.lengths.sum()),
            target_tokens=int(self.index["targets"].sum()),
            truncated=int(self.cut.sum()),
            left_out=len(self.hashes) - len(self._usable()),
        )

    def fingerprint(self) -> str:
        """A hash of the samples."""
        return hashlib.sha256(self.hashes.tobytes()).hexdigest()

    def split(self, share: float, seed: int) -> tuple["EncodedData", "EncodedData"]:
        """The samples to train on, and a seeded `share` of the usable ones to validate on."""
        usable, chosen = self._usable(), np.zeros(len(self.hashes), bool)
        chosen[usable] = held_out(len(usable), share, seed)
        return self._part(~chosen), self._part(chosen)

    def _usable(self) -> NDArray[np.intp]:
        return np.flatnonzero(np.bincount(self.index["sample"]))

    def _part(self, chosen: NDArray[np.bool_]) -> "EncodedData":
        index = self.index[chosen[self.index["sample"]]]
        return replace(self, index=index, hashes=self.hashes[chosen], cut=self.cut[chosen])

    def _row(self, at: int) -> TokenRow:
        _, start, size, _ = self.index[at].item()
        tokens = np.frombuffer(self.tokens.read(start, size * TOKEN.itemsize), TOKEN)
        return TokenRow(tokens["id"].copy(), tokens["weight"].copy())


def input_length(row: TokenRow) -> int:
    """The positions that the model reads: the last id is only ever a target."""
    return len(row.ids) - 1


def target_count(row: TokenRow) -> int:
    return int(np.count_nonzero(row.weights))


def encode_samples(
    data: Data,
    encoder: SampleEncoder,
    max_seq_len: int = 0,
    vocab_size: int = 0,
    *,
    cancel: threading.Event | None = None,
    progress: bool = False,
    warn: bool = True,
) -> EncodedData:
    """Tokenise samples, keeping the first `max_seq_len` input positions of each (0 keeps all).

    Whatever is cut, left out or unused is counted and named in a `DataWarning`. If no sample has
    a target, or an id is not below `vocab_size` (when given), it raises `DataError`.
    """
    check_cancel(cancel)
    reading = open_data(data)
    blocks = ordered_map(
        partial(encode_block, reading, encoder, max_seq_len, vocab_size), reading.blocks()
    )
    tokens, events, unused = Spool(), Tally(), Tally()
    index, hashes, cut, count = [], [], [], 0
    formats: dict[str, None] = {}
    shown = progress and reading.count >= BLOCK_ROWS
    with progress_bar(None, "tokenising", "row", shown) as bar, closing(blocks):
        for block in blocks:
            check_cancel(cancel)
            block.rows["sample"] += count
            block.rows["start"] = block.rows["start"] * TOKEN.itemsize + tokens.add(block.tokens)
            index.append(block.rows)
            hashes.append(np.frombuffer(block.hashes, np.uint64))
            cut.append(block.cut)
            events.merge(block.events)
            unused.merge(block.unused)
            formats |= dict.fromkeys(block.chat_formats)
            count += len(block.cut)
            bar.update(len(block.cut))
    keys, notices = unused.as_unused(count), events.as_events(count)
    if not any(map(len, index)):
        raise DataError("no sample has a token in the loss: " + "; ".join(notices + keys))
    if warn:
        warn_of(notices if reading.told else keys + notices)
    parts = np.concatenate(index), np.concatenate(hashes), np.concatenate(cut)
    return EncodedData(tokens, *parts, keys + notices, list(formats))
