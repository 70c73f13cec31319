"""Reads a config file: YAML, TOML or JSON."""

import json
import re
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from pymlxc.common.extras import require
from pymlxc.common.records import StrPath, errors_about, read_text

_MAX_BYTES = 1 << 20
_MAX_VALUES = 200_000


def read_config(path: StrPath) -> dict[Any, Any]:
    """The table in a file. Any name but `.toml` and `.json` is YAML."""
    file = Path(path).expanduser()
    text = read_text(file, _MAX_BYTES)
    parse = {".toml": _toml, ".json": _json}.get(file.suffix.lower(), _yaml)
    with errors_about(path):
        try:
            table = parse(text)
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
        if not table:
            raise ValueError("it holds no settings")
        if not isinstance(table, dict):
            raise ValueError("it must hold keys with values, as in `rank: 16`")
        _check_size(table)
    return table


def _json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON: {error}") from None


def _toml(text: str) -> Any:
    toml = require("tomllib" if sys.version_info >= (3, 11) else "tomli", "llm")
    try:
        return toml.loads(text)
    except toml.TOMLDecodeError as error:
        raise ValueError(f"it is not valid TOML: {error}") from None


def _yaml(text: str) -> Any:
    yaml = require("yaml", "llm")
    try:
        documents = [each for each in yaml.load_all(text, _yaml_loader()) if each is not None]
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise ValueError(
            f"it is not valid YAML: {getattr(error, 'problem', error)}{place}"
        ) from None
    if documents[1:]:
        raise ValueError("it holds several YAML documents; keep one")
    return documents[0] if documents else None


@cache
def _yaml_loader() -> Any:
    """Leaves a value as text for its setting to read. To YAML, `off` is False and `010` is 8."""
    yaml = require("yaml", "llm")

    def table(loader: Any, node: Any) -> Any:
        _without_repeats((key.value, None) for key, _ in node.value if key.id == "scalar")
        loader.flatten_mapping(node)
        if len(node.value) > _MAX_VALUES // 100:
            raise ValueError("one of its tables has too many keys")
        return loader.construct_mapping(node, deep=True)

    loader: Any = type("Loader", (yaml.SafeLoader,), {"yaml_implicit_resolvers": {}})
    for tag, form in (("null", "~|null|Null|NULL|"), ("int", "0|-?[1-9][0-9]*"), ("merge", "<<")):
        loader.add_implicit_resolver(f"tag:yaml.org,2002:{tag}", re.compile(f"({form})$"), None)
    loader.add_constructor("tag:yaml.org,2002:map", table)
    return loader


def _without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"it gives {key} twice; keep one")
        table[key] = value
    return table


def _check_size(table: object) -> None:
    """YAML's aliases let a small file stand for endless values."""
    waiting = [table]
    for _ in range(_MAX_VALUES):
        if not waiting:
            return
        value = waiting.pop()
        waiting += (
            value.values() if isinstance(value, dict) else value if type(value) is list else ()
        )
        if len(waiting) > _MAX_VALUES:
            break
    raise ValueError(f"it holds more than {_MAX_VALUES:,} values")
