"""A chat as rows of text, which are filled in rather than rendered where that gives the same."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import NamedTuple

from pymlxc.packs.tokenizer import Tokenizer
from pymlxc.train.data.frame import Turn
from pymlxc.train.data.marks import LOST_THOUGHT, MARK, TEXT_KINDS, mark
from pymlxc.train.data.masking import ReplyFinder, with_thought
from pymlxc.train.data.messages import ChatMessage, is_reply
from pymlxc.train.data.sample import SFTSample
from pymlxc.train.data.spans import DETAIL, cut_reply

# Text that a template would not leave alone if it escaped, shortened or rewrote what it is given.
_AWKWARD = "1. A \"b\" 'c' \\ <d> & {e} 5%  f\tg\r\nh\n\n\n é 日本 🙂 " + "Long. " * 2000 + "End"
_UNANSWERED = "end with a user's turn, which has no reply and is not used"
_STENCIL_MESSAGES = 32
_STENCIL_KEYS = frozenset({"role", "weight", *TEXT_KINDS})


class TextRow(NamedTuple):
    """Pieces of text that are by turns out of the loss and in it, and whether EOS is to follow."""

    pieces: list[str]
    eos: bool


class ChatRows(NamedTuple):
    rows: list[TextRow]
    notices: tuple[str, ...]


class ChatWriter:
    """Writes chats in one template."""

    def __init__(self, tokenizer: Tokenizer, fixed: str, no_eos: bool) -> None:
        self._tokenizer, self._no_eos = tokenizer, no_eos
        self._finder = ReplyFinder(tokenizer.template_named(fixed), tokenizer)
        self._stencil = lru_cache(maxsize=256)(self._cut_stencil)

    def write(self, sample: SFTSample, limit: int) -> ChatRows:
        """Rows that together hold every reply once, each after the prompt that it answers.

        That is one row, unless the template rewrites earlier turns or ends them with no stop
        token. Replies whose prompts are beyond `limit` tokens are left out, but for the first.
        """
        written = self._write(sample, limit)
        if LOST_THOUGHT in written.notices and sample.meta.get("format") == "reasoning":
            # A column of reasoning goes before the answer, as it does outside a chat.
            messages = [with_thought(message, "{}\n\n") for message in sample.messages]
            written = self._write(replace(sample, messages=messages), limit)
        if written.rows and sample.messages[-1]["role"] == "user":
            return ChatRows(written.rows, (*written.notices, _UNANSWERED))
        return written

    def _write(self, sample: SFTSample, limit: int) -> ChatRows:
        if filled := self._filled(sample):
            return filled
        turns = self._finder.turns(sample.messages, sample.tools, sample.chat_template_kwargs)
        return self._joined(self._within(turns, limit), sample.messages)

    def _within(self, turns: Iterable[Turn], limit: int) -> Iterator[Turn]:
        for turn in turns:
            yield turn
            if len(self._tokenizer.start_of(turn.prompt, limit)) < len(turn.prompt):
                return

    def _joined(self, turns: Iterable[Turn], messages: list[ChatMessage]) -> ChatRows:
        rows: list[TextRow] = []
        notices: list[str] = []
        so_far = ""
        for turn, message in zip(turns, filter(is_reply, messages), strict=False):
            eos, reply = not (turn.stops or self._no_eos), [turn.reply]
            if DETAIL in message:
                reply = cut_reply(self._tokenizer, turn.reply, message["content"], message[DETAIL])
            if rows and not rows[-1].eos and turn.prompt.startswith(so_far):
                rows[-1] = TextRow([*rows[-1].pieces, turn.prompt[len(so_far) :], *reply], eos)
            else:
                rows.append(TextRow([turn.prompt, *reply], eos))
            so_far = turn.prompt + turn.reply
            notices += turn.notices
        return ChatRows(rows, tuple(dict.fromkeys(notices)))

    def _filled(self, sample: SFTSample) -> ChatRows | None:
        """The rows from the stencil for this shape, if there is one that holds for it."""
        variables = sample.chat_template_kwargs
        if sample.tools or len(sample.messages) > _STENCIL_MESSAGES:
            return None
        if variables and not all(isinstance(value, bool | str) for value in variables.values()):
            return None
        shape = []
        texts: list[str] = []
        for message in sample.messages:
            if not message.keys() <= _STENCIL_KEYS:
                return None
            thought = message.get("reasoning_content")
            shape.append((message["role"], message.get("weight", 1), thought is not None))
            texts += (message["content"],) if thought is None else (message["content"], thought)
        looked_for = self._looked_for
        for text in texts:
            if not text or len(text) > len(_AWKWARD) or text != text.strip() or looked_for(text):
                return None
        stencil = self._stencil(tuple(shape), tuple(variables.items()))
        return stencil and _fill(stencil, texts)

    @cached_property
    def _looked_for(self) -> Callable[[str], object]:
        """Whether a text holds something that the template may act on."""
        parts, wholes = self._finder.template.tested_strings()
        parts |= set(self._tokenizer.special_tokens.values())
        # A reply that opens with a tag may hold a thought, which `ReplyFinder` may move.
        search = re.compile("|".join(["^<", *(re.escape(part.lower()) for part in parts)])).search
        equals = {whole.lower() for whole in wholes}
        return lambda text: (lower := text.lower()) in equals or search(lower)

    def _cut_stencil(
        self, shape: tuple[tuple[str, int, bool], ...], variables: tuple[tuple[str, object], ...]
    ) -> ChatRows | None:
        """Rows with format fields for the texts, if awkward texts come out of it as if rendered."""
        places = [
            (place, key)
            for place, (_, _, has_thought) in enumerate(shape)
            for key in list(TEXT_KINDS)[: 1 + has_thought]
        ]

        def rendered(texts: Sequence[str]) -> ChatRows:
            chat: list[ChatMessage] = [
                {"role": role} | ({} if weight else {"weight": 0}) for role, weight, _ in shape
            ]
            for (place, key), text in zip(places, texts, strict=True):
                chat[place][key] = text
            return self._joined(self._finder.turns(chat, [], dict(variables)), chat)

        def as_format(text: str) -> str:
            escaped = text.replace("{", "{{").replace("}", "}}")
            return MARK.sub(lambda found: f"{{{marks.index(found[0])}}}", escaped)

        marks = [mark(place, TEXT_KINDS[key]) for place, key in places]
        awkward = [f"{_AWKWARD}{number}" for number in range(len(marks))]
        try:
            outline, expected = rendered(marks), rendered(awkward)
            rows = [TextRow(list(map(as_format, row.pieces)), row.eos) for row in outline.rows]
        except ValueError:
            return None  # the real chat then gives the error, with its own text
        if _fill(ChatRows(rows, outline.notices), awkward) != expected:
            return None
        rows = [TextRow(list(map(as_format, self._parted(row))), row.eos) for row in outline.rows]
        return ChatRows(rows, outline.notices)

    def _parted(self, row: TextRow) -> Iterator[str]:
        """The row's pieces, with the template's own text apart, which is then tokenised only once.

        It is often most of a short chat. The ids stay the same, as each cut is at an added token.
        """
        added = self._tokenizer.added_ids
        for piece in row.pieces:
            ids, offsets = self._tokenizer.encode_with_offsets(piece)
            edges = [span for token, span in zip(ids, offsets, strict=True) if token in added]
            cuts = {0, len(piece)}
            for found in MARK.finditer(piece):
                cuts.add(max((end for _, end in edges if end <= found.start()), default=0))
                cuts.add(min((start for start, _ in edges if start >= found.end()), default=0))
            parts = [piece[start:end] for start, end in pairwise(sorted(cuts))] or [""]
            for part in parts[:-1]:
                yield from (part, "")
            yield parts[-1]


def _fill(stencil: ChatRows, texts: Sequence[str]) -> ChatRows:
    rows = [
        TextRow([piece.format(*texts) for piece in pieces], eos) for pieces, eos in stencil.rows
    ]
    return ChatRows(rows, stencil.notices)
