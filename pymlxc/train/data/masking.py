"""Finds each reply of a chat, and the prompt that generation would send before it.

Templates do not mark the assistant's turns, so they are found by comparing renderings: of the real
chat, and of one with marks for its texts. No text is searched for, so a reply may repeat the user's
words, and a user may write the template's markers.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from pymlxc.packs.chat_template import ChatTemplate
from pymlxc.packs.tokenizer import Tokenizer
from pymlxc.train.data import marks
from pymlxc.train.data.frame import Frame, Turn
from pymlxc.train.data.marks import MARK, mark
from pymlxc.train.data.messages import ChatMessage, is_reply
from pymlxc.train.data.record import DataError

_OPENED_BLOCK = re.compile(r"<([a-z]+)>\s+$")
_OWN_VARIABLES = frozenset({"self", "messages", "tools", "add_generation_prompt"})


class ReplyFinder:
    """Locates replies in one template's output."""

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self.template, self._tokens = template, tokenizer.special_tokens
        stops = [tokenizer.id_token(i) for i in tokenizer.stop_ids() if i in tokenizer.added_ids]
        self._stop = re.compile("|".join(map(re.escape, stops)) or "(?!)")
        roles = template.tested_strings()[1]
        self._embeds_results = "tool_responses" in template.text and "tool" not in roles
        # Chats of one shape have the same marks, and so the same rendering.
        self._render_shape = lru_cache(maxsize=256)(lambda shape: self._render(*json.loads(shape)))

    def turns(
        self,
        messages: list[ChatMessage],
        tools: Sequence[dict[str, Any]],
        variables: Mapping[str, Any],
    ) -> Iterator[Turn]:
        """The chat's replies in order. Each is rendered only when it is asked for."""
        if taken := _OWN_VARIABLES.intersection(variables):
            raise DataError(f"'chat_template_kwargs' cannot set {min(taken)!r}")
        stand_ins = [marks.marked(message, place) for place, message in enumerate(messages)]
        tool_stand_ins = marks.marked_tools(tools)
        real = partial(self._render, tools, variables)

        def shaped(chat: list[ChatMessage], cue: bool) -> str:
            shape = json.dumps([tool_stand_ins, variables, chat, cue], default=repr)
            return self._render_shape(shape)

        checked = 0
        for place, reply in enumerate(messages):
            if not is_reply(reply):
                continue
            frame = Frame(shaped, stand_ins[:place], stand_ins[place], self._stop)
            outline = frame.outline()
            opened = _OPENED_BLOCK.search(frame.cue)
            if (
                opened
                and "reasoning_content" in reply
                and mark(place, "thought") not in outline.reply
            ):
                # The cue opens a block for the thought, although finished turns have none.
                reply = with_thought(reply, f"{opened[0]}{{}}\n</{opened[1]}>\n\n")
                frame = replace(frame, reply=marks.marked(reply, place))
                outline = frame.outline()
            turn = frame.turn(real, messages[:place], reply)
            _check(outline, place, reply)
            notices = [
                *turn.notices,
                *marks.losses(reply, place, frame.cue + turn.reply, outline.reply),
            ]
            for earlier in range(checked, place):
                notices += marks.losses(messages[earlier], earlier, turn.prompt, outline.prompt)
            if not checked:
                notices += marks.tool_losses(tool_stand_ins, outline.prompt)
                notices += self._unread(variables)
            checked = place + 1
            yield turn._replace(notices=tuple(notices))

    def _unread(self, variables: Mapping[str, Any]) -> Iterator[str]:
        for name in self.template.unread(variables):
            yield f"set {name!r}, which the chat template does not read"

    def _render(
        self, tools: Any, variables: Mapping[str, Any], messages: list[ChatMessage], cue: bool
    ) -> str:
        variables = {**self._tokens, **variables}
        if self._embeds_results:
            messages = _with_embedded_results(messages)
        try:
            return self.template.render(messages, cue, tools, **variables)
        except ValueError as error:
            # Some templates take a call's arguments only as JSON text, and add them to a string.
            if not isinstance(error.__cause__, TypeError):
                raise
            return self.template.render(
                map(_with_json_arguments, messages), cue, tools, **variables
            )


def with_thought(message: ChatMessage, form: str) -> ChatMessage:
    """The message with any thought moved before its text, in `form`, where `{}` stands for it."""
    result = dict(message)
    if thought := result.pop("reasoning_content", ""):
        result["content"] = form.format(thought) + message["content"]
    return result


def _check(outline: Turn, place: int, reply: ChatMessage) -> None:
    if any(int(found["place"]) != place for found in MARK.finditer(outline.reply)):
        raise DataError("the chat template writes text of the prompt inside the assistant's turn")
    for number, call in enumerate(reply.get("tool_calls", ())):
        if mark(place, "call", number) not in outline.reply:
            calls = "several tool calls in one turn" if number else "tool calls"
            raise DataError(
                f"the chat template does not write {calls}, so the call to "
                f"{call['function']['name']!r} would be lost; use a model that supports them, or "
                "put the call in 'content'"
            )


def _with_embedded_results(messages: list[ChatMessage]) -> list[ChatMessage]:
    """The chat with each tool's result in the turn that called it, as Gemma 4 can have it."""
    chat: list[ChatMessage] = []
    for message in messages:
        if not (message["role"] == "tool" and chat and "tool_calls" in chat[-1]):
            chat.append(message)
            continue
        calls, results = chat[-1]["tool_calls"], chat[-1].get("tool_responses", [])
        answered = (call for call in calls if call.get("id", "") == message.get("tool_call_id"))
        call = next(answered, calls[min(len(results), len(calls) - 1)])
        name = message.get("name", call["function"]["name"])
        result = {"name": name, "response": message["content"]}
        chat[-1] = {**chat[-1], "tool_responses": [*results, result]}
    return chat


def _with_json_arguments(message: ChatMessage) -> ChatMessage:
    def written(call: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return {**call, "function": {**call["function"], "arguments": arguments}}

    calls = message.get("tool_calls")
    return {**message, "tool_calls": list(map(written, calls))} if calls else message
