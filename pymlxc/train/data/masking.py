"""Finds the assistant's turns in a chat as the model's own template writes it.

Templates do not mark those turns, so they are found by comparing renderings. A reply starts where
the generation prompt ends and stops after its end-of-turn token, which is exactly the text that
the model will have to produce. Nothing is searched for, so a reply may repeat the user's words.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from pymlxc.packs.tokenizer import Tokenizer
from pymlxc.train.data.messages import ChatMessage, is_reply
from pymlxc.train.data.record import DataError, DataWarning

Tools = list[dict[str, Any]] | None
#: (messages, add_generation_prompt, tools) -> text
Render = Callable[[list[ChatMessage], bool, Tools], str]

# A stand-in for a reply's text, made of private-use characters so that no template alters it.
_MARK = "\ue000reply\ue001"
_MARKED_REPLY = {"role": "assistant", "content": _MARK}
_NOT_FOUND = "the chat template does not write the assistant's reply, so there is nothing to train"


@dataclass
class MarkedText:
    """A rendered chat that ends with a reply, and the (start, end) of each reply in it."""

    text: str
    spans: list[tuple[int, int]]


class ReplyFinder:
    """Locates replies in one template's output."""

    def __init__(self, render: Render, tokenizer: Tokenizer) -> None:
        self._render = render
        self._warned = False
        question = [{"role": "user", "content": "Hello"}]
        _, found, ending = render([*question, _MARKED_REPLY], False, None).rpartition(_MARK)
        if not found:
            raise DataError(_NOT_FOUND)
        self._has_cue = render(question, True, None) != render(question, False, None)
        ids, offsets = tokenizer.encode_with_offsets(ending)
        stop_ids = set(tokenizer.stop_ids())
        ends = [end for token, (_, end) in zip(ids, offsets, strict=True) if token in stop_ids]
        #: False for a template that closes a turn with no token that stops generation.
        self.ends_turns = bool(ends)
        # A stop token may swallow the space after it, which belongs to no reply.
        self._after_turn = ending[len(ending[: ends[0] if ends else None].rstrip()) :]

    def find(self, messages: list[ChatMessage], tools: Tools = None) -> Iterator[MarkedText]:
        """Texts that together hold every reply once, each after the prompt that it answers.

        That is one text, unless the template rewrites earlier turns (say, drops their reasoning).
        A reply that is rewritten gets a text of its own, in which it is the last turn.
        """
        earlier = None
        for index, message in enumerate(messages):
            if not is_reply(message):
                continue
            current = self._up_to(messages[:index], message, tools)
            if earlier and current.text.startswith(earlier.text):
                current.spans[:0] = earlier.spans
            elif earlier:
                yield earlier
            earlier = current
        if earlier:
            yield earlier

    def _up_to(self, before: list[ChatMessage], reply: ChatMessage, tools: Tools) -> MarkedText:
        whole = self._with_reasoning(before, reply, tools)
        ends_as_usual = whole.endswith(self._after_turn)
        text = whole.removesuffix(self._after_turn) if ends_as_usual else whole.rstrip()
        start = self._start(text, before, tools)
        if start >= len(text):
            raise DataError(_NOT_FOUND)
        if "tool_calls" in reply:
            self._check_calls_are_written(reply["tool_calls"], text[start:])
        return MarkedText(text, [(start, len(text))])

    def _with_reasoning(self, before: list[ChatMessage], reply: ChatMessage, tools: Tools) -> str:
        whole = self._render([*before, reply], False, tools)
        thought, closed, _ = reply["content"].partition("</think>")
        if closed and thought.removeprefix("<think>").strip() not in whole:
            # Some templates cut <think> blocks out of every turn, although the model writes them.
            marked = self._render([*before, {**reply, "content": _MARK}], False, tools)
            return marked.replace(_MARK, reply["content"])
        if reply.get("reasoning_content", "") not in whole and not self._warned:
            self._warned = True
            warnings.warn(
                "the chat template does not write 'reasoning_content', so it is not trained; "
                "put the reasoning in 'content' to train it",
                DataWarning,
                stacklevel=2,
            )
        return whole

    def _start(self, text: str, before: list[ChatMessage], tools: Tools) -> int:
        if before and self._has_cue:
            prompt = self._render(before, True, tools)
            if text.startswith(prompt):
                return len(prompt)
        # The generation prompt is not how a finished turn begins, so see where its text would go.
        header, found, _ = self._render([*before, _MARKED_REPLY], False, tools).rpartition(_MARK)
        if not found:
            raise DataError(_NOT_FOUND)
        start = len(commonprefix([header, text]))  # noqa: RUF071 (these are not paths)
        asked = before[-1]["content"] if before else ""
        if asked in header[start:] and asked not in header[:start]:
            raise DataError("the chat template writes the prompt differently for different replies")
        return start

    @staticmethod
    def _check_calls_are_written(calls: Sequence[dict[str, Any]], turn: str) -> None:
        for call in calls:
            if (name := call["function"]["name"]) not in turn:
                raise DataError(
                    f"the chat template does not write tool calls, so the call to {name!r} would "
                    "be lost; use a model that supports tools, or put the call in 'content'"
                )
