"""go-mlx's batches: nested lists of inputs, shifted targets and a loss mask."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from pymlxc.api.models.batch import Batch, shifted_rows
from pymlxc.common.settings import check_settings
from pymlxc.models.batch import ShiftedRow, TokenRow
from pymlxc.packs.tokenizer import Tokenizer
from pymlxc.train.data.dataset import Data, SFTDataset, SFTSliceDataset
from pymlxc.train.data.encoding import SampleEncoder
from pymlxc.train.data.order import Ordering, padding_share
from pymlxc.train.data.rows import DataReport, EncodedData, encode_samples, input_length
from pymlxc.train.data.sample import SFTSample
from pymlxc.train.data.settings import DatasetBatchConfig, LossScope


@dataclass
class SFTBatch:
    """Unpadded sequences, and for each position the token that comes next.

    After packing, `segments[i]` holds the lengths of the rows that were joined into sequence i.
    """

    batch: Batch = field(default_factory=Batch)
    targets: list[list[int]] = field(default_factory=list)
    segments: list[list[int]] = field(default_factory=list)


class BatchList(list[SFTBatch]):
    """Batches, with the account of the samples that they were made from."""

    report: DataReport


BatchBuilder = Callable[[SFTDataset, DatasetBatchConfig], Sequence[SFTBatch]]


def build_dataset_batches(
    tokenizer: Tokenizer | None, dataset: Data, cfg: DatasetBatchConfig | None = None
) -> list[SFTBatch]:
    """Tokenise a dataset into batches, in its own order. A short last batch is kept."""
    return ordered_batches(tokenizer, dataset, cfg or DatasetBatchConfig(), "replies")


def ordered_batches(
    tokenizer: Tokenizer | None, dataset: Data, cfg: DatasetBatchConfig, train_on: str
) -> list[SFTBatch]:
    """`build_dataset_batches`, with the tokens that `train_on` names in the loss."""
    check_settings(LossScope(train_on=train_on))
    ordering = cfg.ordering()
    encoder = SampleEncoder(tokenizer, cfg.no_eos, train_on)
    return to_batches(encode_samples(dataset, encoder, cfg.max_seq_len), ordering)


def runner_batches(
    build: BatchBuilder | None,
    tokenizer: Callable[[], Tokenizer] | None,
    samples: list[SFTSample],
    config: DatasetBatchConfig,
) -> list[SFTBatch]:
    """The batches of a runner, by its own builder if it has one and else by its tokenizer."""
    dataset = SFTSliceDataset(samples)
    if build is not None:
        batches = build(dataset, config)
    elif tokenizer is not None:
        batches = build_dataset_batches(tokenizer(), dataset, config)
    else:
        raise ValueError("the runner needs build_batches or tokenizer")
    batches = batches if isinstance(batches, list) else list(batches)
    if not batches:
        raise ValueError("the runner made no batches from the dataset")
    return batches


def to_batches(data: EncodedData, ordering: Ordering, pads: bool = True) -> BatchList:
    """The rows in batches, for a model that `pads` them to rectangles or one that does not."""
    rows, lengths = data.rows, data.lengths
    plan = ordering.plan(lengths)
    batches = BatchList(
        _batch([[rows[index] for index in sequence] for sequence in batch]) for batch in plan
    )
    batches.report = data.report
    batches.report.padding_share = padding_share(plan, lengths) if pads else 0.0
    return batches


def to_rows(batch: SFTBatch) -> list[ShiftedRow]:
    """The rows in a batch, with packed sequences taken apart again."""
    sequences = shifted_rows(batch.batch, batch.targets)
    if not batch.segments:
        return sequences
    return [
        ShiftedRow(*(np.asarray(part)[start:end] for part in sequence))
        for sequence, lengths in zip(sequences, batch.segments, strict=True)
        for start, end in pairwise(accumulate(lengths, initial=0))
    ]


def _batch(sequences: list[list[TokenRow]]) -> SFTBatch:
    def joined(name: str, part: slice) -> list[list[Any]]:
        pieces = ([getattr(row, name)[part] for row in rows] for rows in sequences)
        return [np.concatenate(piece).tolist() for piece in pieces]

    tokens = joined("ids", slice(None, -1))
    batch = Batch(
        tokens=tokens, length=list(map(len, tokens)), loss_mask=joined("weights", slice(1, None))
    )
    packed = any(len(rows) > 1 for rows in sequences)
    segments = [list(map(input_length, rows)) for rows in sequences] if packed else []
    return SFTBatch(batch, joined("ids", slice(1, None)), segments)
