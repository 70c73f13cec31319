"""Datasets: the in-memory ones, and loading."""

from collections.abc import Iterable, Iterator
from copy import deepcopy
from itertools import islice
from typing import Any

from pymlxc.train.data.edits import with_go_view
from pymlxc.train.data.notices import Tally, warn_of
from pymlxc.train.data.reading import Given, Reading, entries
from pymlxc.train.data.sample import SFTSample
from pymlxc.train.data.shapes import DatasetConfig
from pymlxc.train.data.sources import (
    Data as Data,
    DataSource,
    SFTDataset as SFTDataset,
    SFTResetter as SFTResetter,
)


class SFTSliceDataset:
    """Samples held in memory. It also has a length, and iterates over them all.

    It keeps copies and hands out copies, so editing a sample does not change the dataset.
    """

    def __init__(self, samples: Iterable[SFTSample] = ()) -> None:
        self._samples: list[SFTSample] | _Loaded = (
            samples if isinstance(samples, _Loaded) else [deepcopy(each) for each in samples]
        )
        self._position = 0
        self._rest: Iterator[SFTSample] | None = None

    def next(self) -> tuple[SFTSample, bool]:
        """The next sample and True, or an empty sample and False at the end."""
        if self._position == len(self._samples):
            return SFTSample(), False
        self._rest = self._rest or islice(self._copies(), self._position, None)
        self._position += 1
        return next(self._rest), True

    def reset(self) -> None:
        """Go back to the first sample."""
        self._position, self._rest = 0, None

    def __len__(self) -> int:
        return len(self._samples)

    def __iter__(self) -> Iterator[SFTSample]:
        return self._copies()

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_rest": None}

    def _copies(self) -> Iterator[SFTSample]:
        samples = self._samples
        return iter(samples) if isinstance(samples, _Loaded) else map(deepcopy, samples)


class JSONLDataset(SFTSliceDataset):
    """The samples that were read from a source."""

    def samples(self) -> list[SFTSample]:
        """Copies of all the samples."""
        return list(self._copies())


class _Loaded:
    """A source that has been read to its end and checked. Each pass makes its samples anew."""

    def __init__(self, reading: Reading) -> None:
        self.reading = reading
        unused = Tally()
        for block in reading.blocks():
            reading.samples(block, unused)
        if not reading.told:
            warn_of(unused.as_unused(reading.count))
        reading.told = True

    def __len__(self) -> int:
        return self.reading.count

    def __iter__(self) -> Iterator[SFTSample]:
        template = self.reading.config.chat_template
        for block in self.reading.blocks():
            for entry, sample in zip(
                entries(block), self.reading.samples(block, Tally()), strict=True
            ):
                yield entry.sample() if isinstance(entry, Given) else with_go_view(sample, template)


def new_sft_slice_dataset(samples: Iterable[SFTSample]) -> SFTSliceDataset:
    """A dataset of the given samples."""
    return SFTSliceDataset(samples)


def new_jsonl_dataset(samples: Iterable[SFTSample]) -> JSONLDataset:
    """A `JSONLDataset` of the given samples."""
    return JSONLDataset(samples)


def load_jsonl_dataset(reader: DataSource, cfg: DatasetConfig | None = None) -> JSONLDataset:
    """Read an open file or a path. Unlike `load_dataset`, it accepts an empty one."""
    return JSONLDataset(_Loaded(reading_of(reader, cfg)))


def load_dataset(
    source: Data, cfg: DatasetConfig | None = None, *, split: str = "train"
) -> JSONLDataset:
    """Read a file, the `split` of a folder or Hub data set, a list of those, or any rows.

    A broken or ambiguous row raises `DataError` with its file, its line and the cause. Keys that
    are not used are named in one `DataWarning`.

    Args:
        source: A path, a name such as `openai/gsm8k:main`, a list of those, or dicts.
        cfg: How to read the rows: `columns` renames keys, and `as_chat` makes each prompt and
            response a chat.
        split: Which split of a folder or a Hub data set to read.

    Example:
        >>> rows = [{"question": "2 + 2?", "sql": "SELECT 4"}]
        >>> dataset = mlx.load_dataset(rows, mlx.DatasetConfig(columns={"response": "sql"}))
        >>> dataset.samples()[0].response
        'SELECT 4'
    """
    return JSONLDataset(_Loaded(open_data(source, cfg, split=split)))


def open_data(
    data: Data, config: DatasetConfig | None = None, *, split: str = "train", limit: int = 0
) -> Reading:
    """Start on the first `limit` samples (0 for all) of anything that can serve as a dataset.

    A dataset that can be reset is reset afterwards, so that it can be used again.
    """
    return reading_of(data, config, split, limit).check_start()


def reading_of(
    data: Data, config: DatasetConfig | None = None, split: str = "train", limit: int = 0
) -> Reading:
    """`open_data`, without a look at the rows."""
    data = source_of(data)
    if not isinstance(data, Reading):
        return Reading(data, config, split, limit)
    reading = data if config is None else data.also_as(config)
    return reading.first(limit) if limit else reading


def source_of(data: Any) -> Any:
    """The reading behind a dataset that `load_dataset` made. Other data stays as it is."""
    if type(data) is JSONLDataset and isinstance(data._samples, _Loaded) and not data._position:
        return data._samples.reading
    return data


def read_samples(
    data: Data, *, split: str = "train", limit: int = 0, needs_replies: bool = True
) -> list[SFTSample]:
    """The samples of `open_data`, as a dataset hands them out."""
    reading = reading_of(data, None, split, limit)
    if not isinstance(source_of(data), Reading):  # What is loaded stays as it was read.
        reading.needs_replies = needs_replies
    return list(_Loaded(reading.check_start()))
