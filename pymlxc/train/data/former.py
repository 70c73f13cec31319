"""How release 0.1.0 read a row, kept so that its checkpoints can recognise their data.

They hold a hash of the samples as it read them. Nothing here is ever trained on, and none of it may
change. It checks nothing, since a row that it cannot read was not in such a run.
"""

import json
from collections.abc import Mapping
from typing import Any

from pymlxc.train.data.json_rows import parse_json_cell
from pymlxc.train.data.record import normal_fields, normal_key
from pymlxc.train.data.row import Row
from pymlxc.train.data.sample import SFTSample, fixed_chat
from pymlxc.train.data.shapes import DatasetConfig
from pymlxc.train.data.token_ids import read_token_ids
from pymlxc.train.data.values import as_list, as_text, is_filled, is_missing

Fields = Mapping[str, Any]

RESPONSES = ("response", "completion", "output", "solution", "answer")
CHATS = ("messages", "conversations")
TOKENS = ("input_ids", "token_ids", "tokens", "ids")
#: The keys of the prompt, the context, the thinking and the response.
SHAPES = (
    (("prompt",), (), (), RESPONSES),
    (("instruction",), ("input", "context"), (), ("output", *RESPONSES)),
    (
        ("problem", "question"),
        ("input", "context"),
        ("thinking", "reasoning"),
        ("solution", "answer", *RESPONSES),
    ),
    (("input",), ("context",), (), ("output", *RESPONSES)),
)
_ROLES = {
    "developer": "system",
    "human": "user",
    **dict.fromkeys(["gpt", "bot", "model", "ai", "chatgpt", "function_call"], "assistant"),
    **dict.fromkeys(["function", "observation", "ipython"], "tool"),
}
_FIELDS = ("prompt", "response", "text", "meta", "messages", "tools", "ids", "weights", "template")


def hashed_form(sample: SFTSample) -> bytes:
    """What went into the hash for a sample."""
    content = {name: getattr(sample, name) for name in _FIELDS} | {"meta": None, "origin": None}
    return json.dumps(content, default=repr).encode()


def former_sample(fields: Fields, config: DatasetConfig) -> SFTSample:
    if is_filled(fields.get("input_ids")):
        return _token_sample(fields, "input_ids")
    if whole := text(fields, "text"):
        return SFTSample(text=whole)
    for key in CHATS:
        if is_filled(fields.get(key)):
            return _chat(fields, as_list(fields[key], key), config)
    shapes = [s for s in SHAPES if _given(fields, s[0]) and _given(fields, s[2] + s[3])]
    if not shapes:
        key = next((key for key in TOKENS if is_filled(fields.get(key))), "")
        return _token_sample(fields, key) if key else SFTSample()
    shape = next((s for s in shapes if any(is_filled(fields.get(key)) for key in s[0])), shapes[0])
    if is_chat(fields.get("prompt")):
        reply = fields[_given(fields, shape[3])]
        ending = as_list(reply, "") if is_chat(reply) else [{"role": "assistant", "content": reply}]
        return _chat(fields, as_list(fields["prompt"], "") + ending, config)
    asked, context, thinking, answer = (text(fields, *keys) for keys in shape)
    pairs = [
        *as_list(fields.get("history"), ""),
        (_joined(asked, context), _joined(thinking, answer)),
    ]
    if len(pairs) == 1 and not config.as_chat:
        return SFTSample(_joined(text(fields, "system"), pairs[0][0]), pairs[0][1])
    roles = ("user", "assistant")
    turns = [{"role": r, "content": c} for pair in pairs for r, c in zip(roles, pair, strict=True)]
    return _chat(fields, turns, config)


def text(fields: Fields, *keys: str) -> str:
    """The trimmed text of the first of `keys` that has any."""
    return next(filter(None, (as_text(fields.get(key), key).strip() for key in keys)), "")


def is_chat(value: Any) -> bool:
    if isinstance(value, str):
        try:
            value = parse_json_cell(value)
            if next(iter(value[0])) not in ("role", "content"):
                return False
        except (ValueError, TypeError, LookupError, StopIteration):
            return False
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and "role" in map(str.lower, first)


def messages(fields: Fields, entries: list[Any]) -> list[dict[str, Any]]:
    """The entries as messages, after the row's system prompt."""
    turns, system = [_message(normal_fields(entry)) for entry in entries], text(fields, "system")
    if system and not (turns and turns[0]["role"] == "system"):
        turns.insert(0, {"role": "system", "content": system})
    return turns


def _chat(fields: Fields, entries: list[Any], config: DatasetConfig) -> SFTSample:
    turns, template = messages(fields, entries), config.chat_template
    tools = as_list(fields.get("tools"), "")
    sample = SFTSample(messages=turns, tools=tools, template=template.template)
    if replies := [at for at, turn in enumerate(turns) if turn["role"] == "assistant"]:
        sample.prompt = fixed_chat(turns[: replies[-1]], template, cue=True)
        sample.response = turns[replies[-1]]["content"]
    else:
        sample.text = fixed_chat(turns, template, cue=False)
    return sample


def _message(fields: Fields) -> dict[str, Any]:
    role, content = (
        normal_key(text(fields, "role", "from")),
        text(fields, "content", "value", "text"),
    )
    calls = as_list(fields.get("tool_calls"), "")
    if _given(fields, ("function_call",)):
        calls = [*calls, fields["function_call"]]
    if role == "function_call":
        content, calls = "", [parse_json_cell(content)]
    optional = {
        "tool_calls": [_call(normal_fields(call)) for call in calls],
        "reasoning_content": text(fields, "reasoning_content", "reasoning", "thinking"),
        "name": text(fields, "name"),
        "tool_call_id": text(fields, "tool_call_id"),
    }
    message: dict[str, Any] = {"role": _ROLES.get(role, role), "content": content}
    message |= {key: value for key, value in optional.items() if value}
    return message | ({"weight": int(fields["weight"])} if _given(fields, ("weight",)) else {})


def _call(fields: Fields) -> dict[str, Any]:
    function = normal_fields(fields.get("function", fields))
    arguments = function.get("arguments") or {}
    arguments = parse_json_cell(arguments) if isinstance(arguments, str) else arguments
    identity = {"id": text(fields, "id")} if fields.get("id") else {}
    called = {"name": text(function, "name"), "arguments": arguments}
    return {**identity, "type": "function", "function": called}


def _token_sample(fields: Fields, key: str) -> SFTSample:
    ids, weights = read_token_ids(Row(fields), key)
    return SFTSample(ids=ids, weights=weights)


def _given(fields: Fields, keys: tuple[str, ...]) -> str:
    return next((key for key in keys if not is_missing(fields.get(key))), "")


def _joined(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))
