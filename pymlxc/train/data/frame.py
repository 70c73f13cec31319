"""Cuts one reply, and the prompt before it, out of what a chat template writes."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from os.path import commonprefix
from typing import NamedTuple

from pymlxc.train.data import marks
from pymlxc.train.data.marks import MARK, mark
from pymlxc.train.data.messages import ChatMessage
from pymlxc.train.data.record import DataError

#: (messages, add_generation_prompt) -> text
Render = Callable[[list[ChatMessage], bool], str]

# A tag, a word or a sign. Two renderings are compared by these, so that no marker is cut in two.
_ATOM = re.compile(r"<[^<>\s]{1,60}>|\[[^\[\]\s]{1,60}\]|\w+|\S")
_OPENING_BLOCK = re.compile(r"\s*<(\w+)>(?P<text>.*?)(?P<end></\1>)\s*", re.DOTALL)
_QUESTION = [{"role": "user", "content": mark(0, "text")}]
_NOT_FOUND = "the chat template does not write the assistant's reply, so there is nothing to train"
_OTHER_PROMPT = (
    "have a reply that cannot follow the template's generation prompt, so it is trained after "
    "another prompt than chat sends; set the template's switch, such as enable_thinking, in "
    "the rows' 'chat_template_kwargs'"
)


class Turn(NamedTuple):
    """A reply, all that comes before it, and what the user must be told about them."""

    prompt: str
    reply: str
    stops: bool  # whether the reply ends with a token that stops generation
    notices: tuple[str, ...] = ()


@dataclass
class Frame:
    """What a template writes around one reply, learnt from marks. It then cuts out real replies."""

    shaped: Render
    before: list[ChatMessage]
    reply: ChatMessage
    stop: re.Pattern[str]

    def __post_init__(self) -> None:
        prompt = self.shaped(self.before, True) if self.before else ""
        # The last text of the prompt, from which the cue leads to the reply.
        written = [found[0] for found in MARK.finditer(prompt)]
        self._anchor = written[-1] if written else ""
        self._repeats = written.count(self._anchor)
        self.cue = self._past_anchor(prompt)
        self._own_mark = mark(len(self.before), "text")
        plain = self.shaped([*self.before, {"role": "assistant", "content": self._own_mark}], False)
        self._header, found, ending = self._past_anchor(plain).partition(self._own_mark)
        if not found:
            raise DataError(_NOT_FOUND)
        past_turn = "".join(self.stop.split(ending, maxsplit=1)[1:]).strip()
        always_cues = bool(past_turn) and self.cue.rstrip().endswith(past_turn)
        cues = always_cues or self.shaped(_QUESTION, True) != self.shaped(_QUESTION, False)
        self._has_cue = bool(prompt) and cues
        whole = self.shaped([*self.before, self.reply], False)
        own = [found for found in MARK.finditer(whole) if int(found["place"]) == len(self.before)]
        self._ending = whole[own[-1].end() :] if own else ending

    def outline(self) -> Turn:
        """The turn with marks for its texts."""
        return self._cut(self.shaped, self.before, self.reply)

    def turn(self, render: Render, before: list[ChatMessage], reply: ChatMessage) -> Turn:
        """The real turn. Text that the template cuts out of the reply is put back."""
        turn, content = self._cut(render, before, reply), reply["content"]
        if marks.holds(self.cue + turn.reply, content):
            block = None if "reasoning_content" in reply else _OPENING_BLOCK.match(content)
            if block and (self.cue + turn.reply).count(block["end"]) > content.count(block["end"]):
                # The template put an empty block of its own first: it wants the thought apart.
                parts = {
                    "reasoning_content": block["text"].strip(),
                    "content": content[block.end() :],
                }
                apart = self._cut(render, before, {**reply, **parts})
                return apart if marks.holds(self.cue + apart.reply, content) else turn
            return turn

        def restoring(chat: list[ChatMessage], cue: bool) -> str:
            return render(chat, cue).replace(self._own_mark, content)

        return self._cut(restoring, before, {**reply, "content": self._own_mark})

    def _cut(self, render: Render, before: list[ChatMessage], reply: ChatMessage) -> Turn:
        prompt = render(before, True) if before else ""
        whole = render([*before, reply], False)
        notices: tuple[str, ...] = ()
        if whole.startswith(prompt):
            text = whole[len(prompt) :]
        else:
            # With marks for the earlier turns, none of their text can get into the reply.
            tail = self._past_anchor(render([*self.before, reply], False))
            cue, text = self._aligned(tail)
            if cue != self.cue:
                prompt, notices = prompt.removesuffix(self.cue) + cue, (_OTHER_PROMPT,)
        if not self._has_cue:  # the turn's own header stands for one
            header = self._header.removeprefix(self.cue).rstrip(" ")
            header = text[: _agreement(header, text).in_second] if header else ""
            prompt, text = prompt + header, text[len(header) :]
        return Turn(prompt, *self._ended(text), notices)

    def _aligned(self, tail: str) -> tuple[str, str]:
        """Part `tail`, which runs from the prompt's last text, into a cue and a reply."""
        with_cue, with_header = _agreement(self.cue, tail), _agreement(self._header, tail)
        if with_cue.whole:
            return self.cue, tail[with_cue.in_second :]
        if with_header.whole and with_cue.in_second <= with_header.in_second:
            return self.cue, tail[with_header.in_second :]  # the cue has more than a finished turn
        start = min(with_cue.in_second, with_header.in_second)
        return tail[:start], tail[start:]

    def _ended(self, text: str) -> tuple[str, bool]:
        """The text through the token that stops it, and whether there is one."""
        count = len(self.stop.findall(self._ending))
        stops = list(self.stop.finditer(text))
        if 0 < count <= len(stops):
            return text[: stops[-count].end()], True
        text = text.removesuffix(self._ending[len(self._ending.rstrip()) :])
        opener = self._next_opener()
        return text + opener, bool(opener)

    def _next_opener(self) -> str:
        """The stop token that opens the next turn, where a template has none to close this one."""
        role = "tool" if "tool_calls" in self.reply else "user"
        place = len(self.before) + 1
        chat = [*self.before, self.reply, {"role": role, "content": mark(place, "text")}]
        try:
            text = self.shaped(chat, False).partition(mark(place, "text"))[0]
        except ValueError:
            return ""
        between = MARK.split(text)[-1].removeprefix(self._ending.rstrip())
        found = self.stop.match(between)
        return found[0] if found else ""

    def _past_anchor(self, text: str) -> str:
        if self._anchor not in text:
            raise DataError("the chat template writes the prompt differently once it is answered")
        return text.split(self._anchor, self._repeats)[-1] if self._anchor else text


class _Agreement(NamedTuple):
    whole: bool  # whether all of the first text was matched
    in_second: int  # where the match ends in the second


def _agreement(first: str, second: str) -> _Agreement:
    """How far `second` begins as `first` does, whatever white space lies between their words."""
    end, end_in_first = 0, 0
    for ours, theirs in zip(_ATOM.finditer(first), _ATOM.finditer(second), strict=False):
        if ours[0] != theirs[0]:
            break
        end, end_in_first = theirs.end(), ours.end()
    rest = first[end_in_first:]
    space = commonprefix([rest[: len(rest) - len(rest.lstrip())], second[end:]])  # noqa: RUF071
    return _Agreement(not rest.strip(), end + len(space))
