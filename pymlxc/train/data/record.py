"""One row of a data source, before it is given a meaning, and the limits on a row."""

import unicodedata
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

MAX_ROW_CHARACTERS = 16 << 20
MAX_NESTING = 64


class DataError(ValueError):
    """Training data that is broken or ambiguous. The message names the place and the cause."""


class DataWarning(UserWarning):
    """Part of the training data is not used as it stands. The message says which, and why."""


class SpelledFloat(float):
    """A number that remembers its spelling, so that the answer 2.50 is not taught as 2.5."""

    spelling: str

    def __new__(cls, spelling: str) -> "SpelledFloat":
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number


@dataclass(frozen=True, slots=True)
class Record:
    """A row's values under normalised keys, and its place, such as "train.jsonl, line 7"."""

    fields: dict[str, Any]
    origin: str


@lru_cache(maxsize=256, typed=True)
def normal_key(key: Hashable) -> str:
    """A key or column name in lower case, with underscores between its words."""
    return "_".join(unicodedata.normalize("NFKC", str(key)).lower().replace("-", " ").split())


def normal_fields(row: Mapping[Any, Any]) -> dict[str, Any]:
    """The row under normalised keys. Two keys that differ only in spelling are refused."""
    fields = {normal_key(key): value for key, value in row.items()}
    if len(fields) < len(row):
        seen: dict[str, object] = {}
        for key in row:
            if (earlier := seen.setdefault(normal_key(key), key)) is not key:
                raise DataError(f"the keys {earlier!r} and {key!r} mean the same; keep one")
    return fields


def make_record(row: object, origin: str) -> Record:
    """Wrap a mapping, a list of token ids or a list of chat messages."""
    if hasattr(row, "tolist"):
        row = row.tolist()
    if isinstance(row, list | tuple) and row:
        row = {"messages" if isinstance(row[0], Mapping) else "input_ids": row}
    if not isinstance(row, Mapping):
        raise DataError(f"{origin}: a row must be an object with keys, got {row!r:.40}")
    try:
        return Record(normal_fields(row), origin)
    except DataError as error:
        raise DataError(f"{origin}: {error}") from None


def too_long(origin: str, advice: str = "") -> DataError:
    return DataError(
        f"{origin}: the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters{advice}"
    )
