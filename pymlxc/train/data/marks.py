"""Stand-ins for a chat's texts, which show where a template writes each and which it leaves out."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from pymlxc.train.data.messages import ChatMessage

# Letters and digits alone, so that trimming, splitting and escaping leave a mark as it is.
MARK = re.compile(r"Mk7f(?P<place>\d+)(?P<kind>[a-z]+)\d*X")
TEXT_KINDS = {"content": "text", "reasoning_content": "thought"}
_TOOL_KINDS = {"name": "tool", "description": "purpose"}
_LOST = "lose {}, which the chat template does not write"
LOST_THOUGHT = (
    "lose their reasoning, as the chat template does not write 'reasoning_content' there; "
    "put it in 'content' to train it"
)
_LOSSES = {
    "system": _LOST.format("text of a system prompt"),
    "user": _LOST.format("text of a user's turn"),
    "assistant": _LOST.format("text of an assistant's turn"),
    "tool": _LOST.format("a tool's result"),
    "thought": LOST_THOUGHT,
    "speaker": _LOST.format("a speaker's 'name'"),
    "call": _LOST.format("a tool call"),
    "arguments": _LOST.format("a tool call's arguments"),
}


def mark(place: int, kind: str, number: int = 0) -> str:
    """The stand-in for one text of the message at `place`."""
    return f"Mk7f{place}{kind}{number}X"


def marked(message: ChatMessage, place: int) -> ChatMessage:
    """The message with a mark in place of each of its texts."""
    result = dict(message)
    for key, kind in TEXT_KINDS.items():
        if message.get(key, "").strip():
            result[key] = mark(place, kind)
    if "name" in message and message["role"] != "tool":
        result["name"] = mark(place, "speaker")
    if "tool_calls" in message:
        result["tool_calls"] = calls = []
        for number, call in enumerate(message["tool_calls"]):
            arguments = call["function"]["arguments"] and {"a": mark(place, "arguments", number)}
            function = {"name": mark(place, "call", number), "arguments": arguments}
            calls.append({**call, "function": function})
    return result


def marked_tools(tools: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """The schemas with marks for their names and descriptions."""
    result = []
    for number, tool in enumerate(tools):
        function = dict(tool.get("function", tool))
        for key, kind in _TOOL_KINDS.items():
            if function.get(key):
                function[key] = mark(0, kind, number)
        result.append({**tool, "function": function} if "function" in tool else function)
    return result


def losses(message: ChatMessage, place: int, text: str, marked_text: str) -> Iterator[str]:
    """What a rendering leaves out of a message, as phrases for a notice.

    The marks show what the template has no place for, although the same words may stand elsewhere.
    The real text shows what it cuts because of what the message says.
    """
    real = {kind: message.get(key, "") for key, kind in TEXT_KINDS.items()}
    for found in MARK.finditer(repr(marked(message, place))):
        kind = found["kind"]
        if found[0] not in marked_text or not holds(text, real.get(kind, "")):
            yield _LOSSES[message["role"] if kind == "text" else kind]


def tool_losses(stand_ins: Sequence[dict[str, Any]], marked_text: str) -> Iterator[str]:
    """The phrase for a rendering that leaves out some of `marked_tools`."""
    if any(found[0] not in marked_text for found in MARK.finditer(repr(stand_ins))):
        yield _LOST.format("their tools")


def holds(text: str, part: str) -> bool:
    """Whether `part` stands in `text`, white space apart, as it is or as JSON writes it."""
    if part.strip() in text:
        return True
    forms = (part, *(json.dumps(part, ensure_ascii=escape)[1:-1] for escape in (False, True)))
    squeezed = "".join(text.split())
    return any("".join(form.split()) in squeezed for form in forms)
