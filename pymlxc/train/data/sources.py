"""Where rows come from: a file, a folder of splits, an open stream or an iterable."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import IO, Any, TypeGuard

from pymlxc.common.records import StrPath
from pymlxc.train.data.decoding import text_chunks, unfenced
from pymlxc.train.data.json_rows import read_json_rows
from pymlxc.train.data.record import DataError, Record
from pymlxc.train.data.table_rows import read_table_rows

DataSource = StrPath | IO[Any] | Iterable[Any]

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
_SPLIT_NAMES = {"train": ("train", "training"), "valid": ("valid", "validation", "val", "dev")}
_STARTS_AS_JSON = re.compile(r'\s*(\{|\[\s*([-\d{\[\]"]|$))')


def read_records(source: DataSource, encoding: str | None = None) -> Iterator[Record]:
    """Yield the rows of a file, a folder's train file or a stream. Callers deal with `is_rows`.

    Files are JSONL, JSON, CSV or TSV, in UTF-8, UTF-16, UTF-32 or the given `encoding`.
    """
    if isinstance(source, str | os.PathLike):
        path = split_file(source, "train")
        with path.open("rb") as stream:
            yield from _stream_records(stream, str(path), encoding)
    elif hasattr(source, "read"):
        reader: Any = source
        yield from _stream_records(reader, source_name(source), encoding)
    else:
        advice = "; pass one split of it" if isinstance(source, Mapping) else ""
        if _is_frame(source):
            advice = '; pass its rows as dicts, as to_dict("records") gives them in pandas'
        raise TypeError(
            "data must be a path, an open file or an iterable of rows, "
            f"not {type(source).__name__}{advice}"
        )


def is_rows(source: object) -> TypeGuard[Iterable[Any]]:
    """Whether iterating over `source` gives rows, not characters, lines, keys or columns."""
    gives_other_things = isinstance(source, str | bytes | Mapping) or hasattr(source, "read")
    return isinstance(source, Iterable) and not gives_other_things and not _is_frame(source)


def _is_frame(source: object) -> bool:
    """A data frame iterates over its columns."""
    return hasattr(source, "columns") and hasattr(source, "to_dict")


def source_name(source: object) -> str:
    """What messages call a source."""
    name = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
    return os.fspath(name) if isinstance(name, str | os.PathLike) else "the data"


def split_file(path: StrPath, split: str) -> Path:
    """`path` itself, or if it is a folder, the file of its "train" or "valid" split."""
    if not os.fspath(path):  # which would stand for the working directory
        raise ValueError(f"the path of the {split} data is empty")
    path = Path(path).expanduser()
    if not path.is_dir():
        return path
    found = find_split(path, split)
    if found is None:
        raise FileNotFoundError(
            f"the folder {path} holds no {split}.jsonl, {split}.json, {split}.csv or {split}.tsv"
        )
    return found


def find_split(folder: StrPath, split: str) -> Path | None:
    """The file of the "train" or "valid" split in a folder, if there is one."""
    if split not in _SPLIT_NAMES:
        raise ValueError(f"split must be 'train' or 'valid', got {split!r}")
    found = sorted(
        path
        for path in Path(folder).expanduser().iterdir()
        if path.stem.lower() in _SPLIT_NAMES[split]
        and path.suffix.lower() in _JSON_SUFFIXES + _TABLE_SUFFIXES
    )
    if len(found) > 1:
        names = " and ".join(path.name for path in found)
        raise DataError(f"the folder {folder} holds {names}; name the file that you mean")
    return found[0] if found else None


def _stream_records(stream: IO[Any], name: str, encoding: str | None) -> Iterator[Record]:
    chunks = unfenced(text_chunks(stream, name, encoding))
    head = next(chunks, "")
    suffix = Path(name).suffix.lower()
    if suffix in _JSON_SUFFIXES or not head.strip() or _STARTS_AS_JSON.match(head):
        return read_json_rows(chain([head], chunks), name)
    return read_table_rows(chain([head], chunks), name)
