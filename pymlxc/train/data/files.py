"""The records of one open file, in whichever format its first bytes and its name show."""

import bz2
import gzip
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import IO, Any

from pymlxc.train.data.arrow_rows import ARROW_MAGIC, read_arrow_rows
from pymlxc.train.data.decoding import text_chunks, text_lines, unfenced
from pymlxc.train.data.json_rows import read_json_rows
from pymlxc.train.data.keys import KNOWN_KEYS
from pymlxc.train.data.record import DataError, Record
from pymlxc.train.data.splits import JSON_SUFFIXES, stem_and_suffix
from pymlxc.train.data.table_rows import HEADER_SEARCH_LINES, looks_like_a_table, read_table_rows

_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ": lzma.open,
}
_TEXT_SUFFIXES = (".txt", ".text")
_STARTS_AS_JSON = re.compile(r'\s*(\{|\[\s*([-\d{\[\]"]|$))')
# Prose may start with a bracket too, as in "[1] The tide".
_TEXT_IS_JSON = re.compile(r'\s*(\[\s*)*(\{\s*"|\d+\s*,\s*\d)')


def file_records(
    stream: Any,
    name: str,
    encoding: str | None = None,
    known: frozenset[str] = KNOWN_KEYS,
    as_0_1: bool = False,
) -> Iterator[Record]:
    """Yield the records of a binary or text stream. `known` names the columns of a header."""
    try:
        stream, head = _peek(stream)
        for magic, unpack in _UNPACKERS.items():
            if head.startswith(magic):
                stream, head = _peek(unpack(stream), rewind=False)
                break
        if head.startswith(ARROW_MAGIC):
            yield from read_arrow_rows(stream, name, head)
        else:
            yield from _text_records(
                unfenced(text_chunks(stream, name, encoding)), name, known, as_0_1
            )
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        # gzip and bz2 report bad data as an OSError, but without the system's error number.
        if getattr(error, "errno", None) is not None:
            raise
        raise DataError(f"{name} is damaged or cut short: {error}") from None


def _text_records(
    chunks: Iterator[str], name: str, known: frozenset[str], as_0_1: bool
) -> Iterator[Record]:
    start = next(chunks, "")
    chunks, suffix = chain([start], chunks), stem_and_suffix(name)[1]
    is_json = _TEXT_IS_JSON if suffix in _TEXT_SUFFIXES else _STARTS_AS_JSON
    if suffix in JSON_SUFFIXES or not start.strip() or is_json.match(start):
        return read_json_rows(chunks, name, known)
    lines = text_lines(chunks, name)
    head = list(islice(lines, HEADER_SEARCH_LINES))
    lines = chain(head, lines)
    if suffix not in _TEXT_SUFFIXES or looks_like_a_table(head, known):
        return read_table_rows(lines, name, known, as_0_1)
    return (
        Record({"text": line.removesuffix("\n")}, f"{name}, line {number}")
        for number, line in enumerate(lines, 1)
        if line.strip()
    )


def _peek(stream: IO[Any], rewind: bool = True) -> tuple[Any, bytes]:
    """A stream that still has its first bytes, and those bytes. Text has none."""
    head = stream.read(8)
    if isinstance(head, bytes) and rewind and getattr(stream, "seekable", bool)():
        stream.seek(-len(head), 1)
        return stream, head
    return _Rejoined(head, stream), head if isinstance(head, bytes) else b""


class _Rejoined:
    """A stream that cannot seek, with what was read from it put back."""

    def __init__(self, head: Any, rest: IO[Any]) -> None:
        self._head, self._rest = head, rest

    def seekable(self) -> bool:
        return False

    def read(self, size: int = -1) -> Any:
        if 0 <= size <= len(self._head):
            piece, self._head = self._head[:size], self._head[size:]
            return piece
        piece, self._head = self._head, self._head[:0]
        return piece + self._rest.read(size if size < 0 else size - len(piece))
