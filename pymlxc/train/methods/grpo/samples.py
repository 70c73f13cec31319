"""Prompts and expected answers, from SFT samples or from rows that need not have a response."""

import json
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

from pymlxc.common.records import plain
from pymlxc.train.data.dataset import Data, SFTDataset, read_samples
from pymlxc.train.data.keys import CHAT_FORMATS, PAIR_SHAPES, TOKEN_KEYS
from pymlxc.train.data.messages import ChatMessage, holds_messages, read_messages, read_tools
from pymlxc.train.data.record import DataError, DataWarning, Record, make_record
from pymlxc.train.data.sample import SFTSample
from pymlxc.train.data.sources import is_rows, read_records, source_name, split_file
from pymlxc.train.data.token_ids import read_token_ids
from pymlxc.train.data.values import as_text, first_text, is_missing
from pymlxc.train.methods.grpo.types import GRPOSample

_ANSWER_KEYS = ("answer", "expected_answer", "solution", "output")
_RESPONSE_KEYS = PAIR_SHAPES[0].response
_REASONING_KEYS = ("reasoning", "thinking")
_PROMPT_KEYS = (*dict.fromkeys(key for shape in PAIR_SHAPES for key in shape.prompt), "text")
_ANSWER_LABEL = re.compile(r"(final answer:|answer:|solution:|####)\s*", re.IGNORECASE)


def split_answer(text: str) -> tuple[str, str]:
    """The text before its last line, and that line without a label such as "Answer:"."""
    reasoning, _, last = text.strip().rpartition("\n")
    label = _ANSWER_LABEL.match(last := last.strip())
    return reasoning.strip(), last[label.end() :] if label else last


def extract_grpo_expected_answer(sample: SFTSample) -> str:
    """The answer in `meta`, or else the last line of the response (or of the text)."""
    stated = first_text(sample.meta, _ANSWER_KEYS)
    return stated or split_answer(sample.response.strip() or sample.text)[1]


def grpo_sample_from_sft(sample: SFTSample) -> GRPOSample:
    """The sample's prompt, with its response as the reference answer."""
    # A sample that was built by hand has not been through the reader.
    if sample.messages and not sample.origin:
        turns = read_messages(sample.messages, "messages")
        said = [turn["content"] for turn in turns if turn["role"] == "assistant"]
        response = sample.response or "".join(said[-1:])
        sample = replace(sample, messages=turns, response=response)
    expected, response = extract_grpo_expected_answer(sample), sample.response.strip()
    replies = [at for at, turn in enumerate(sample.messages) if turn["role"] == "assistant"]
    return GRPOSample(
        prompt=sample.prompt.strip() or sample.text.strip(),
        reference_answer=response,
        expected_answer=expected,
        reasoning=first_text(sample.meta, _REASONING_KEYS)
        or (response.removesuffix(expected).strip() if expected else ""),
        meta=dict(sample.meta),
        messages=sample.messages[: replies[-1] if replies else None],
        tools=sample.tools,
        ids=_prompt_ids(sample.ids, sample.weights),
        origin=sample.origin,
    )


def read_prompts(
    data: Data, *, split: str = "train", limit: int = 0, encoding: str | None = None
) -> list[GRPOSample]:
    """The first `limit` samples (0 for all) of a dataset. Those without a prompt are left out."""
    if isinstance(data, str | os.PathLike):
        data = split_file(data, split)
    usable: list[GRPOSample] = []
    empty: list[GRPOSample] = []
    for number, sample in enumerate(islice(_stream(data, limit, encoding), limit or None), 1):
        named = sample if sample.origin else replace(sample, origin=f"sample {number}")
        has_prompt = sample.prompt.strip() or sample.messages or len(sample.ids)
        (usable if has_prompt else empty).append(named)
    if not usable:
        raise DataError(f"{source_name(data)} holds no samples with a prompt")
    if empty:
        warnings.warn(
            f"{len(empty):,} of {len(empty) + len(usable):,} samples left out, having no prompt "
            f"(the first is {empty[0].origin})",
            DataWarning,
            stacklevel=2,
        )
    return usable


def _stream(data: Data, limit: int, encoding: str | None) -> Iterator[GRPOSample]:
    if isinstance(data, SFTDataset):
        yield from map(grpo_sample_from_sft, read_samples(data, limit=limit))
    elif not is_rows(data):
        yield from map(_read_record, read_records(data, encoding))
    else:
        for number, row in enumerate(data, 1):
            if isinstance(row, GRPOSample):
                yield replace(row, expected_answer=as_text(row.expected_answer, "expected_answer"))
            elif isinstance(row, SFTSample):
                yield grpo_sample_from_sft(row)
            else:
                fields = {"prompt": row} if isinstance(row, str) else row
                yield _read_record(make_record(fields, f"row {number}"))


def _read_record(record: Record) -> GRPOSample:
    try:
        sample, used = _read_prompt(record.fields)
        others = {key: value for key, value in record.fields.items() if key not in (*used, "tools")}
        _read_answer(others, sample)
    except DataError as error:
        raise DataError(f"{record.origin}: {error}") from None
    sample.origin = record.origin
    return sample


def _read_prompt(fields: Mapping[str, Any]) -> tuple[GRPOSample, list[str]]:
    """A sample with the row's prompt, and the keys that it came from."""
    system = first_text(fields, ("system",))
    opening = [{"role": "system", "content": system}] if system else []
    for key in (*CHAT_FORMATS, "prompt"):
        if _is_chat(key, fields.get(key)):
            turns = read_messages(fields[key], key)
            own_system = bool(turns) and turns[0]["role"] == "system"
            return _chat_sample(turns if own_system else opening + turns, fields), [key]
    if parts := _plain_prompt(fields):
        prompt = "\n\n".join(parts.values())
        turns = [*opening, {"role": "user", "content": prompt}] if system else []
        return GRPOSample(prompt, messages=turns), list(parts)
    for key in TOKEN_KEYS:
        if _column_text(fields.get(key), key):
            return GRPOSample(ids=_prompt_ids(*read_token_ids(fields, key))), [key]
    if not fields.keys() & {*_PROMPT_KEYS, *CHAT_FORMATS}:
        raise DataError(
            f"the keys found ({', '.join(fields)[:200] or 'none'}) include no prompt; use one of "
            f"{', '.join([*_PROMPT_KEYS, *CHAT_FORMATS, 'input_ids'])}"
        )
    return GRPOSample(), []


def _is_chat(key: str, value: Any) -> bool:
    if key != "prompt":
        return bool(_column_text(value, key))
    return holds_messages(value)


def _plain_prompt(fields: Mapping[str, Any]) -> dict[str, str]:
    """The parts of a prompt that is text, under their keys."""

    def first(keys: tuple[str, ...]) -> dict[str, str]:
        texts = ((key, as_text(fields.get(key), key)) for key in keys)
        return next(({key: text} for key, text in texts if text), {})

    for shape in PAIR_SHAPES:
        if prompt := first(shape.prompt):
            return prompt | first(shape.context)
    return first(("text",))


def _chat_sample(turns: list[ChatMessage], fields: Mapping[str, Any]) -> GRPOSample:
    """A chat that ends with the assistant has its reference answer there."""
    answered = bool(turns) and turns[-1]["role"] == "assistant"
    asked = turns[:-1] if answered else turns
    return GRPOSample(
        prompt=asked[-1]["content"] if asked else "",
        reference_answer=turns[-1]["content"] if answered else "",
        messages=asked,
        tools=read_tools(fields.get("tools")),
    )


def _read_answer(fields: Mapping[str, Any], sample: GRPOSample) -> None:
    texts = {key: _column_text(value, key) for key, value in fields.items()}
    sample.meta = {key: text for key, text in texts.items() if text}
    sample.reference_answer = sample.reference_answer or _one_text(fields, _RESPONSE_KEYS)
    reasoning, answer = split_answer(_one_text(fields, ("answer",)) or sample.reference_answer)
    sample.expected_answer = _one_text(fields, ("expected_answer",)) or answer
    sample.reasoning = _one_text(fields, _REASONING_KEYS) or reasoning


def _one_text(fields: Mapping[str, Any], keys: tuple[str, ...]) -> str:
    """Empty for a list of answers, which only a reward function of the user's can interpret."""
    try:
        return first_text(fields, keys)
    except DataError:
        return ""


def _column_text(value: Any, key: str) -> str:
    """Text and numbers as text, and a list or an object as JSON, for a reward to parse."""
    if is_missing(value):
        return ""
    if isinstance(value, str | int | float):
        return as_text(value, key)
    value = plain(value)
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str) if value else ""
    return str(value)


def _prompt_ids(ids: list[int], weights: list[float]) -> list[int]:
    """The ids before the first that is marked as a target, or all of them if none is."""
    return list(ids[: next((at for at, weight in enumerate(weights) if weight), None) or None])
