"""Chat messages, brought to the one form that the rest of training knows.

A message has `role` and `content`. Where they apply, it also has `reasoning_content`, `tool_calls`,
`name`, `tool_call_id`, and a `weight` of 0 or a `train_detail`. A tool's result is always a message
of its own.
"""

import re
from typing import Any

from pymlxc.train.data.keys import REASONING_KEYS
from pymlxc.train.data.record import DataError, normal_fields, normal_key
from pymlxc.train.data.row import Row
from pymlxc.train.data.spans import DETAIL, read_spans
from pymlxc.train.data.tools import RESULT_KEYS, read_calls, result_text
from pymlxc.train.data.values import (
    TEXT_KEYS,
    as_list,
    as_switch,
    as_text,
    is_filled,
    without_nulls,
)

ChatMessage = dict[str, Any]

# Finding each reply renders the conversation up to it, so the cost grows with the square.
MAX_MESSAGES = 1000
_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "bot", "model", "ai", "chatgpt"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "ipython"], "tool"),
    **dict.fromkeys(["tool_response", "function_response"], "tool"),
}
#: ShareGPT gives a call a turn of its own.
_CALL_ROLES = ("function_call", "tool_call")
#: Capybara and XTuner keep a whole exchange in one entry.
_EXCHANGE = {"system": "system", "input": "user", "output": "assistant"}
_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value", "text", "parts", "refusal")
_CALL_KEYS = ("tool_calls", "function_call", "function_calls")
_FLAG_KEYS = ("weight", "loss_weight", "train", "training", "trainable", "loss")
_DETAIL_KEYS = (DETAIL, "training_detail")
_THOUGHT_PARTS = ("thinking", "reasoning", "reasoning_text")
_CALL_PARTS = ("tool_call", "tool_use", "function_call")
_RESULT_PARTS = ("tool_result", "tool_response")
_LIST_OF_OBJECTS = re.compile(r"""\s*\[\s*\{\s*["']""")
_NAMES_A_ROLE = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(_ROLES)})["']""", re.I)


def read_messages(value: Any, key: str, unused: list[str]) -> list[ChatMessage]:
    """A list of messages in any spelling. Keys that it does not use are added to `unused`."""
    entries = as_list(value, key)
    if len(entries) > MAX_MESSAGES:
        raise DataError(f"the chat has {len(entries):,} messages; the limit is {MAX_MESSAGES:,}")
    messages = []
    for number, entry in enumerate(entries, 1):
        try:
            messages += _plain_turn(entry) or _turns(entry, entries, unused)
        except DataError as error:
            raise DataError(f"message {number}: {error}") from None
    return messages


def holds_messages(value: object) -> bool:
    """Whether a prompt or a response is a list of messages, or a cell that spells one."""
    if isinstance(value, str):
        opens = _LIST_OF_OBJECTS.match(value)
        return bool(opens and value.rstrip().endswith("]") and _NAMES_A_ROLE.search(value))
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and any(normal_key(key) in _ROLE_KEYS for key in first)


def is_reply(message: ChatMessage) -> bool:
    """Whether the loss covers this message: an assistant's, not empty and not of weight 0."""
    said = is_filled(message["content"]) or "tool_calls" in message
    wanted = message["role"] == "assistant" and message.get("weight") != 0
    return wanted and (said or "reasoning_content" in message)


def _plain_turn(entry: Any) -> list[ChatMessage]:
    """A short cut for what nearly every message is: a role and a string."""
    if type(entry) is dict and len(entry) == 2:
        role, content = entry.get("role"), entry.get("content")
        if type(role) is type(content) is str and role in _ROLES:
            return [{"role": _ROLES[role], "content": as_text(content, "content")}]
    return []


def _turns(entry: Any, chat: list[Any], unused: list[str]) -> list[ChatMessage]:
    """One message, or several if it also holds the results of tools."""
    if not isinstance(entry, dict):
        raise DataError(f"expected an object with 'role' and 'content', got {entry!r:.40}")
    given = Row(normal_fields(entry))
    if not given.first(_ROLE_KEYS) and given.mentions(("input",)) and given.mentions(("output",)):
        turns = [{"role": role, "content": given.text((key,))} for key, role in _EXCHANGE.items()]
        unused += [f"{key} in a message" for key in given.unused()]
        return turns if turns[0]["content"] else turns[1:]
    message, results = _role_and_content(given, unused)
    for key in _CALL_KEYS:
        if key in given:
            calls = given.take(key)
            # Only Arrow gives a turn null calls, and it then pads the calls' arguments too.
            padded = any(isinstance(turn, dict) and turn.get(key, ()) is None for turn in chat)
            _add(
                message, "tool_calls", read_calls(without_nulls(calls) if padded else calls, unused)
            )
    if "reasoning_content" not in message:
        _add(message, "reasoning_content", given.thought())
    for key in ("name", "tool_call_id"):
        _add(message, key, given.text((key,)).strip())
    results += map(_result, as_list(given.take("tool_responses"), "tool_responses"))
    if not (given.mentions(_CONTENT_KEYS) or results or message.keys() - {"role", "content"}):
        raise DataError(f"the {message['role']} message has no 'content'")
    if _is_context(given, message["role"]):
        message["weight"] = 0
    if key := given.first(_DETAIL_KEYS):
        _add_detail(message, given, key)
    for key in REASONING_KEYS:  # some servers send a thought under two names
        if given.left.get(key) == message.get("reasoning_content"):
            given.take(key)
    unused += [f"{key} in a message" for key in given.unused()]
    return _around_results(message, results) if results else [message]


def _role_and_content(given: Row, unused: list[str]) -> tuple[ChatMessage, list[ChatMessage]]:
    role = normal_key(given.text(_ROLE_KEYS))
    key = given.first(_CONTENT_KEYS)
    content = given.take(key)
    if role in _CALL_ROLES:
        return {"role": "assistant", "content": "", "tool_calls": read_calls(content, unused)}, []
    if role not in _ROLES:
        keys = list(given.fields)
        problem = f"unknown role {role!r}" if role else f"the role is missing or empty in {keys}"
        raise DataError(f"{problem}; a role is system, user, assistant or tool")
    message: ChatMessage = {"role": _ROLES[role], "content": ""}
    if message["role"] == "tool":
        return message | {"content": result_text(content, key)}, []
    texts, results = [], []
    for value in content if isinstance(content, list) else [content]:
        part = Row(normal_fields(value) if isinstance(value, dict) else {})
        kind = part.text(("type",)).lower()
        if kind in _THOUGHT_PARTS:
            _add(message, "reasoning_content", part.text((*REASONING_KEYS, *TEXT_KEYS)))
        elif kind in _CALL_PARTS:
            call = part.take(part.first(TEXT_KEYS)) or part.left
            _add(message, "tool_calls", read_calls(call, unused))
            continue
        elif kind in _RESULT_PARTS:
            results.append(_result(value))
            continue
        else:
            texts.append(value)
            part.take(part.first(TEXT_KEYS))
        unused += [f"{name} in a part of a message" for name in part.unused()]
    return message | {"content": as_text(texts, key)}, results


def _add(message: ChatMessage, key: str, more: Any) -> None:
    if more:
        message[key] = message[key] + more if key in message else more


def _result(value: Any) -> ChatMessage:
    result = Row(normal_fields(value) if isinstance(value, dict) else {})
    if not result.mentions((*RESULT_KEYS, "value")):
        raise DataError(f"a tool's result must be an object with a 'response', got {value!r:.40}")
    key = result.first((*RESULT_KEYS, "value"))
    message = {"role": "tool", "content": result_text(result.take(key), key)}
    _add(message, "name", result.text(("name",)))
    _add(message, "tool_call_id", result.text(("tool_call_id", "tool_use_id", "id")))
    return message


def _around_results(message: ChatMessage, results: list[ChatMessage]) -> list[ChatMessage]:
    """Gemma 4 keeps calls, their results and the answer in one turn, in that order."""
    if "tool_calls" not in message:
        said = message["content"] or "reasoning_content" in message
        return [*results, message] if said else results
    answer: ChatMessage = {
        key: message[key] for key in ("role", "content", "weight", DETAIL) if key in message
    }
    message.pop(DETAIL, None)
    return [message | {"content": ""}, *results, *([answer] if answer["content"] else [])]


def _add_detail(message: ChatMessage, given: Row, key: str) -> None:
    """Spans that ask to train another turn than the assistant's stay unused."""
    spans = read_spans(given.left[key], message["content"])
    trains = any(span["train"] for span in spans)
    if message["role"] == "assistant" and spans and "weight" not in message:
        message |= {DETAIL: spans} if trains else {"weight": 0}
    if message["role"] == "assistant" or not trains:
        given.take(key)


def _is_context(given: Row, role: str) -> bool:
    """Whether a flag keeps a reply out of the loss. A flag that cannot be obeyed stays unused."""
    if "weight" in given and as_switch(given.left["weight"]) is None:
        raise DataError(f"'weight' must be 0 or 1, got {given.left['weight']!r:.20}")
    flags = {key: as_switch(given.left[key]) for key in _FLAG_KEYS if key in given}
    for key, flag in flags.items():
        if flag is False or (flag and role == "assistant"):
            given.take(key)
    return role == "assistant" and False in flags.values()
