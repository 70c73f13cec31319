"""Chat messages, brought to the form that chat templates expect."""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

from pymlxc.train.data.json_rows import check_nesting, parse_json_cell
from pymlxc.train.data.record import DataError, normal_fields, normal_key
from pymlxc.train.data.values import as_list, as_text, first_text, is_missing

ChatMessage = dict[str, Any]

# Finding each reply renders the conversation up to it, so the cost grows with the square.
MAX_MESSAGES = 1000
_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "bot", "model", "ai", "chatgpt"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "ipython"], "tool"),
}
_CONTENT_KEYS = ("content", "value", "text")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_LABEL_KEYS = ("name", "tool_call_id")
_MESSAGES_AS_JSON = re.compile(r'\s*\[\s*\{\s*"(role|content)"\s*:')


def read_messages(value: Any, key: str) -> list[ChatMessage]:
    """OpenAI or ShareGPT messages as dicts with `role`, `content` and any tool fields."""
    entries = as_list(value, key)
    if len(entries) > MAX_MESSAGES:
        raise DataError(f"the chat has {len(entries):,} messages; the limit is {MAX_MESSAGES:,}")
    messages = []
    for number, entry in enumerate(entries, 1):
        try:
            messages.append(_message(entry))
        except DataError as error:
            raise DataError(f"message {number}: {error}") from None
    return messages


def holds_messages(value: object) -> bool:
    """Whether a prompt or a response is a list of messages, or a table's cell with one as JSON."""
    if isinstance(value, str) and _MESSAGES_AS_JSON.match(value):
        try:
            value = parse_json_cell(value)
        except ValueError:
            return False
    first = value[0] if isinstance(value, list | tuple) and value else None
    return isinstance(first, Mapping) and any(str(key).lower() == "role" for key in first)


def read_tools(value: Any) -> list[dict[str, Any]]:
    """The JSON schemas of the tools that a chat may call."""
    tools = as_list(value, "tools")
    check_nesting(tools)
    if not all(isinstance(tool, dict) for tool in tools):
        raise DataError("'tools' must be a list of objects")
    return tools


def is_reply(message: ChatMessage) -> bool:
    """Whether the loss covers this message: an assistant's, not empty and not of weight 0."""
    said = message["content"] or "tool_calls" in message or "reasoning_content" in message
    return message["role"] == "assistant" and bool(said) and message.get("weight") != 0


def _message(entry: Any) -> ChatMessage:
    if dataclasses.is_dataclass(entry):
        entry = {field.name: getattr(entry, field.name) for field in dataclasses.fields(entry)}
    if not isinstance(entry, Mapping):
        raise DataError(f"expected an object with 'role' and 'content', got {entry!r:.40}")
    fields = normal_fields(entry)
    role = normal_key(first_text(fields, ("role", "from")))
    content = first_text(fields, _CONTENT_KEYS)
    calls = as_list(fields.get("tool_calls"), "tool_calls")
    if not is_missing(fields.get("function_call")):
        calls.append(fields["function_call"])
    if role == "function_call":  # ShareGPT gives a call a turn of its own
        role, content, calls = "assistant", "", [_parsed(content)]
    if role not in _ROLES:
        problem = f"unknown role {role!r}" if role else f"no 'role' among the keys {list(fields)}"
        raise DataError(f"{problem}; a role is system, user, assistant or tool")
    if not calls and all(is_missing(fields.get(key)) for key in _CONTENT_KEYS):
        raise DataError(f"the {role} message has no 'content'")

    message: ChatMessage = {"role": _ROLES[role], "content": content}
    if calls:
        message["tool_calls"] = [_tool_call(call) for call in calls]
    if reasoning := first_text(fields, _REASONING_KEYS):
        message["reasoning_content"] = reasoning
    for key in _LABEL_KEYS:
        if label := as_text(fields.get(key), key):
            message[key] = label
    if not is_missing(weight := fields.get("weight")):
        if weight not in (0, 1):
            raise DataError(f"'weight' must be 0 or 1, got {weight!r:.20}")
        message["weight"] = int(weight)
    return message


def _tool_call(call: Any) -> dict[str, Any]:
    """A call in OpenAI's form, but with parsed arguments, which templates write out themselves."""
    fields = normal_fields(call) if isinstance(call, Mapping) else {}
    function = fields.get("function", fields)
    function = normal_fields(function) if isinstance(function, Mapping) else {}
    name = as_text(function.get("name"), "name")
    if not name:
        raise DataError("a tool call must be an object with a function's 'name' and 'arguments'")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = _parsed(arguments)
    check_nesting(arguments)
    identity = {"id": as_text(fields["id"], "id")} if fields.get("id") else {}
    return {**identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def _parsed(text: str) -> Any:
    try:
        return parse_json_cell(text)
    except json.JSONDecodeError as error:
        raise DataError(f"the tool call {text[:40]!r} is not valid JSON: {error.msg}") from None
