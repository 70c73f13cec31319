"""Bytes to text, a piece at a time, whatever the encoding and the line ends."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import IO, Any

from pymlxc.train.data.record import MAX_ROW_CHARACTERS, DataError, too_long

_CHUNK = 1 << 18
_OPENING_FENCE = re.compile(r"```\w*[ \t]*(?=\n)")
_CLOSING_FENCE = re.compile(r"\n```\s*\Z")
_HELD_BACK = 64
_OTHER_FORMATS = {
    b"\x28\xb5\x2f\xfd": "a Zstandard archive; unpack it first",
    b"\x1f\x8b": "compressed twice; unpack it first",
    b"PK\x03\x04": "a zip archive or a spreadsheet; export it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; export it as CSV",
}


def text_chunks(stream: IO[Any], name: str, encoding: str | None = None) -> Iterator[str]:
    """The text of a binary or text stream, without a byte order mark and with `\\n` line ends."""
    piece = stream.read(_CHUNK)
    decoder = None
    if isinstance(piece, bytes):
        encoding = _detect(piece, name, encoding)
        decoder = codecs.getincrementaldecoder(encoding)()
    newlines = io.IncrementalNewlineDecoder(decoder, translate=True)
    line, first = 1, True
    while True:
        try:
            text = newlines.decode(piece, final=not piece)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(error.encoding, "ignore").count("\n")
            raise DataError(
                f"{name}, line {line}: the text is not {error.encoding.upper()}; save the file as "
                "UTF-8, or name its encoding (such as --encoding cp1252)"
            ) from None
        if text:
            yield text.removeprefix("\ufeff") if first else text
            line, first = line + text.count("\n"), False
        if not piece:
            return
        piece = stream.read(_CHUNK)


def unfenced(chunks: Iterator[str]) -> Iterator[str]:
    """The text without the Markdown code fence that a chat assistant's answer puts around it."""
    head = next(chunks, "")
    opening = _OPENING_FENCE.match(head)
    if opening is None:
        yield from chain([head], chunks)
        return
    held = head[opening.end() :]
    for chunk in chunks:
        yield held[:-_HELD_BACK]
        held = held[-_HELD_BACK:] + chunk
    yield _CLOSING_FENCE.sub("", held)


def text_lines(chunks: Iterator[str], name: str) -> Iterator[str]:
    """Each line with its end. One that is longer than a row may be is refused."""
    unfinished: list[str] = []
    size, number = 0, 1
    for chunk in chunks:
        *ended, rest = chunk.split("\n")
        for piece in ended:
            yield "".join([*unfinished, piece, "\n"])
            unfinished, size, number = [], 0, number + 1
        unfinished.append(rest)
        size += len(rest)
        if size > MAX_ROW_CHARACTERS:
            raise too_long(f"{name}, line {number}")
    if last := "".join(unfinished).rstrip("\x1a"):
        yield last


def _detect(head: bytes, name: str, encoding: str | None) -> str:
    for magic, what in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise DataError(f"{name} is {what}")
    found = json.detect_encoding(head)
    # These three mean a mark, which outranks the caller, whose one setting may cover several files.
    if encoding is None or found in ("utf-8-sig", "utf-16", "utf-32"):
        return found
    try:
        "a".encode(encoding)
    except LookupError:
        raise ValueError(f"unknown text encoding {encoding!r}") from None
    return encoding
