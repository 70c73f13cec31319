"""From a row to replies that are judged: a chosen and a rejected one, or one with a label."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from pymlxc.train.data.keys import CHAT_KEYS, CHOSEN_KEYS, LABEL_KEYS, REJECTED_KEYS, SYSTEM_KEYS
from pymlxc.train.data.messages import ChatMessage, holds_messages, read_messages
from pymlxc.train.data.notices import Tally
from pymlxc.train.data.prompts import read_prompt, read_reply, read_template_inputs
from pymlxc.train.data.reading import Reading, entries
from pymlxc.train.data.record import DataError, Record, located, normal_fields
from pymlxc.train.data.row import Row
from pymlxc.train.data.sample import SFTSample
from pymlxc.train.data.shapes import DatasetConfig, as_context, is_turns, read_sample
from pymlxc.train.data.token_ids import read_token_ids
from pymlxc.train.data.values import as_switch

_LAST_WORD = re.compile(r"\A\S*\s*")  # of a reversed text
_FORMS = "prompt + chosen + rejected; chosen + rejected; for KTO also prompt + completion + label"


class Judged(NamedTuple):
    """A prompt with one reply, of which only the reply is in the loss."""

    sample: SFTSample
    good: bool


def judged_rows(
    reading: Reading, block: bytes, unused: Tally, pairs_only: bool = False
) -> Iterator[list[Judged]]:
    """`read_judged` for each row of a block."""
    for entry in entries(block):
        with located(entry.origin):
            if not isinstance(entry, Record):
                raise DataError("an SFTSample holds no preference; give rows as dicts")
            row = reading.columns.row(entry.fields)
            replies = read_judged(row, reading.config)
            if pairs_only and len(replies) != 2:
                raise DataError("the row has one labelled reply, not a pair; train it by KTO")
        for name in dict.fromkeys(row.unused()):
            unused.add(name, entry.origin)
        for reply in replies:
            reply.sample.origin = entry.origin
        yield replies


def read_judged(row: Row, config: DatasetConfig) -> list[Judged]:
    """The chosen reply and then the rejected one, or the one that has a label."""
    if "chosen_ids" in row:
        pair = _id_pair(row)
    elif row.mentions(CHOSEN_KEYS) and row.mentions(REJECTED_KEYS):
        pair = _pair(row, config)
    elif key := row.first(LABEL_KEYS):
        return [_labelled(row, key, config)]
    else:
        raise DataError(
            f"the keys found ({row.listing()}) fit none of the forms: {_FORMS}. "
            "Give other names with --columns chosen=NAME,rejected=NAME"
        )
    return [Judged(pair[0], True), Judged(pair[1], False)]


def _labelled(row: Row, key: str, config: DatasetConfig) -> Judged:
    good = as_switch(value := row.take(key))
    if good is None:
        raise DataError(f"{key!r} must be true or false, got {value!r:.40}")
    sample = read_sample(row, config)
    # The label is that of the last reply.
    asked = max(
        (at for at, turn in enumerate(sample.messages) if turn["role"] == "user"), default=0
    )
    sample.messages[:asked] = map(as_context, sample.messages[:asked])
    return Judged(sample, good)


def _id_pair(row: Row) -> list[SFTSample]:
    prompt, *replies = (
        read_token_ids(row, key)[0] if key in row else []
        for key in ("prompt_ids", "chosen_ids", "rejected_ids")
    )
    return [
        SFTSample(ids=prompt + ids, weights=[0.0] * len(prompt) + [1.0] * len(ids))
        for ids in replies
    ]


def _pair(row: Row, config: DatasetConfig) -> list[SFTSample]:
    if isinstance(inner := row.left.get("input"), Mapping):  # OpenAI nests the chat and its tools
        del row.left["input"]
        row.left |= Row(normal_fields(inner)).left
    keys = [row.first(CHOSEN_KEYS), row.first(REJECTED_KEYS)]
    if any(is_turns(row.left.get(key)) for key in keys):
        replies = [read_reply(row, key) for key in keys]
        if replies[0][0]["role"] != "assistant":
            return _whole_chats(row, replies, config)
        if not (prompt := read_prompt(row)):
            raise DataError("the replies have no prompt; give one, or give both chats whole")
        return _chats(prompt.as_chat(), replies, row, config)
    texts = [row.text((key,)) for key in keys]
    if not (prompt := read_prompt(row)):
        if config.as_chat:
            raise DataError("without a prompt column, two texts cannot be written as chats")
        # A word is never split, as its halves would be other tokens than the whole.
        common = os.path.commonprefix(texts)  # noqa: RUF071
        shared = len(common) - len(_LAST_WORD.findall(common[::-1])[0])
        return [SFTSample(text[:shared], text[shared:]) for text in texts]
    if prompt.turns or config.as_chat:
        replies = [[{"role": "assistant", "content": text}] for text in texts]
        return _chats(prompt.as_chat(), replies, row, config)
    return [SFTSample(prompt.as_text(), text) for text in texts]


def _whole_chats(
    row: Row, chats: list[list[ChatMessage]], config: DatasetConfig
) -> list[SFTSample]:
    """Two chats, whose prompt is the turns that they share."""
    same = [ours == theirs for ours, theirs in zip(*chats, strict=False)]
    shared = same.index(False) if False in same else len(same) - 1
    if any(chat[shared]["role"] != "assistant" for chat in chats):
        raise DataError(f"the two chats differ in message {shared + 1}, which is not a reply")
    context = chats[0][:shared]
    # Many sets also have the prompt by itself, or a copy of the chosen chat.
    for key in ("prompt", "question", "instruction", *CHAT_KEYS):
        value = row.left.get(key)
        turns = read_messages(value, key, []) if holds_messages(value) else None
        if turns in (context, chats[0]) or value in [turn["content"] for turn in context]:
            row.take(key)
    if chats[0][0]["role"] != "system" and (system := row.text(SYSTEM_KEYS)):
        context.insert(0, {"role": "system", "content": system})
    return _chats(context, [chat[shared:] for chat in chats], row, config)


def _chats(
    context: list[ChatMessage], replies: list[list[ChatMessage]], row: Row, config: DatasetConfig
) -> list[SFTSample]:
    tools, keywords = read_template_inputs(row)
    if context[-1:] == replies[0]:  # the chat was given with its chosen reply
        context = context[:-1]
    return [
        SFTSample(
            messages=[*map(as_context, context), *reply],
            tools=tools,
            template=config.chat_template.template,
            chat_template_kwargs=keywords,
        )
        for reply in replies
    ]
