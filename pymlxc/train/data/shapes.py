"""From a row's keys to a sample: go-mlx's six shapes, and token ids."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pymlxc.common.settings import check_settings
from pymlxc.train.data.keys import (
    ACCEPTED_FORMS,
    CHAT_FORMATS,
    CONTEXT_KEYS,
    PAIR_SHAPES,
    TOKEN_KEYS,
    PairShape,
)
from pymlxc.train.data.messages import ChatMessage, holds_messages, read_messages, read_tools
from pymlxc.train.data.record import DataError, DataWarning, Record
from pymlxc.train.data.sample import ChatTemplateConfig, SFTSample, fixed_chat
from pymlxc.train.data.token_ids import read_token_ids
from pymlxc.train.data.values import as_list, first_text, is_missing

_Fields = Mapping[str, Any]


@dataclass
class DatasetConfig:
    """How rows are read.

    With `as_chat`, a prompt and its response become a user's and an assistant's turn, to be
    written in the chat template. `encoding` is needed only for files that are not Unicode.
    """

    chat_template: ChatTemplateConfig = field(default_factory=ChatTemplateConfig)
    as_chat: bool = False
    encoding: str | None = None


class SampleReader:
    """Gives the records of one source their meaning."""

    def __init__(self, config: DatasetConfig) -> None:
        check_settings(config)
        self._config = config
        self._warned: set[str] = set()

    def read(self, record: Record) -> SFTSample:
        try:
            sample = self._sample(record)
        except DataError as error:
            raise DataError(f"{record.origin}: {error}") from None
        sample.origin = record.origin
        return sample

    def _sample(self, record: Record) -> SFTSample:
        fields = record.fields
        if _filled(fields.get("input_ids")):
            return _token_sample(fields, "input_ids")
        if text := first_text(fields, ("text",)):
            self._warn_of_unused(record, "text", (*CHAT_FORMATS, *PAIR_SHAPES[0].response))
            return SFTSample(text=text, meta={"format": "text"})
        for key, name in CHAT_FORMATS.items():
            if _filled(fields.get(key)):
                return self._chat(fields, read_messages(fields[key], key), name)
        shapes = [shape for shape in PAIR_SHAPES if _has_pair(fields, shape)]
        if shapes:
            # A table of mixed shapes has every column in every row, most of them blank.
            used = (shape for shape in shapes if any(_filled(fields.get(k)) for k in shape.prompt))
            shape = next(used, shapes[0])
            if not shape.context:
                self._warn_of_unused(record, "prompt", CONTEXT_KEYS)
            return self._pair(fields, shape)
        for key in TOKEN_KEYS:
            if _filled(fields.get(key)):
                return _token_sample(fields, key)
        if any(not is_missing(fields.get(key)) for key in ("text", "input_ids", *CHAT_FORMATS)):
            return SFTSample(meta={"format": "text"})  # empty, so it is left out and counted
        keys = [f"{key} (null)" if is_missing(value) else key for key, value in fields.items()]
        found = ", ".join(keys)[:200] or "none"
        raise DataError(f"the keys found ({found}) fit none of the forms: {ACCEPTED_FORMS}")

    def _chat(self, fields: _Fields, messages: list[ChatMessage], name: str) -> SFTSample:
        system = first_text(fields, ("system",))
        if system and not (messages and messages[0]["role"] == "system"):
            messages = [{"role": "system", "content": system}, *messages]
        template = self._config.chat_template
        sample = SFTSample(
            meta={"format": name},
            messages=messages,
            tools=read_tools(fields.get("tools")),
            template=template.template,
        )
        # Ported code reads a chat through these three fields, which hold its last reply.
        replies = [index for index, turn in enumerate(messages) if turn["role"] == "assistant"]
        if replies:
            sample.prompt = fixed_chat(messages[: replies[-1]], template, cue=True)
            sample.response = messages[replies[-1]]["content"]
        else:
            sample.text = fixed_chat(messages, template, cue=False)
        return sample

    def _pair(self, fields: _Fields, shape: PairShape) -> SFTSample:
        if holds_messages(fields.get("prompt")):
            return self._chat(fields, _split_chat(fields, shape), shape.format)
        prompt = _joined(first_text(fields, shape.prompt), first_text(fields, shape.context))
        response = _joined(first_text(fields, shape.thinking), first_text(fields, shape.response))
        history = _history(fields)
        if self._config.as_chat or history:
            return self._chat(fields, [*history, *_exchange(prompt, response)], shape.format)
        prompt = _joined(first_text(fields, ("system",)), prompt)
        return SFTSample(prompt, response, meta={"format": shape.format})

    def _warn_of_unused(self, record: Record, used: str, others: tuple[str, ...]) -> None:
        """Say once that the key `used` hides one of `others`, which other shapes would read."""
        if used in self._warned:
            return
        if hidden := [key for key in others if _filled(record.fields.get(key))]:
            self._warned.add(used)
            warnings.warn(
                f"{record.origin}: the row has both {used!r} and {hidden[0]!r}; "
                f"only {used!r} is used",
                DataWarning,
                stacklevel=2,
            )


def _filled(value: Any) -> bool:
    if isinstance(value, str):
        return bool(value.strip())
    return len(value) > 0 if isinstance(value, list | tuple) else not is_missing(value)


def _has_pair(fields: _Fields, shape: PairShape) -> bool:
    parts = (shape.prompt, shape.response + shape.thinking)
    return all(any(not is_missing(fields.get(key)) for key in keys) for keys in parts)


def _joined(*parts: str) -> str:
    return "\n\n".join(part for part in parts if part)


def _exchange(prompt: object, response: object) -> list[ChatMessage]:
    turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
    return read_messages(turns, "messages")


def _history(fields: _Fields) -> list[ChatMessage]:
    """The earlier turns that some Alpaca sets keep as [prompt, response] pairs."""
    pairs = as_list(fields.get("history"), "history")
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise DataError("'history' must be a list of [prompt, response] pairs")
    return [turn for pair in pairs for turn in _exchange(*pair)]


def _split_chat(fields: _Fields, shape: PairShape) -> list[ChatMessage]:
    """A chat whose prompt is a list of messages, and whose response is more of them or a text."""
    given = (key for key in shape.response if not is_missing(fields.get(key)))
    key = next(given, None)
    if key is None:
        raise DataError("the row has a chat for its prompt, but no response")
    turns = [{"role": "assistant", "content": fields[key]}]
    if holds_messages(fields[key]):
        turns = as_list(fields[key], key)
    return read_messages([*as_list(fields["prompt"], "prompt"), *turns], "prompt")


def _token_sample(fields: _Fields, key: str) -> SFTSample:
    ids, weights = read_token_ids(fields, key)
    return SFTSample(meta={"format": "token_ids"}, ids=ids, weights=weights)
