"""A dataset made ready for one model: its rows, and the trainer's epochs over them."""

import hashlib
import json
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pymlxc import core as mx
from pymlxc.models.batch import TokenRow, make_batch
from pymlxc.models.decoder import Decoder
from pymlxc.packs.tokenizer import Tokenizer
from pymlxc.train.data.batches import DatasetBatchConfig
from pymlxc.train.data.dataset import Data, read_samples
from pymlxc.train.data.encoding import SampleEncoder
from pymlxc.train.data.order import padding_share, select
from pymlxc.train.data.rows import DataReport, EncodedData, encode_samples, input_length
from pymlxc.train.data.sample import SFTSample
from pymlxc.train.data.sources import find_split
from pymlxc.train.loop.objective import MicroBatch, TrainingData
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
    valid: Data | None,
    batching: DatasetBatchConfig,
    settings: RunSettings,
    *,
    max_samples: int = 0,
    teacher: Decoder | None = None,
    cancel: threading.Event | None = None,
    progress: bool = False,
) -> Feed:
    """Read and tokenise everything, so that bad data is found before the first step."""
    ordering = batching.ordering(pads=pads(decoder), shuffle=settings.shuffle, seed=settings.seed)
    samples = read_samples(dataset, limit=max_samples)
    readers = [decoder, teacher] if teacher else [decoder]
    train = encode_for(readers, samples, batching, cancel, progress)
    lengths = [input_length(row) for row in train.rows]
    if pads(decoder):
        train.report.padding_share = padding_share(ordering.plan(lengths), lengths)
    identity: dict[str, object] = {
        "the training data": _fingerprint(samples),
        **tokenizer_identity(_tokenizer_for(decoder, samples)),
        "batch_size": ordering.batch_size,
        "max_seq_len": batching.max_seq_len,
        "sequence_packing": batching.sequence_packing,
        "group_by_length": ordering.group_by_length,
        "no_eos": batching.no_eos,
    }
    data = TrainingData(lambda epoch: select(ordering.plan(lengths, epoch), train.rows), identity)
    data.epochs_alike = not (ordering.pack_length and ordering.shuffle)
    valid = validation_source(dataset, valid)
    if valid is None:
        return Feed(data, train.report, None)

    valid_samples = read_samples(valid, split="valid")
    held_out = encode_for(readers, valid_samples, batching, cancel, progress)
    valid_lengths = [input_length(row) for row in held_out.rows]
    plan = batching.ordering(pads=pads(decoder)).plan(valid_lengths)
    if pads(decoder):
        held_out.report.padding_share = padding_share(plan, valid_lengths)
    data.validation = select(plan, held_out.rows)
    if settings.keep_best or settings.patience:  # only then does it shape the result
        identity["the validation data"] = _fingerprint(valid_samples)
    return Feed(data, train.report, held_out.report)


def validation_source(dataset: Data, valid: Data | None) -> Data | None:
    """`valid` if given, or else the validation file of a dataset that is a folder."""
    is_folder = isinstance(dataset, str | os.PathLike) and Path(dataset).expanduser().is_dir()
    if valid is None and is_folder:
        return find_split(str(dataset), "valid")
    return valid


def encode_for(
    readers: Sequence[Decoder],
    samples: Sequence[SFTSample],
    batching: DatasetBatchConfig,
    cancel: threading.Event | None = None,
    progress: bool = False,
) -> EncodedData:
    """Rows from the first model's tokenizer, within every model's vocabulary and context."""
    infos = [reader.info() for reader in readers]
    lengths = [batching.max_seq_len, *(info.context_length for info in infos)]
    limit = min(filter(None, lengths), default=0)
    vocab_size = min(info.vocab_size for info in infos)
    encoder = SampleEncoder(_tokenizer_for(readers[0], samples), batching.no_eos)
    return encode_samples(samples, encoder, limit, vocab_size, cancel=cancel, progress=progress)


def micro_batch(decoder: Decoder, rows: Sequence[TokenRow], pack_length: int) -> MicroBatch:
    """The arrays and counts for a loss over the rows' targets."""
    return MicroBatch(
        batch=make_batch(rows, decoder.config.vocab_size, pack_length),
        weight=sum(float(row.weights.sum()) for row in rows),
        tokens=sum(map(input_length, rows)),
        samples=len(rows),
    )


def pads(decoder: Decoder) -> bool:
    """Whether the model's batches are rectangles. A CPU joins the rows and pads nothing."""
    return decoder.device == mx.DEVICE_GPU


def _tokenizer_for(decoder: Decoder, samples: Sequence[SFTSample]) -> Tokenizer | None:
    """Rows of token ids need neither a tokenizer.json nor the library that reads it."""
    has_text = any(not len(s.ids) and (s.messages or s.text or s.response) for s in samples)
    return decoder.tokenizer() if has_text else None


def _fingerprint(samples: Sequence[SFTSample]) -> str:
    """A hash of the samples, not of their tokens: some templates write today's date."""
    digest = hashlib.sha256()
    for sample in samples:
        content = {**vars(sample), "meta": None, "origin": None}
        digest.update(json.dumps(content, default=_listed).encode())
    return digest.hexdigest()


def _listed(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else repr(value)


def tokenizer_identity(tokenizer: Tokenizer | None) -> dict[str, object]:
    """The entry by which a resume notices that the same samples would now be other tokens."""
    digest = ""
    if tokenizer is not None:
        template = tokenizer.chat_template.text if tokenizer.chat_template else ""
        digest = hashlib.sha256((tokenizer.fingerprint() + template).encode()).hexdigest()
    return {"the tokenizer or its chat template": digest}
