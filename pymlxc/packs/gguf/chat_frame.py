"""A chat template reduced to the fixed text that it puts around messages.

Ollama's templates are Go's, and a model's is Jinja, which cannot be translated in general. So the
template is run on marked chats, and what is learnt from those is checked on others.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product

Render = Callable[[list[dict[str, str]]], str]

#: Where the system prompt stands in a piece of a `Frame`.
SYSTEM = "Text7f3aS"
WHITE_SPACE = " \n\t\r"
_TURN = "Text7f3aT"
_ROLES = ("system", "user", "assistant")
# A template that escapes, shortens or rewrites a text would not leave this alone.
_AWKWARD = "1. A \"b\" 'c' \\ <d> & {e} 5%  f\tg\nh\n\n\n é 日本 🙂 " + "Long. " * 200 + "End"


@dataclass(frozen=True)
class Frame:
    """The text before each kind of message, and after the last."""

    only: str  # before a user's message that is both the first and the last
    first: str
    reply: str
    later: str
    last: str  # some formats keep the system prompt here
    cue: str


@dataclass(frozen=True)
class ChatFrames:
    """`with_system` is None for a format that refuses or drops a system prompt."""

    plain: Frame
    with_system: Frame | None
    trimmed: frozenset[str] = frozenset()  # the roles whose text loses the space around it
    is_exact: bool = True  # also for texts that have such space

    def prompt(self, system: str, turns: Sequence[str]) -> str:
        """The prompt for turns that are the user's and the assistant's by turns."""
        frame = self.with_system if system and self.with_system else self.plain
        leads = [frame.first, *[frame.reply, frame.later] * (len(turns) // 2)]
        leads[-1] = frame.last if turns[1:] else frame.only
        parts, system = [], self._text("system", system)
        for index, (lead, text) in enumerate(zip(leads, turns, strict=True)):
            parts += [lead.replace(SYSTEM, system), self._text(_ROLES[1 + index % 2], text)]
        return "".join(parts) + frame.cue.replace(SYSTEM, system)

    def _text(self, role: str, text: str) -> str:
        return text.strip(WHITE_SPACE) if role in self.trimmed else text


def chat_frames(render: Render) -> ChatFrames:
    """Learn the frames of the template that `render` runs. ValueError says why it has none."""
    try:
        with_system = _frame(render, SYSTEM)
    except ValueError:
        with_system = None
    is_used = with_system is not None and SYSTEM in "".join(vars(with_system).values())
    frames = ChatFrames(_frame(render, ""), with_system if is_used else None)
    if not _agrees(frames, render, ""):
        raise ValueError("it does more than put fixed text around each message")
    for chosen in product((False, True), repeat=len(_ROLES)):
        roles = frozenset(role for role, is_trimmed in zip(_ROLES, chosen) if is_trimmed)  # noqa: B905
        if _agrees(trimming := replace(frames, trimmed=roles), render, " \n "):
            return trimming
    return replace(frames, is_exact=False)


def _frame(render: Render, system: str) -> Frame:
    only, cue = _pieces(render, system, 1)
    first, reply, later, _, last, _ = _pieces(render, system, 5)
    return Frame(only, first, reply, later, last, cue)


def _pieces(render: Render, system: str, count: int) -> list[str]:
    marks = [f"{_TURN}{index}" for index in range(count)]
    parts = re.split(rf"({_TURN}\d)", render(_chat(system, marks)))
    if parts[1::2] != marks:
        raise ValueError("it does not write each message once and in order")
    return parts[::2]


def _agrees(frames: ChatFrames, render: Render, space: str) -> bool:
    systems = ["", f"{space}Rules {_AWKWARD}{space}"][: 2 if frames.with_system else 1]
    for system, count in product(systems, (1, 3, 7)):
        turns = [f"{space}Turn {index} {_AWKWARD}{space}" for index in range(count)]
        if frames.prompt(system, turns) != render(_chat(system, turns)):
            return False
    return True


def _chat(system: str, turns: Sequence[str]) -> list[dict[str, str]]:
    messages = [{"role": _ROLES[1 + i % 2], "content": text} for i, text in enumerate(turns)]
    return [{"role": "system", "content": system}, *messages] if system else messages
