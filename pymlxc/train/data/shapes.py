"""From a row to a sample for fine-tuning."""

from dataclasses import dataclass, field
from itertools import groupby

from pymlxc.train.data.keys import (
    ACCEPTED_FORMS,
    ALL_KEYS,
    CHAT_KEYS,
    CHOSEN_KEYS,
    LABEL_KEYS,
    REASONING_KEYS,
    REJECTED_KEYS,
    TOKEN_KEYS,
)
from pymlxc.train.data.messages import ChatMessage, holds_messages
from pymlxc.train.data.prompts import Prompt, joined, read_prompt, read_reply, read_template_inputs
from pymlxc.train.data.record import DataError, normal_fields
from pymlxc.train.data.row import Row
from pymlxc.train.data.sample import ChatTemplateConfig, SFTSample
from pymlxc.train.data.token_ids import read_token_ids
from pymlxc.train.data.values import as_list, as_switch, as_text

#: The key of `meta` that says why a sample was emptied.
LEFT_OUT = "left_out"
#: The format in `meta` of a plain prompt that has no reply, as opposed to a blank one.
PROMPT_ALONE = "prompt"


class PreferenceRowError(DataError):
    """A row has a chosen and a rejected reply, and no reply to fine-tune on."""


@dataclass
class DatasetConfig:
    """How rows are read.

    With `as_chat`, a prompt and its response become a user's and an assistant's turn, to be
    written in the chat template. `encoding` is needed only for files that are not Unicode.
    `columns` gives the data's own name for a key, as in `{"response": "sql"}`; an empty name
    ignores the key.
    """

    chat_template: ChatTemplateConfig = field(default_factory=ChatTemplateConfig)
    as_chat: bool = False
    encoding: str | None = None
    columns: dict[str, str] = field(default_factory=dict)


def read_sample(row: Row, config: DatasetConfig, needs_reply: bool = True) -> SFTSample:
    """Take what fine-tuning uses of a row. A prompt alone is an error if it `needs_reply`."""
    sample = _sample(row, config, needs_reply)
    if row.left:
        _take_repeats(row, sample)
        key = row.first(LABEL_KEYS) if sample.messages or sample.response else ""
        if key and (good := as_switch(row.left[key])) is not None:
            row.take(key)
            if not good:
                why = f"as {key!r} marks a bad reply; --columns {key}= ignores it"
                return SFTSample(meta=sample.meta | {LEFT_OUT: why})
    return sample


def _sample(row: Row, config: DatasetConfig, needs_reply: bool) -> SFTSample:
    if "input_ids" in row:
        return _token_sample(row, "input_ids")
    if "segments" in row and "text" not in row and (sample := _segments(row)):
        return sample
    if "text" in row and "completion" not in row:
        return SFTSample(text=row.text(("text",)), meta={"format": "text"})
    prefers = bool(row.first(CHOSEN_KEYS) and row.first(REJECTED_KEYS))
    if prefers and not row.first(("prompt", "instruction", "question", *CHAT_KEYS)):
        raise _preference_error()
    prompt = read_prompt(row)
    if prompt and (answered := _answered(prompt, row, config)):
        return answered
    if prefers:
        raise _preference_error()
    if prompt and prompt.shape.prompt[0] in CHAT_KEYS:
        return _chat(prompt, prompt.as_chat() if prompt.turns else [], row, config)
    if key := row.first(TOKEN_KEYS):
        return _token_sample(row, key)
    if prompt and (prompt.text or prompt.turns) and not needs_reply:
        if config.as_chat or prompt.turns:
            return _chat(prompt, prompt.as_chat(), row, config)
        return SFTSample(prompt.as_text(), meta={"format": PROMPT_ALONE})
    if row.mentions(("text", "input_ids", *CHAT_KEYS)):
        return SFTSample(meta={"format": "text"})  # empty, so it is left out and counted
    raise DataError(f"the keys found ({row.listing()}) fit none of the forms: {ACCEPTED_FORMS}")


def _answered(prompt: Prompt, row: Row, config: DatasetConfig) -> SFTSample | None:
    """The prompt with its reply, or None if the row has none."""
    shape = prompt.shape
    key = row.first(shape.response)
    whole_chat = shape.prompt[0] in CHAT_KEYS
    if whole_chat and prompt.turns and prompt.turns[-1]["role"] == "assistant":
        if key != "completion":
            return _chat(prompt, prompt.as_chat(), row, config)
        if prompt.turns[-1]["content"] == row.left[key]:
            prompt.turns.pop()
    elif not (key or (not whole_chat and row.mentions(shape.response + REASONING_KEYS))):
        return None
    if not (config.as_chat or prompt.turns or is_turns(row.left.get(key))):
        response = joined(row.thought(), row.text((key,)))
        return SFTSample(prompt.as_text(), response, meta={"format": shape.format})
    context = prompt.as_chat()
    # LLaMA-Factory trains the replies in `history`; TRL trains none in a prompt.
    if key == "completion" or not (whole_chat or row.mentions(("history",))):
        context = [as_context(turn) for turn in context]
    return _chat(prompt, context + read_reply(row, key), row, config)


def is_turns(value: object) -> bool:
    """Whether a reply is a message or a list of them."""
    return holds_messages([value] if isinstance(value, dict) else value)


def as_context(turn: ChatMessage) -> ChatMessage:
    """The message, out of the loss."""
    return turn | {"weight": 0} if turn["role"] == "assistant" else turn


def _chat(prompt: Prompt, turns: list[ChatMessage], row: Row, config: DatasetConfig) -> SFTSample:
    last = turns[-1] if turns and row.left else {}
    has_room = last.get("role") == "assistant" and "reasoning_content" not in last
    if has_room and (thought := row.thought()):
        last["reasoning_content"] = thought
    tools, keywords = read_template_inputs(row)
    return SFTSample(
        meta={"format": prompt.shape.format},
        messages=turns,
        tools=tools,
        template=config.chat_template.template,
        chat_template_kwargs=keywords,
    )


def _token_sample(row: Row, key: str) -> SFTSample:
    ids, weights = read_token_ids(row, key)
    return SFTSample(meta={"format": "token_ids"}, ids=ids, weights=weights)


def _segments(row: Row) -> SFTSample | None:
    """Axolotl's pieces of text, each with a `label` that says whether it is trained."""
    value = row.left["segments"]
    if not (isinstance(value, list) and all(isinstance(piece, dict) for piece in value)):
        return None
    pieces = map(normal_fields, as_list(row.take("segments"), "segments"))
    runs = [
        (label, "".join(as_text(piece.get("text"), "text") for piece in run))
        for label, run in groupby(pieces, lambda piece: as_switch(piece.get("label")))
    ]
    if [label for label, _ in runs] not in ([False, True], [True], [False]):
        raise DataError(
            "'segments' must be text with the label false, then text with the label true; "
            "for other masks, give 'messages', or 'input_ids' and 'labels'"
        )
    texts = dict(runs)
    return SFTSample(texts.get(False, ""), texts.get(True, ""), meta={"format": "prompt_response"})


def _take_repeats(row: Row, sample: SFTSample) -> None:
    """Many sets repeat part of a row, as a `prompt` beside its `messages`. That loses nothing."""
    said = [sample.prompt, sample.response, *(turn["content"] for turn in sample.messages)]
    for key in row.left.keys() & ALL_KEYS - {*CHOSEN_KEYS, *REJECTED_KEYS, *LABEL_KEYS}:
        value = row.left[key]
        if isinstance(value, str) and any(value.strip() in text for text in said):
            row.take(key)


def _preference_error() -> DataError:
    return PreferenceRowError(
        "this is a preference row, with a chosen and a rejected reply, which fine-tuning does not "
        "compare; train it with `pymlxc dpo`, or to fine-tune on the chosen one alone, pass "
        "--columns response=chosen,rejected="
    )
