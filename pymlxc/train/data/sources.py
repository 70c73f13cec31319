"""Where records come from: files, folders, the Hub, open streams, or rows in memory."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, islice
from numbers import Real
from pathlib import Path
from typing import IO, Any, Protocol, TypeGuard, runtime_checkable

from pymlxc.common.records import StrPath
from pymlxc.train.data.files import file_records
from pymlxc.train.data.hub import NoSuchSplitError, hub_files, hub_rows, is_hub_name
from pymlxc.train.data.keys import KNOWN_KEYS
from pymlxc.train.data.record import Record
from pymlxc.train.data.sample import SFTSample
from pymlxc.train.data.splits import SPLIT_NAMES, folder_files

DataSource = StrPath | IO[Any] | Iterable[Any]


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


class Places(list[StrPath]):
    """Paths or Hub names, where a plain list of strings could be taken for prompts."""


def source_rows(
    source: Data, split: str, encoding: str | None, known: frozenset[str] = KNOWN_KEYS
) -> Iterator[Any]:
    """The `Record`s of files and streams, or else whatever the source holds."""
    if split not in SPLIT_NAMES:
        raise ValueError(f"split must be 'train' or 'valid', got {split!r}")
    if places := named_places(source):
        found = [(place, place_files(place, split)) for place in places]
        return chain.from_iterable(_place_records(*each, encoding, known) for each in found)
    if isinstance(source, SFTDataset):
        return _drain(source)
    if hasattr(source, "read"):
        return file_records(source, source_name(source), encoding, known)
    if _is_rows(source):
        return iter(source)
    advice = "; pass one split of it" if isinstance(source, Mapping) else ""
    if _is_frame(source):
        advice = '; pass its rows as dicts, as to_dict("records") gives them in pandas'
    raise TypeError(
        "data must be a path, an open file or an iterable of rows, "
        f"not {type(source).__name__}{advice}"
    )


def _place_records(
    place: StrPath, files: list[Path], encoding: str | None, known: frozenset[str]
) -> Iterator[Record]:
    def records() -> Iterator[Record]:
        return (record for file in files for record in path_records(file, encoding, known))

    if not (isinstance(place, str) and is_hub_name(place)):
        return records()
    rows = hub_rows(place, lambda: sum(1 for _ in records()))
    return islice(records(), rows.start, rows.stop)


def path_records(
    path: Path, encoding: str | None, known: frozenset[str] = KNOWN_KEYS, as_0_1: bool = False
) -> Iterator[Record]:
    with path.open("rb") as stream:
        yield from file_records(stream, str(path), encoding, known, as_0_1)


def named_places(source: object) -> list[StrPath]:
    """The paths or Hub names that a source is, alone or as a list. Other sources have none."""
    places: list[Any] = list(source) if isinstance(source, list | tuple) else [source]
    return places if all(isinstance(place, str | os.PathLike) for place in places) else []


def place_files(place: StrPath, split: str) -> list[Path]:
    """A file itself, or the files of the split of a folder or of a data set on the Hub."""
    if not os.fspath(place):  # which would stand for the working directory
        raise ValueError(f"the path of the {split} data is empty")
    if isinstance(place, str) and is_hub_name(place):
        return hub_files(place, split)
    path = Path(place).expanduser()
    if not path.is_dir():
        path.stat()  # the last of several files should not be missed only after reading the rest
        return [path]
    if files := folder_files(path, split):
        return files
    raise FileNotFoundError(
        f"the folder {path} holds no {split}.jsonl, nor another file of its {split} split"
    )


def validation_source(source: object, valid: Data | float | None) -> Data | float | None:
    """`valid`, or else the valid splits of the folders and Hub data sets that `source` names."""
    if isinstance(valid, Real):
        if not 0 < float(valid) < 1:
            raise ValueError(f"valid must be data, or a share between 0 and 1, got {valid}")
        return float(valid)
    if valid is not None:
        return valid
    files = []
    for place in named_places(source):
        if isinstance(place, str) and is_hub_name(place):
            with suppress(NoSuchSplitError):
                found = hub_files(place, "valid")
                files += found if found != hub_files(place, "train") else []
        elif os.fspath(place) and Path(place).expanduser().is_dir():
            files += folder_files(Path(place).expanduser(), "valid")
    return files or None


def source_name(source: object) -> str:
    """What messages call a source."""
    places = named_places(source) or named_places(getattr(source, "name", None))
    return ", ".join(os.fspath(place) for place in places) or "the data"


def _drain(dataset: SFTDataset) -> Iterator[SFTSample]:
    while True:
        sample, found = dataset.next()
        if not found:
            return
        yield sample


def _is_rows(source: object) -> TypeGuard[Iterable[Any]]:
    """Whether iterating over `source` gives rows, not bytes, keys or columns."""
    gives_other_things = isinstance(source, bytes | Mapping) or _is_frame(source)
    return isinstance(source, Iterable) and not gives_other_things


def _is_frame(source: object) -> bool:
    """A data frame iterates over its columns."""
    return hasattr(source, "columns") and hasattr(source, "to_dict")
