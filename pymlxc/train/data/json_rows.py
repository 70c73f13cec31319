"""Rows from JSON: one on each line, indented one after another, or in one array."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pymlxc.train.data.keys import KNOWN_KEYS
from pymlxc.train.data.record import (
    MAX_NESTING,
    MAX_ROW_CHARACTERS,
    TOO_DEEP,
    DataError,
    Record,
    SpelledFloat,
    make_record,
    normal_key,
    too_long,
)

# Files that were joined with `cat` keep their byte order marks, and DOS tools add a Ctrl-Z.
_BETWEEN_ROWS = re.compile(r"[\s\ufeff\x1a,]*")
_LIST_OF_NUMBERS = re.compile(r"\[\s*[-\d]")
_LIST_OF_OBJECTS = re.compile(r"\[\s*(?=\{)")
_OBJECT_LINE = re.compile(r"\n(\{.*)")
_OPENING_ROLES = ("system", "developer", "user", "human")
_LOOK_AHEAD = 256


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise DataError(f"the key {key!r} appears twice")
    return fields


_DECODER = json.JSONDecoder(parse_float=SpelledFloat, object_pairs_hook=_unique_keys)


def read_json_rows(chunks: Iterator[str], name: str, known: frozenset[str]) -> Iterator[Record]:
    """Yield the rows as they are read, holding the text of only one at a time."""
    scanner = _Scanner(chunks, name)
    while scanner.skip(_BETWEEN_ROWS):
        if scanner.at_array_of_rows():
            yield from _array_rows(scanner)
        else:
            for record in scanner.records():
                yield from _unwrap(record, known) if known.isdisjoint(record.fields) else (record,)


def parse_json_cell(text: str) -> Any:
    """Parse a table cell or a string that holds JSON, under the same limits as a row."""
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise DataError(TOO_DEEP) from None
    _check_nesting(value)
    return value


def _may_be_too_deep(text: str) -> bool:
    return text.count("{") + text.count("[") > MAX_NESTING


def _check_nesting(value: object) -> None:
    """Refuse containers that lie more than MAX_NESTING deep."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    raise DataError(TOO_DEEP)


def _array_rows(scanner: "_Scanner") -> Iterator[Record]:
    opened = scanner.origin()
    scanner.advance(1)
    index = 0
    while (character := scanner.skip(_BETWEEN_ROWS)) != "]":
        if not character:
            raise DataError(f"{opened}: the array is never closed; is the file cut short?")
        index += 1
        yield scanner.record(f" (row {index})")
    scanner.advance(1)


def _unwrap(record: Record, known: frozenset[str]) -> Iterator[Record]:
    """The rows of a document such as {"version": 1, "data": [...]}, or else the record itself."""
    lists = [(key, rows) for key, rows in record.fields.items() if _holds_rows(rows, known)]
    if len(lists) == 1:
        key, rows = lists[0]
        for index, row in enumerate(rows, 1):
            yield make_record(row, f"{record.origin} (row {index} of {key!r})")
        return
    yield record


def _holds_rows(value: object, known: frozenset[str]) -> bool:
    rows = (row for row in value if isinstance(row, dict)) if isinstance(value, list) else ()
    return any(normal_key(key) in known for row in rows for key in row)


def _opens_a_chat(first: dict[str, Any]) -> bool:
    """Whether an array's first object is a message. A row may have a "role" column too."""
    fields = {normal_key(key): value for key, value in first.items()}
    role = str(fields.get("role", fields.get("from"))).lower()
    has_content = not fields.keys().isdisjoint(("content", "value", "text"))
    return role in _OPENING_ROLES and has_content and fields.keys() & KNOWN_KEYS <= {"text"}


class _Scanner:
    """A window on the text that moves forward, counting lines."""

    def __init__(self, chunks: Iterator[str], name: str) -> None:
        self._chunks, self._name = chunks, name
        self._text, self._position, self._line = "", 0, 1

    def origin(self) -> str:
        return f"{self._name}, line {self._line}"

    def advance(self, count: int) -> None:
        self._line += self._text.count("\n", self._position, self._position + count)
        self._position += count

    def skip(self, filler: re.Pattern[str]) -> str:
        """Move past `filler`, and return the next character, or "" at the end."""
        while True:
            match = filler.match(self._text, self._position)
            assert match is not None  # the pattern matches the empty string
            self.advance(match.end() - self._position)
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def at_array_of_rows(self) -> bool:
        """Whether an array starts here that is not itself a row, of token ids or of messages."""
        if self._text[self._position] != "[":
            return False
        while len(self._text) - self._position < _LOOK_AHEAD and self._read_more():
            pass
        if opening := _LIST_OF_OBJECTS.match(self._text, self._position):
            with suppress(DataError):  # it is raised again, with its place, when the row is read
                return not _opens_a_chat(self._decode("", len(opening[0]))[0])
        return not _LIST_OF_NUMBERS.match(self._text, self._position)

    def records(self) -> Iterator[Record]:
        """The next row, and by a shorter way those after it that are plain lines of JSONL."""
        yield self.record()
        while line := _OBJECT_LINE.match(self._text, self._position):
            text = line[1]
            if _may_be_too_deep(text):
                return
            try:
                value, end = _DECODER.raw_decode(text)
            except ValueError:
                return
            if end < len(text) or end > MAX_ROW_CHARACTERS:
                return
            self._position, self._line = line.end(), self._line + 1
            yield make_record(value, self.origin())

    def record(self, detail: str = "") -> Record:
        origin = self.origin() + detail
        value, end = self._decode(origin)
        if end - self._position > MAX_ROW_CHARACTERS:
            raise too_long(origin)
        self.advance(end - self._position)
        return make_record(value, origin)

    def _decode(self, origin: str, ahead: int = 0) -> tuple[Any, int]:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._position + ahead)
                if _may_be_too_deep(self._text[self._position : end]):
                    _check_nesting(value)
                return value, end
            except RecursionError:
                raise DataError(f"{origin}: {TOO_DEEP}") from None
            except json.JSONDecodeError as error:
                # A row that the window cuts off fails in its last line; other failures are real.
                if "\n" in error.doc[error.pos :]:
                    raise self._invalid(origin, error) from None
                if len(self._text) - self._position > MAX_ROW_CHARACTERS:
                    raise too_long(origin) from None
                failure = self._invalid(origin, error)
                if not self._read_more():
                    raise failure from None
            except ValueError as error:
                raise DataError(f"{origin}: {error}") from None

    def _invalid(self, origin: str, error: json.JSONDecodeError) -> DataError:
        line = self._line + self._text.count("\n", self._position, error.pos)
        place = "" if line == self._line else f" in line {line}"
        found = self._text[error.pos : error.pos + 20].partition("\n")[0]
        near = f"near {found!r}" if found else "at the end of the line"
        return DataError(f"{origin}: not valid JSON: {error.msg.removesuffix(' at')} {near}{place}")

    def _read_more(self) -> bool:
        """At least double the unread text, so that retrying a long row stays linear."""
        pieces = [self._text[self._position :]]
        wanted = max(1, len(pieces[0]))
        for chunk in self._chunks:
            pieces.append(chunk)
            wanted -= len(chunk)
            if wanted <= 0:
                break
        self._text, self._position = "".join(pieces), 0
        return len(pieces) > 1
