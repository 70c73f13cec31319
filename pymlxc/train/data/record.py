"""One row of a data source, before it is given a meaning, and the limits on a row."""

import dataclasses
import unicodedata
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

MAX_ROW_CHARACTERS = 16 << 20
MAX_NESTING = 64
TOO_DEEP = f"the row is nested more than {MAX_NESTING} levels deep"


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


@dataclasses.dataclass(frozen=True)
class Foreign:
    """Stands for a value that JSON has no form for, such as a date or an image."""

    kind: str
    text: str

    def __repr__(self) -> str:
        return self.text


_PLAIN = frozenset([str, int, float, bool, type(None), Decimal, SpelledFloat, Foreign])
_SCALARS: tuple[tuple[type, Callable[[Any], object]], ...] = (
    (str, str.__str__),
    (int, int),
    (float, float),
)


class Record(NamedTuple):
    """A row's plain values under normalised keys, and its place, such as "train.jsonl, line 7"."""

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
    """Wrap plain data: an object, a list of token ids or a list of chat messages."""
    if isinstance(row, list) and row:
        row = {"messages" if isinstance(row[0], dict) else "input_ids": row}
    if not isinstance(row, dict):
        raise DataError(f"{origin}: a row must be an object with keys, got {row!r:.40}")
    try:
        return Record(normal_fields(row), origin)
    except DataError as error:
        raise DataError(f"{origin}: {error}") from None


def object_record(row: object, origin: str) -> Record:
    """The record of a row that may hold any Python objects."""
    with located(origin):
        row = plain_data(row)
    return make_record(row, origin)


def plain_data(value: Any, depth: int = 0) -> Any:
    """A copy made of dicts, lists, strings, numbers and None."""
    if type(value) in _PLAIN:
        return value
    if hasattr(value, "tolist"):
        return plain_data(value.tolist(), depth)
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if not isinstance(value, Mapping | list | tuple):
        kinds = (convert for kind, convert in _SCALARS if isinstance(value, kind))
        return next(kinds, _foreign)(value)
    if depth == MAX_NESTING:
        raise DataError(TOO_DEEP)
    if isinstance(value, Mapping):
        return {key: plain_data(item, depth + 1) for key, item in value.items()}
    return [plain_data(item, depth + 1) for item in value]


def _foreign(value: object) -> Foreign:
    return Foreign(type(value).__name__, "" if isinstance(value, bytes) else str(value))


@contextmanager
def located(place: str) -> Iterator[None]:
    """Put `place` before the message of a `DataError`."""
    try:
        yield
    except DataError as error:
        raise DataError(f"{place}: {error}") from None


def too_long(origin: str, advice: str = "") -> DataError:
    return DataError(
        f"{origin}: the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters{advice}"
    )
