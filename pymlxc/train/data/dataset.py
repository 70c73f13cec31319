"""Datasets: go-mlx's interface, the in-memory ones, and loading."""

import os
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Protocol, runtime_checkable

from pymlxc.common.checks import check_type
from pymlxc.train.data.record import DataError, make_record
from pymlxc.train.data.sample import SFTSample
from pymlxc.train.data.shapes import DatasetConfig, SampleReader
from pymlxc.train.data.sources import DataSource, is_rows, read_records, source_name, split_file


@runtime_checkable
class SFTDataset(Protocol):
    """A stream of samples."""

    def next(self) -> tuple[SFTSample, bool]:
        """The next sample and True, or any sample and False at the end."""


@runtime_checkable
class SFTResetter(Protocol):
    """A dataset that can start again."""

    def reset(self) -> None:
        """Go back to the first sample."""


Data = SFTDataset | DataSource


class SFTSliceDataset:
    """Samples held in memory. It also has a length, and iterates over them all."""

    def __init__(self, samples: Iterable[SFTSample] = ()) -> None:
        self._samples = list(samples)
        self._position = 0

    def next(self) -> tuple[SFTSample, bool]:
        """The next sample and True, or an empty sample and False at the end."""
        if self._position == len(self._samples):
            return SFTSample(), False
        self._position += 1
        return self._samples[self._position - 1], True

    def reset(self) -> None:
        """Go back to the first sample."""
        self._position = 0

    def __len__(self) -> int:
        return len(self._samples)

    def __iter__(self) -> Iterator[SFTSample]:
        return iter(self._samples)


class JSONLDataset(SFTSliceDataset):
    """The samples that were read from a source."""

    def samples(self) -> list[SFTSample]:
        """All the samples, in a new list."""
        return list(self._samples)


def new_sft_slice_dataset(samples: Iterable[SFTSample]) -> SFTSliceDataset:
    """A dataset of the given samples."""
    return SFTSliceDataset(samples)


def new_jsonl_dataset(samples: Iterable[SFTSample]) -> JSONLDataset:
    """A `JSONLDataset` of the given samples."""
    return JSONLDataset(samples)


def load_jsonl_dataset(reader: DataSource, cfg: DatasetConfig | None = None) -> JSONLDataset:
    """Read an open file or a path. Unlike `load_dataset`, it accepts an empty one."""
    return JSONLDataset(_stream(reader, cfg or DatasetConfig()))


def load_dataset(
    source: Data, cfg: DatasetConfig | None = None, *, split: str = "train"
) -> JSONLDataset:
    """Read a JSONL, JSON, CSV or TSV file, a folder's `split`, or any iterable of rows.

    A broken or ambiguous row raises `DataError` with its file, its line and the cause.
    """
    return JSONLDataset(read_samples(source, cfg, split=split))


def read_samples(
    data: Data, config: DatasetConfig | None = None, *, split: str = "train", limit: int = 0
) -> list[SFTSample]:
    """The first `limit` samples (0 for all) of anything that can serve as a dataset.

    A dataset that can be reset is reset afterwards, so that it can be used again.
    """
    if isinstance(data, str | os.PathLike):
        data = split_file(data, split)
    samples = list(islice(_stream(data, config or DatasetConfig()), limit or None))
    if isinstance(data, SFTResetter):
        data.reset()
    if not samples:
        raise DataError(f"{source_name(data)} holds no samples")
    return samples


def _stream(data: Data, config: DatasetConfig) -> Iterator[SFTSample]:
    check_type("the config", config, DatasetConfig)
    reader = SampleReader(config)
    rows: Iterable[object]
    if isinstance(data, SFTDataset):
        rows = _drain(data)
    elif is_rows(data):
        rows = data
    else:
        yield from map(reader.read, read_records(data, config.encoding))
        return
    for number, row in enumerate(rows, 1):
        yield row if isinstance(row, SFTSample) else reader.read(make_record(row, f"row {number}"))


def _drain(dataset: SFTDataset) -> Iterator[SFTSample]:
    while True:
        sample, found = dataset.next()
        if not found:
            return
        yield sample
