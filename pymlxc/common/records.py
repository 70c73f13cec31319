"""Dataclasses as the JSON that Go's encoding/json writes, and the reader of JSON files.

A field's metadata plays the part of Go's struct tag. Tags combine with `|`:

    ok: bool = field(default=False, metadata=key("valid"))
    elapsed: float = field(default=0.0, metadata=DURATION | OMITEMPTY)
"""

import hashlib
import json
import math
import os
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import MISSING, Field, fields, is_dataclass
from enum import Enum
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
StrPath = str | os.PathLike[str]

OMITEMPTY: dict[str, Any] = {"omitempty": True}
"""Leave the field out when it is None, zero, false or empty."""
SKIP: dict[str, Any] = {"skip": True}
"""Never write or read the field: Go's `json:"-"`."""
DURATION: dict[str, Any] = {"duration": True}
"""Float seconds in Python, integer nanoseconds in JSON."""

MAX_TEXT_BYTES = 64 << 20
_NANOSECONDS = 1e9
_UNTAGGED: set[type] = set()


def key(name: str) -> dict[str, Any]:
    """The tag of a field whose JSON key is not its Python name."""
    return {"key": name}


def untagged(cls: type[T]) -> type[T]:
    """Mark a dataclass whose Go twin has no tags, so that `num_layers` is `NumLayers` in JSON."""
    _UNTAGGED.add(cls)
    return cls


def to_json(record: Any) -> dict[str, Any]:
    """Turn a dataclass into plain JSON values. NaN and infinity, which JSON lacks, become null."""
    result = {}
    for field in fields(record):
        value = getattr(record, field.name)
        if field.metadata.get("skip") or (field.metadata.get("omitempty") and _is_empty(value)):
            continue
        if field.metadata.get("duration") and value is not None:
            value = round(value * _NANOSECONDS)
        result[_json_key(type(record), field)] = plain(value)
    return result


def plain(value: Any) -> Any:
    """Turn any nest of dataclasses, enums, paths and NumPy values into plain JSON values."""
    if is_dataclass(value):
        return to_json(value)
    if isinstance(value, Enum):
        return value.value if isinstance(value.value, str) else str(value)
    if isinstance(value, Mapping):
        return {plain(name): plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def from_json(cls: type[T], data: Any) -> T:
    """Build the dataclass `cls` from a JSON object.

    As in Go, unknown keys are ignored and a missing or null key keeps the field's default.
    A value of the wrong type raises ValueError with its key.
    """
    record: T = _decode(cls, data, cls.__name__)
    return record


def read_text(path: StrPath, limit: int = MAX_TEXT_BYTES) -> str:
    """Read UTF-8, UTF-16 or UTF-32 text. Line ends become `\\n`."""
    size = Path(path).stat().st_size
    if size > limit:
        raise ValueError(f"{path} is {size:,} bytes long; the limit is {limit:,}")
    data = Path(path).read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        problem = f"is not {error.encoding.upper()} text (see byte {error.start})"
        raise ValueError(f"{path} {problem}; save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: StrPath, limit: int = MAX_TEXT_BYTES) -> dict[str, Any]:
    """Read a file of at most `limit` bytes that holds one JSON object. Errors name the file."""
    try:
        value = json.loads(read_text(path, limit))
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{path} is not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}"
        ) from None
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold a JSON object, not {type(value).__name__}")
    return value


@contextmanager
def errors_about(subject: object) -> Iterator[None]:
    """Put `subject`, such as a file's path, before the message of a ValueError in the block."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{subject}: {error}") from None


def file_sha256(path: Path) -> str:
    """A file's hash, read a block at a time."""
    digest = hashlib.sha256()
    with path.open("rb") as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def _json_key(cls: type, field: Field[Any]) -> str:
    if "key" in field.metadata:
        return str(field.metadata["key"])
    name = field.name.removesuffix("_")
    return name.title().replace("_", "") if cls in _UNTAGGED else name


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, int | float | Sequence | Mapping) and not value)


def _decode(hint: Any, value: Any, where: str) -> Any:
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return _decode_union(arguments, value, where)
    if origin in (list, tuple, Sequence):
        items = _expect(list, value, where)
        fixed = origin is tuple and len(arguments) == len(items) and ... not in arguments
        hints = arguments if fixed else [arguments[0] if arguments else Any] * len(items)
        decoded = [_decode(hints[i], item, f"{where}[{i}]") for i, item in enumerate(items)]
        return tuple(decoded) if origin is tuple else decoded
    if origin in (dict, Mapping):
        item_hint = arguments[1] if arguments else Any
        entries = _expect(dict, value, where).items()
        return {name: _decode(item_hint, item, f"{where}.{name}") for name, item in entries}
    if is_dataclass(hint):
        return _decode_record(hint, _expect(dict, value, where), where)
    if isinstance(hint, type) and issubclass(hint, Enum):
        return _decode_enum(hint, value, where)
    if hint is Path:
        return Path(_expect(str, value, where))
    if hint is float and (value is None or type(value) is int):
        return math.nan if value is None else float(value)
    if hint is int and isinstance(value, float) and value.is_integer():
        return int(value)
    if hint in (bool, int, float, str, types.NoneType):
        return _expect(hint, value, where)
    return value


def _decode_record(cls: Any, data: dict[str, Any], where: str) -> Any:
    hints = typing.get_type_hints(cls)
    values = {}
    for field in fields(cls):
        if not field.init or field.metadata.get("skip"):
            continue
        name = _json_key(cls, field)
        required = field.default is MISSING and field.default_factory is MISSING
        if required and name not in data:
            raise ValueError(f"{where} lacks the key {name!r}")
        if required or data.get(name) is not None:
            value = _decode(hints[field.name], data[name], f"{where}.{name}")
            values[field.name] = value / _NANOSECONDS if field.metadata.get("duration") else value
    return cls(**values)


def _decode_union(hints: tuple[Any, ...], value: Any, where: str) -> Any:
    if value is None and types.NoneType in hints:
        return None
    errors = []
    for hint in hints:
        try:
            return _decode(hint, value, where)
        except ValueError as error:
            errors.append(error)
    raise errors[0]


def _decode_enum(cls: type[Enum], value: Any, where: str) -> Enum:
    for member in cls:
        if value == plain(member):
            return member
    choices = ", ".join(repr(plain(member)) for member in cls)
    raise ValueError(f"{where} must be one of {choices}, got {value!r}")


def _expect(kind: type, value: Any, where: str) -> Any:
    if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
        raise ValueError(f"{where} must be of type {kind.__name__}, got {value!r:.60}")
    return value
