"""One block of records to tokens that fit the length limit. This is a worker's whole job."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pymlxc.models.batch import TokenRow
from pymlxc.train.data.encoding import Encoded, SampleEncoder
from pymlxc.train.data.notices import Tally
from pymlxc.train.data.reading import Reading
from pymlxc.train.data.record import DataError
from pymlxc.train.data.sample import SFTSample
from pymlxc.train.data.shapes import LEFT_OUT

TOKEN = np.dtype([("id", np.int32), ("weight", np.float32)])
#: What is known of a row without reading its tokens.
ROW = np.dtype(
    [("sample", np.int64), ("start", np.int64), ("size", np.int32), ("targets", np.int32)]
)
# A checkpoint holds a hash of these, so a change here needs a migration.
_HASHED = ("prompt", "response", "text", "messages", "tools", "ids", "weights", "template")
_to_json = json.JSONEncoder(sort_keys=True, default=repr, check_circular=False).encode


@dataclass
class EncodedBlock:
    """Rows, numbered from the block's start, and for each sample a hash and whether it was cut."""

    tokens: bytes
    rows: NDArray[np.void]
    cut: NDArray[np.bool_]
    hashes: bytes
    events: Tally
    unused: Tally
    chat_formats: list[str]


def encode_block(
    reading: Reading, encoder: SampleEncoder, limit: int, vocab_size: int, block: bytes
) -> EncodedBlock:
    """Keep each row up to its last target within `limit` input positions (0 for no limit)."""
    events, unused = Tally(), Tally()
    samples = reading.samples(block, unused)
    encoded = encoded_samples(encoder, samples, limit)
    found = [(at, row) for at, each in enumerate(encoded) for row in each.rows if len(row.ids)]
    owners = np.array([at for at, _ in found], np.int64)
    tokens, starts, sizes = _joined([row for _, row in found])
    outside = (tokens["id"] < 0) | (tokens["id"] >= vocab_size)
    if vocab_size and outside.any():
        at = int(outside.argmax())
        raise DataError(
            f"{samples[np.repeat(owners, sizes)[at]].origin}: token id {tokens['id'][at]} is "
            f"outside the model's {vocab_size:,} tokens"
        )
    positions = np.arange(len(tokens)) - np.repeat(starts, sizes)
    targets = tokens["weight"] != 0
    within = targets & (positions <= limit) if limit else targets
    rows = np.zeros(len(found), ROW)
    rows["sample"] = owners
    rows["size"] = np.maximum.reduceat((positions + 1) * within, starts)
    rows["start"] = np.cumsum(rows["size"]) - rows["size"]
    rows["targets"] = np.add.reduceat(within, starts, dtype=np.int32)
    tokens = tokens[positions < np.repeat(rows["size"], sizes)]
    rows = rows[rows["targets"] > 0]
    numbers = np.arange(len(samples))
    lost = np.isin(numbers, owners[np.logical_or.reduceat(targets & ~within, starts)])
    kept = np.isin(numbers, rows["sample"])
    for at in np.flatnonzero(lost | ~kept | [bool(each.notices) for each in encoded]).tolist():
        for event in (*encoded[at].notices, *_fate(samples[at], limit, kept[at], lost[at])):
            events.add(event, samples[at].origin)
    hashes = b"".join(map(sample_hash, samples))
    formats = list(dict.fromkeys(sample.template for sample in samples if sample.messages))
    return EncodedBlock(tokens.tobytes(), rows, kept & lost, hashes, events, unused, formats)


def sample_hash(sample: SFTSample) -> bytes:
    """Eight bytes that stand for a sample, not for its tokens: some templates write the date."""
    content = [[getattr(sample, name) for name in _HASHED], sample.chat_template_kwargs]
    return hashlib.blake2b(_to_json(content).encode(), digest_size=8).digest()


def encoded_samples(
    encoder: SampleEncoder, samples: Sequence[SFTSample], limit: int
) -> Sequence[Encoded]:
    """`encode_many`, with the place of a bad sample in its error."""
    try:
        return encoder.encode_many(samples, limit)
    except (ValueError, OverflowError) as error:
        if len(samples) == 1:
            raise DataError(f"{samples[0].origin}: {error}") from error
    return [encoded_samples(encoder, [sample], limit)[0] for sample in samples]


def _joined(rows: list[TokenRow]) -> tuple[NDArray[np.void], NDArray[np.int64], NDArray[np.int64]]:
    """The rows' tokens in one array, and each row's start and size in it."""
    sizes = np.array([len(row.ids) for row in rows], np.int64)
    tokens = np.empty(sizes.sum(), TOKEN)
    if rows:
        tokens["id"] = np.concatenate([row.ids for row in rows])
        tokens["weight"] = np.concatenate([row.weights for row in rows])
    return tokens, np.cumsum(sizes) - sizes, sizes


def _fate(sample: SFTSample, limit: int, kept: bool, lost_targets: bool) -> tuple[str, ...]:
    if lost_targets:
        what = "cut at" if kept else "left out, as the prompt alone fills"
        return (f"{what} the length limit of {limit:,} tokens",)
    if kept:
        return ()
    return (f"left out, {sample.meta.get(LEFT_OUT, 'having no reply or text to learn from')}",)
