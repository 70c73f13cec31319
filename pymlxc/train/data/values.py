"""The values in a row: text in its many forms, and lists."""

import math
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from pymlxc.train.data.json_rows import parse_json_cell
from pymlxc.train.data.record import DataError, SpelledFloat, normal_fields

_TEXT_PART_TYPES = ("text", "input_text", "output_text")


def is_missing(value: object) -> bool:
    """Whether a value is null, or the NaN that pandas writes for an empty cell."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_text(value: Any, key: str) -> str:
    """A string, a number or a list of text parts, as trimmed text. Null is empty."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        text = "".join(_part_text(part, key, len(value)) for part in value)
    elif isinstance(value, Mapping):
        text = _part_text(value, key, 1)
    else:
        text = _scalar_text(value, key)
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise DataError(
                f"{key!r} holds half of a surrogate pair, {text[error.start]!a}, which is not text"
            ) from None
    return text.strip()


def as_list(value: Any, key: str) -> list[Any]:
    """A list, an array, or a cell that holds a JSON list. Null and a blank cell are empty."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if is_missing(value) or (isinstance(value, str) and not value.strip()):
        return []
    if isinstance(value, str):
        try:
            value = parse_json_cell(value)
        except ValueError as error:
            raise DataError(f"{key!r} must be a list, or a list as JSON text: {error}") from None
    if not isinstance(value, list | tuple):
        raise DataError(f"{key!r} must be a list, got {value!r:.40}")
    return list(value)


def first_text(fields: Mapping[str, Any], keys: tuple[str, ...]) -> str:
    """The text of the first of `keys` that has any."""
    for key in keys:
        if key in fields and (text := as_text(fields[key], key)):
            return text
    return ""


def _scalar_text(value: object, key: str) -> str:
    if isinstance(value, str):
        return value
    if is_missing(value):
        return ""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, SpelledFloat):
        return value.spelling
    if isinstance(value, int | float | Decimal):
        return str(value)
    raise DataError(f"{key!r} must be text or a number, not {type(value).__name__}")


def _part_text(part: object, key: str, count: int) -> str:
    if isinstance(part, Mapping):
        fields = normal_fields(part)
        kind = str(fields.get("type") or "text").lower()
        if kind in _TEXT_PART_TYPES and "text" in fields:
            return _scalar_text(fields["text"], key)
        what = "an object" if kind == "text" else f"a part of type {kind!r}"
        raise DataError(f"{key!r} holds {what}; only text can be trained on")
    if count > 1:
        # ["Paris", "paris"] may be pieces of one text or alternatives, and only the user knows.
        raise DataError(
            f"{key!r} is a list of {count} values; give one text, or parts such as "
            '{"type": "text", "text": "..."}'
        )
    return _scalar_text(part, key)
