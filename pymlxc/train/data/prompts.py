"""What a row asks and what it answers. Every method of training reads its rows through these."""

from dataclasses import dataclass, field
from typing import Any

from pymlxc.train.data.keys import (
    CHAT_KEYS,
    CHAT_SHAPES,
    PAIR_SHAPES,
    SYSTEM_KEYS,
    TEMPLATE_KEYS,
    TOOL_KEYS,
    Shape,
)
from pymlxc.train.data.messages import ChatMessage, holds_messages, read_messages
from pymlxc.train.data.record import DataError
from pymlxc.train.data.row import Row
from pymlxc.train.data.tools import read_tools
from pymlxc.train.data.values import as_list, as_switch, as_text, parsed, without_nulls

_SHAPES = (*CHAT_SHAPES, *PAIR_SHAPES)


@dataclass(slots=True)
class Prompt:
    """A row's plain `text`, or the `turns` of a chat, which may hold replies too."""

    shape: Shape
    text: str = ""
    turns: list[ChatMessage] = field(default_factory=list)
    system: str = ""

    def as_chat(self) -> list[ChatMessage]:
        """The messages, with the row's system column first."""
        turns = self.turns or [{"role": "user", "content": self.text}]
        return [{"role": "system", "content": self.system}, *turns] if self.system else turns

    def as_text(self) -> str:
        """The text, after the row's system column."""
        return joined(self.system, self.text)


def read_prompt(row: Row) -> Prompt | None:
    """Take the prompt of the first shape that has one."""
    # A completion continues `prompt`, even in a row that also has the whole chat.
    for shape in PAIR_SHAPES if "prompt" in row and "completion" in row else _SHAPES:
        if key := row.first(shape.prompt):
            break
    else:  # a blank prompt is one too
        blank = (Prompt(shape) for shape in PAIR_SHAPES[:-1] if row.mentions(shape.prompt))
        prompt = next(blank, None)
        return prompt and _with_system(_with_text(prompt, row), row)
    if key in CHAT_KEYS or (key != "text" and holds_messages(row.left[key])):
        prompt = Prompt(shape, turns=read_messages(row.take(key), key, row.passed_over))
    else:
        prompt = _with_text(Prompt(shape), row)
    return _with_system(prompt, row)


def withhold_inputs(row: Row) -> dict[str, Any]:
    """Take what GRPO shows only its rewards: beside `prompt`, these are often a test's input."""
    held = {key: row.take(key) for key in ("input", "context") if key in row and "prompt" in row}
    row.passed_over += [f"{key!r}, which only the rewards see," for key in held]
    return held


def read_reply(row: Row, key: str) -> list[ChatMessage]:
    """Take a reply that is a text, one message or a list of them."""
    value = row.take(key)
    if isinstance(value, dict) and holds_messages([value]):
        value = [value]
    if not holds_messages(value):
        value = [{"role": "assistant", "content": "" if value is None else value}]
    return read_messages(value, key, row.passed_over)


def read_template_inputs(row: Row) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Take a chat's tools, and the other keywords for its template."""
    if not row.left:
        return [], {}
    keywords = without_nulls(parsed(row.take("chat_template_kwargs"), "'chat_template_kwargs'"))
    if not isinstance(keywords := keywords or {}, dict):
        raise DataError(f"'chat_template_kwargs' must be an object, got {keywords!r:.40}")
    for key in TEMPLATE_KEYS:
        if key in row and key not in keywords:
            value = row.take(key)
            switch = as_switch(value)
            value = as_list(value, key) if key == "documents" else value
            keywords[key] = without_nulls(value) if switch is None else switch
    key = row.first(TOOL_KEYS)
    return read_tools(row.take(key) or keywords.pop("tools", None), key or "tools"), keywords


def joined(*parts: str) -> str:
    """The parts of one side of a pair, with a blank line between them."""
    return "\n\n".join(filter(None, parts))


def _with_text(prompt: Prompt, row: Row) -> Prompt:
    parts = map(row.text, (prompt.shape.prompt, *prompt.shape.more))
    # White space alone is a prompt too: it may be the indent of the line to complete.
    prompt.text = joined(*parts) or as_text(row.fields.get("prompt") or "", "prompt")
    if earlier := _history(row):
        prompt.turns = [*earlier, *prompt.as_chat()]
    return prompt


def _with_system(prompt: Prompt, row: Row) -> Prompt:
    if row.left and not (prompt.turns and prompt.turns[0]["role"] == "system"):
        prompt.system = row.text(SYSTEM_KEYS)
    return prompt


def _history(row: Row) -> list[ChatMessage]:
    """The earlier turns that some Alpaca sets keep, as [prompt, response] pairs or as messages."""
    pairs = as_list(row.take("history"), "history")
    if holds_messages(pairs):
        return read_messages(pairs, "history", row.passed_over)
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise DataError("'history' must be a list of [prompt, response] pairs")
    turns = [
        {"role": role, "content": as_text(text, "history")}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    return read_messages(turns, "history", row.passed_over)
