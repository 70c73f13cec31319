"""A dataset made ready for one model: its rows, and the trainer's epochs over them."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from pymlxc.models.batch import TokenRow
from pymlxc.models.decoder import Decoder
from pymlxc.packs.tokenizer import Tokenizer
from pymlxc.train.data.dataset import Data, open_data
from pymlxc.train.data.encoding import SampleEncoder
from pymlxc.train.data.examples import micro_batch as micro_batch, plan_examples
from pymlxc.train.data.identity import (
    TRAINING_DATA,
    VALIDATION_DATA,
    former_samples,
    identify,
    tokenizer_identity,
)
from pymlxc.train.data.order import padding_share
from pymlxc.train.data.reading import Reading
from pymlxc.train.data.rows import DataReport, EncodedData, encode_samples
from pymlxc.train.data.settings import DatasetBatchConfig
from pymlxc.train.data.sources import validation_source
from pymlxc.train.loop.objective import TrainingData
from pymlxc.train.loop.settings import RunSettings


@dataclass
class Feed:
    """What the trainer takes, and the accounts of the training and validation samples."""

    data: TrainingData[TokenRow]
    report: DataReport
    valid_report: DataReport | None


def make_feed(
    decoder: Decoder,
    dataset: Data,
    valid: Data | float | None,
    batching: DatasetBatchConfig,
    settings: RunSettings,
    *,
    max_samples: int = 0,
    train_on: str = "replies",
    teacher: Decoder | None = None,
    cancel: threading.Event | None = None,
    progress: bool = False,
) -> Feed:
    """Read and tokenise everything, so that bad data is found before the first step."""
    reading = open_data(dataset, limit=max_samples)
    valid = validation_source(dataset, valid)
    other = None if valid is None or isinstance(valid, float) else open_data(valid, split="valid")
    readers = [decoder, teacher] if teacher else [decoder]
    held_out = other and encode_for(readers, other, batching, cancel, progress, train_on=train_on)
    train = encode_for(readers, reading, batching, cancel, progress, train_on=train_on)
    if isinstance(valid, float):
        train, held_out = train.split(valid, settings.seed)
    valid_rows = held_out.rows if held_out else []
    data = plan_examples(decoder, train.rows, valid_rows, batching, settings, train.lengths)
    data.chat_formats = train.chat_formats
    tokenizer = _tokenizer_for(decoder, reading)
    data.identity |= tokenizer_identity(tokenizer)
    identify(data, TRAINING_DATA, train.fingerprint(), partial(former_samples, reading, tokenizer))
    if held_out and settings.tracks_best():
        before = partial(former_samples, other or reading, tokenizer)
        identify(data, VALIDATION_DATA, held_out.fingerprint(), before)
    for encoded, shuffle in ((train, settings.shuffle), (held_out, False)):
        if encoded and decoder.layout.pads_each_row:
            ordering = batching.ordering(pads=True, shuffle=shuffle, seed=settings.seed)
            lengths = encoded.lengths
            encoded.report.padding_share = padding_share(ordering.plan(lengths), lengths)
    return Feed(data, train.report, held_out.report if held_out else None)


def encode_for(
    readers: Sequence[Decoder],
    data: Data,
    batching: DatasetBatchConfig,
    cancel: threading.Event | None = None,
    progress: bool = False,
    warn: bool = True,
    train_on: str = "replies",
) -> EncodedData:
    """Rows from the first model's tokenizer, within every model's vocabulary and context."""
    limit = length_limit(readers, batching)
    vocab_size = min(reader.config.vocab_size for reader in readers)
    reading = open_data(data)
    encoder = SampleEncoder(_tokenizer_for(readers[0], reading), batching.no_eos, train_on)
    return encode_samples(
        reading, encoder, limit, vocab_size, cancel=cancel, progress=progress, warn=warn
    )


def length_limit(readers: Sequence[Decoder], batching: DatasetBatchConfig) -> int:
    """The most input positions that a row may have; 0 for no limit."""
    lengths = [batching.max_seq_len, *(reader.context_length for reader in readers)]
    return min(filter(None, lengths), default=0)


def _tokenizer_for(decoder: Decoder, reading: Reading) -> Tokenizer | None:
    """Rows of token ids need neither a tokenizer.json nor the library that reads it."""
    return decoder.tokenizer() if reading.has_text else None
