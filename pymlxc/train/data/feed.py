"""A dataset made ready for one model: its rows, and the trainer's epochs over them."""

import hashlib
import json
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pymlxc.models.batch import TokenRow
from pymlxc.models.decoder import Decoder
from pymlxc.packs.tokenizer import Tokenizer
from pymlxc.train.data.dataset import Data, read_samples
from pymlxc.train.data.encoding import SampleEncoder
from pymlxc.train.data.examples import micro_batch as micro_batch, plan_examples
from pymlxc.train.data.order import padding_share
from pymlxc.train.data.rows import DataReport, EncodedData, encode_samples, input_length
from pymlxc.train.data.sample import SFTSample
from pymlxc.train.data.settings import DatasetBatchConfig
from pymlxc.train.data.sources import find_split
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
    samples = read_samples(dataset, limit=max_samples)
    valid = validation_source(dataset, valid)
    valid_samples = [] if valid is None else read_samples(valid, split="valid")
    readers = [decoder, teacher] if teacher else [decoder]
    train = encode_for(readers, samples, batching, cancel, progress)
    held_out = (
        None if valid is None else encode_for(readers, valid_samples, batching, cancel, progress)
    )
    data = plan_examples(decoder, train.rows, held_out.rows if held_out else [], batching, settings)
    data.chat_formats = list(dict.fromkeys(s.template for s in samples if s.messages))
    data.identity |= {
        "the training data": _fingerprint(samples),
        **tokenizer_identity(_tokenizer_for(decoder, samples)),
    }
    if held_out and (settings.keep_best or settings.patience):  # only then does it shape the result
        data.identity["the validation data"] = _fingerprint(valid_samples)
    for encoded, shuffle in ((train, settings.shuffle), (held_out, False)):
        if encoded and decoder.layout.pads:
            lengths = list(map(input_length, encoded.rows))
            plan = batching.ordering(pads=True, shuffle=shuffle, seed=settings.seed).plan(lengths)
            encoded.report.padding_share = padding_share(plan, lengths)
    return Feed(data, train.report, held_out.report if held_out else None)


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
    lengths = [batching.max_seq_len, *(reader.context_length for reader in readers)]
    limit = min(filter(None, lengths), default=0)
    vocab_size = min(reader.config.vocab_size for reader in readers)
    encoder = SampleEncoder(_tokenizer_for(readers[0], samples), batching.no_eos)
    return encode_samples(samples, encoder, limit, vocab_size, cancel=cancel, progress=progress)


def _tokenizer_for(decoder: Decoder, samples: Sequence[SFTSample]) -> Tokenizer | None:
    """Rows of token ids need neither a tokenizer.json nor the library that reads it."""
    has_text = any(not len(s.ids) and (s.messages or s.text or s.response) for s in samples)
    return decoder.tokenizer() if has_text else None


def _fingerprint(samples: Sequence[SFTSample]) -> str:
    """A hash of the samples, not of their tokens: some templates write today's date."""
    digest = hashlib.sha256()
    for sample in samples:
        content = {**vars(sample), "meta": None, "origin": None}
        if not sample.chat_template_kwargs:
            del content["chat_template_kwargs"]
        digest.update(json.dumps(content, default=_listed).encode())
    return digest.hexdigest()


def _listed(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else repr(value)


def tokenizer_identity(tokenizer: Tokenizer | None) -> dict[str, object]:
    """The entry by which a resume notices that the same samples would now be other tokens."""
    digest = ""
    if tokenizer is not None:
        template = tokenizer.template_identity()
        digest = hashlib.sha256((tokenizer.fingerprint() + template).encode()).hexdigest()
    return {"the tokenizer or its chat template": digest}
