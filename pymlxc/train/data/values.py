"""The values in a record: text, switches, and lists or objects that a cell may hold as text."""

import ast
import math
import warnings
from decimal import Decimal
from typing import Any

from pymlxc.train.data.json_rows import parse_json_cell
from pymlxc.train.data.record import DataError, Foreign, SpelledFloat, normal_fields, plain_data

TEXT_KEYS = ("text", "value", "content")
_TEXT_PART_TYPES = ("text", "input_text", "output_text")
_SWITCHES = {
    **dict.fromkeys(["true", "1", "1.0", "yes"], True),
    **dict.fromkeys(["false", "0", "0.0", "no"], False),
}


def is_missing(value: object) -> bool:
    """Whether a value is null, or the NaN that pandas writes for an empty cell."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_filled(value: object) -> bool:
    """Whether a value is neither missing, blank nor an empty list or object."""
    if isinstance(value, str):
        return bool(value) and not value.isspace()
    return bool(value) if isinstance(value, (list, dict)) else not is_missing(value)


def as_text(value: Any, key: str) -> str:
    """A string as it is, a number, or a list of text parts. Null is empty."""
    if isinstance(value, str):
        text = value
    elif isinstance(value, list):
        text = "".join(_part_text(part, key, len(value)) for part in value)
    else:
        text = _part_text(value, key, 1)
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise DataError(
                f"{key!r} holds half of a surrogate pair, {text[error.start]!a}, which is not text"
            ) from None
    return text


def as_switch(value: object) -> bool | None:
    """True or false, however a file spells it, or None for any other value."""
    return _SWITCHES.get(str(value).strip().lower())


def as_list(value: Any, key: str) -> list[Any]:
    """A list, or a cell that holds one. Null and a blank cell are empty."""
    if not is_filled(value):
        return []
    value = parsed(value, repr(key))
    if not isinstance(value, list):
        raise DataError(f"{key!r} must be a list, got {value!r:.40}")
    return value


def parsed(value: Any, what: str) -> Any:
    """What a string holds as JSON, or in the Python notation that pandas writes into cells."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json_cell(value)
    except DataError:
        raise
    except ValueError as error:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of unknown escapes
                return plain_data(ast.literal_eval(value.strip()))
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            raise DataError(
                f"{what} is not valid JSON ({error}), nor Python's notation for plain lists and "
                f"dicts: {value[:40]!r}; write it with json.dumps"
            ) from None


def without_nulls(value: Any, keep: tuple[str, ...] = ()) -> Any:
    """A value without the null keys that Arrow adds to give all objects the same keys."""
    if isinstance(value, list):
        return [without_nulls(item, keep) for item in value]
    if isinstance(value, dict):
        return {k: without_nulls(v, keep) for k, v in value.items() if v is not None or k in keep}
    return value


def _scalar_text(value: object, key: str) -> str:
    if is_missing(value):
        return ""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, SpelledFloat):
        return value.spelling
    if isinstance(value, str | int | float | Decimal):
        return str(value)
    kind = value.kind if isinstance(value, Foreign) else type(value).__name__
    raise DataError(f"{key!r} must be text or a number, not {kind}")


def _part_text(part: object, key: str, count: int) -> str:
    if isinstance(part, dict):
        fields = normal_fields(part)
        kind = str(fields.get("type") or "text").lower()
        names = TEXT_KEYS if fields.get("type") else ("text",)
        if kind in _TEXT_PART_TYPES and not fields.keys().isdisjoint(names):
            return next(filter(None, (_scalar_text(fields.get(name), key) for name in names)), "")
        what = "an object with no 'text'" if kind == "text" else f"a part of type {kind!r}"
        raise DataError(f"{key!r} holds {what}; only text can be trained on")
    if count > 1:
        # ["Paris", "paris"] may be pieces of one text or alternatives, and only the user knows.
        raise DataError(
            f"{key!r} is a list of {count} values; give one text, or parts such as "
            '{"type": "text", "text": "..."}'
        )
    return _scalar_text(part, key)
