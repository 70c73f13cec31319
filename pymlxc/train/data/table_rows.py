"""Rows from CSV and TSV, as spreadsheets and scripts write them."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from pymlxc.train.data.keys import ACCEPTED_FORMS, WHOLE_ROW_KEYS
from pymlxc.train.data.record import MAX_ROW_CHARACTERS, DataError, Record, normal_key, too_long

HEADER_SEARCH_LINES = 50
_LONGEST_HEADER = 1 << 16
_LONGEST_NAME = 256
_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\x1f"  # for a table of one column, whose text may hold any of them unquoted
_MARKDOWN_RULE = re.compile(r"[\s|:]*-[\s|:-]*")
_UNESCAPED_BAR = re.compile(r"(?<!\\)\|")

_Rows = Iterator[tuple[list[str], str]]


def read_table_rows(
    lines: Iterator[str], name: str, known: frozenset[str], as_0_1: bool = False
) -> Iterator[Record]:
    """Yield the rows below the header, which is the first line that names `known` columns.

    `as_0_1` splits cells as release 0.1.0 did, to recognise the data of its checkpoints.
    """
    # The limit is global and too low for long documents; raising it harms no other reader.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    head = list(islice(lines, HEADER_SEARCH_LINES))
    start, delimiter = _find_header(head, name, known)
    lines = chain(head[start:], lines)
    ruled = delimiter == "|" and _MARKDOWN_RULE.fullmatch("".join(head[start + 1 : start + 2]))
    # Spaces after a delimiter are layout if the header has them too, and otherwise text.
    spaced = f"{delimiter} " in head[start]
    if delimiter == "|" and (head[start].startswith("|") or (ruled and spaced)) and not as_0_1:
        rows = _markdown_rows(lines, name, start + 1)
    else:
        rows = _rows(lines, delimiter, spaced or as_0_1, name, start + 1)
    header, origin = next(rows)
    columns = _columns(header)
    for column in known:
        if columns.count(column) > 1:
            raise DataError(f"{origin}: two columns are called {column!r}; keep one")
    if ruled:
        next(rows)
    for cells, origin in rows:
        # Tables that were joined with `cat` repeat their header, perhaps in another order.
        if _repeats(cells, columns):
            columns = _columns(cells)
            continue
        if any(cell.strip() for cell in cells[len(columns) :]):
            raise DataError(
                f"{origin}: the row has {len(cells)} cells but the header has {len(columns)}; "
                f"put double quotes around text that contains {delimiter!r}"
                + " (in Markdown, write \\|)"
                * (delimiter == "|")
            )
        fields = {}
        for number, (key, cell) in enumerate(zip(columns, cells, strict=False), 1):
            # pandas writes its index first, under no name.
            if key or (cell.strip() and not (number == 1 and cell.isdigit()) and not as_0_1):
                fields[key or f"column_{number}"] = cell
        yield Record(fields, origin)


def looks_like_a_table(head: list[str], known: frozenset[str]) -> bool:
    """Whether the first lines of a text file have a header, or all have the same tabs."""
    filled = [line.strip() for line in head if line.strip()]
    tabs = {line.count("\t") for line in filled}
    return (
        any(normal_key(line) in WHOLE_ROW_KEYS for line in filled[:1])
        or any(len(known.intersection(_best_split(line, known)[0])) > 1 for line in filled)
        or (len(tabs) == 1 and 0 not in tabs)
    )


def _columns(cells: list[str]) -> list[str]:
    return [normal_key(cell.lstrip("\ufeff")) for cell in cells]


def _repeats(cells: list[str], columns: list[str]) -> bool:
    """Whether a row names the same columns as the header. With one column, it is only a word."""
    if not len(cells) == len(columns) > 1 or max(map(len, cells)) > _LONGEST_NAME:
        return False
    return sorted(_columns(cells)) == sorted(columns)


def _find_header(lines: list[str], name: str, known: frozenset[str]) -> tuple[int, str]:
    """The header's index and delimiter. Two known names beat one, which a title may have too."""
    found, stands_alone = None, False
    for index, line in enumerate(lines):
        names, delimiter = _best_split(line, known)
        ours = known.intersection(names)
        if ours and found is None:
            found, stands_alone = index, not ours.isdisjoint(WHOLE_ROW_KEYS)
        if found is None or len(ours) < 2:
            continue
        between = "".join(lines[found + 1 : index])
        if not (stands_alone and between.strip(_DELIMITERS + " \n")):
            return index, delimiter
        if between.count('"') % 2 == 0:  # or else this line is inside a cell
            raise DataError(
                f"{name}: line {found + 1} and line {index + 1} could each be the header; delete "
                f"the lines above line {index + 1}, or put double quotes around its text"
            )
    if found is None:
        first = next((line.strip() for line in lines if line.strip()), "")
        raise DataError(
            f"{name}: no header in the first {HEADER_SEARCH_LINES} lines (the first is "
            f"{first[:60]!r}); the columns of a table must be one of: {ACCEPTED_FORMS}"
        )
    return found, _best_split(lines[found], known)[1]


def _best_split(line: str, known: frozenset[str]) -> tuple[list[str], str]:
    """The line's names, and the delimiter that gives the most that we know."""
    splits = [(_names(line[:_LONGEST_HEADER], each), each) for each in _DELIMITERS]
    names, delimiter = max(splits, key=lambda split: len(known.intersection(split[0])))
    return names, delimiter if len(names) > 1 else _NO_DELIMITER


def _names(line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [normal_key(cell) for cell in cells]


def _markdown_rows(lines: Iterable[str], name: str, first_line: int) -> _Rows:
    """Markdown has no quoting: it pads its cells, and writes a bar in one as `\\|`."""
    for number, line in enumerate(lines, first_line):
        cells = _UNESCAPED_BAR.split(line.strip().removeprefix("|"))
        if any(cell.strip() for cell in cells):
            cells = cells if cells[-1] else cells[:-1]
            yield [cell.strip().replace("\\|", "|") for cell in cells], f"{name}, line {number}"


def _rows(lines: Iterable[str], delimiter: str, spaced: bool, name: str, first_line: int) -> _Rows:
    """Each row that is not blank, with the place where it starts."""
    origin, size = "", 0

    def measured() -> Iterator[str]:
        nonlocal size
        for line in lines:
            size += len(line)
            if size > MAX_ROW_CHARACTERS:
                raise too_long(origin, "; is a double quote never closed?")
            yield line

    reader = csv.reader(measured(), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    while True:
        origin, size = f"{name}, line {first_line + reader.line_num}", 0
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise DataError(
                f"{origin}: {error}; a cell that starts with a double quote must end with one, "
                "and the quotes inside it must be doubled"
            ) from None
        if cells is None:
            return
        if any(cell.strip() for cell in cells):
            yield cells, origin
