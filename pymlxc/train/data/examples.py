"""Examples, which packing, batching and ranks never part, and the micro-batches that they form."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pymlxc.common.settings import resume_identity, without_zeros
from pymlxc.models.batch import TokenRow
from pymlxc.models.decoder import Decoder
from pymlxc.train.data.order import Lengths, select
from pymlxc.train.data.rows import input_length
from pymlxc.train.data.settings import DatasetBatchConfig
from pymlxc.train.loop.objective import Extent, MicroBatch, TrainingData
from pymlxc.train.loop.settings import RunSettings


class Example(NamedTuple):
    """Token rows that are scored together, such as a preferred reply and a rejected one."""

    rows: Sequence[TokenRow]
    label: Any = None


# A row by itself is an example too, and there may be millions.
Item = TypeVar("Item", bound=Example | TokenRow)


def plan_examples(
    decoder: Decoder,
    train: Sequence[Item],
    valid: Sequence[Item],
    batching: DatasetBatchConfig,
    settings: RunSettings,
    lengths: Lengths | None = None,
) -> TrainingData[Item]:
    """The trainer's epochs and validation batches. The caller adds the data to their identity.

    `lengths` are those of `train`, if they are known without reading it.
    """
    pads = decoder.layout.pads
    ordering = batching.ordering(pads=pads, shuffle=settings.shuffle, seed=settings.seed)
    sizes = list(map(_length, train)) if lengths is None else lengths
    checked = list(map(_length, valid))
    width = max(int(np.max(sizes, initial=0)), *checked, ordering.pack_length)
    rows = len(_rows(train[0])) if len(train) else 1
    return TrainingData(
        lambda epoch: select(ordering.plan(sizes, epoch), train),
        resume_identity(without_zeros(batching)) | {"group_by_length": ordering.group_by_length},
        select(batching.ordering(pads=pads).plan(checked), valid),
        epochs_alike=not (ordering.pack_length and ordering.shuffle),
        extent=Extent(ordering.batch_size * rows, width),
    )


def micro_batch(
    decoder: Decoder, rows: Sequence[Example | TokenRow], pack_length: int
) -> MicroBatch:
    """The arrays and counts for a loss over the targets. Examples' rows are numbered in turn."""
    flat = [row for item in rows for row in _rows(item)]
    return MicroBatch(
        batch=decoder.make_batch(flat, pack_length, by_row=isinstance(rows[0], Example)),
        weight=sum(float(row.weights.sum()) for row in flat),
        tokens=sum(map(input_length, flat)),
        samples=len(rows),
    )


def _rows(item: Example | TokenRow) -> Sequence[TokenRow]:
    return item.rows if isinstance(item, Example) else (item,)


def _length(item: Example | TokenRow) -> int:
    return sum(map(input_length, _rows(item)))
