"""Tool schemas, calls and results, in the form that chat templates expect."""

import json
from typing import Any

from pymlxc.train.data.record import DataError, normal_fields
from pymlxc.train.data.row import Row
from pymlxc.train.data.values import as_list, as_text, is_filled, parsed, without_nulls

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
RESULT_KEYS = ("response", "content", "output", "result")


def read_tools(value: Any, key: str) -> list[dict[str, Any]]:
    """The schemas of the tools that a chat may call, each as {"type": ..., "function": ...}."""
    tools = [parsed(tool, "a tool") for tool in as_list(value, key)]
    if not all(isinstance(tool, dict) for tool in tools):
        raise DataError(f"{key!r} must be a list of objects")
    return [_schema(without_nulls(tool, keep=("default", "const"))) for tool in tools]


def read_calls(value: Any, unused: list[str]) -> list[dict[str, Any]]:
    """One call or a list of them, in OpenAI's form but with parsed arguments."""
    value = parsed(value, "the tool call")
    return [_call(call, unused) for call in (value if isinstance(value, list) else [value])]


def result_text(value: Any, key: str) -> str:
    """A tool's result. One that is data, and not text or text parts, is written as JSON."""
    parts = value if isinstance(value, list) else [value]
    if isinstance(value, list | dict) and not all(map(_is_text_part, parts)):
        value = json.dumps(value, ensure_ascii=False, default=str)
    return as_text(value, key)


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and str(part.get("type")).endswith(("text", "image", "image_url"))


def _schema(tool: dict[str, Any]) -> dict[str, Any]:
    if "function" in tool:
        return {"type": "function", **tool, "function": parsed(tool["function"], "a tool")}
    if "name" not in tool:  # one of a provider's own, such as {"type": "web_search"}
        return tool
    function = {
        "parameters" if key == "input_schema" else key: value
        for key, value in tool.items()
        if (key, value) != ("type", "function")
    }
    return {"type": "function", "function": function}


def _call(value: Any, unused: list[str]) -> dict[str, Any]:
    call = function = _object(value)
    if "function" in call:
        function = _object(call.take("function"))
    name = function.text(("name",)).strip()
    if not name:
        raise DataError("a tool call must be an object with a function's 'name' and 'arguments'")
    arguments = function.take(function.first(_ARGUMENT_KEYS))
    while isinstance(arguments, str) and is_filled(arguments):  # some logs encode them twice
        arguments = parsed(arguments, f"the call to {name!r}")
    arguments = arguments if is_filled(arguments) else {}
    if not isinstance(arguments, dict):
        raise DataError(f"the arguments of {name!r} must be an object, got {arguments!r:.40}")
    identity = {"id": given} if (given := call.text(("id", "call_id"))) else {}
    unused += [f"{key} in a tool call" for key in call.unused() + function.unused()]
    return {**identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def _object(value: Any) -> Row:
    value = parsed(value, "the tool call")
    return Row(normal_fields(value) if isinstance(value, dict) else {})
