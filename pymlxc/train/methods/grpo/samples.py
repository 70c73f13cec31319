"""Prompts and expected answers, from SFT samples or from rows that need not have a response."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress, islice
from typing import Any, TypeGuard

from pymlxc.common.records import plain
from pymlxc.train.data.columns import Columns
from pymlxc.train.data.dataset import Data, SFTResetter, source_of
from pymlxc.train.data.edits import last_reply, normal_sample
from pymlxc.train.data.keys import CHAT_KEYS, PROMPT_KEYS, TOKEN_KEYS
from pymlxc.train.data.notices import Tally, warn_of
from pymlxc.train.data.prompts import read_prompt, read_template_inputs, withhold_inputs
from pymlxc.train.data.reading import Reading
from pymlxc.train.data.record import DataError, Record, located, object_record, plain_data
from pymlxc.train.data.row import Row
from pymlxc.train.data.sample import SFTSample
from pymlxc.train.data.shapes import DatasetConfig
from pymlxc.train.data.sources import Places, source_name, source_rows, validation_source
from pymlxc.train.data.splits import held_out
from pymlxc.train.data.token_ids import read_token_ids
from pymlxc.train.data.values import as_text, is_missing
from pymlxc.train.methods.grpo.types import GRPOSample

_ANSWER_KEYS = ("answer", "expected_answer", "solution", "output")
# Checkpoints hold a hash of what these give, so they do not grow with fine-tuning's tables.
_RESPONSE_KEYS = ("response", "completion", "output", "solution", "answer")
_REASONING_KEYS = ("reasoning", "thinking")
_ANSWER_LABEL = re.compile(r"(final answer:|answer:|solution:|####)\s*", re.IGNORECASE)
_NO_FORM = "have tools or template variables, which their fixed chat format leaves out"


def split_answer(text: str) -> tuple[str, str]:
    """The text before its last line, and that line without a label such as "Answer:"."""
    reasoning, _, last = text.strip().rpartition("\n")
    label = _ANSWER_LABEL.match(last := last.strip())
    return reasoning.strip(), last[label.end() :] if label else last


def extract_grpo_expected_answer(sample: SFTSample) -> str:
    """The answer in `meta`, or else the last line of the response (or of the text)."""
    stated = _one_text(plain_data(sample.meta), _ANSWER_KEYS)
    return stated or split_answer(sample.response.strip() or sample.text)[1]


def grpo_sample_from_sft(sample: SFTSample) -> GRPOSample:
    """The sample's prompt, with its response as the reference answer."""
    normal = normal_sample(sample, [])
    at = last_reply(normal.messages)
    reply = {} if at is None else normal.messages[at]
    response = (normal.response or reply.get("content", "")).strip()
    expected = extract_grpo_expected_answer(replace(sample, response=response))
    return GRPOSample(
        prompt=sample.prompt.strip() or sample.text.strip(),
        reference_answer=response,
        expected_answer=expected,
        reasoning=_one_text(sample.meta, _REASONING_KEYS)
        or reply.get("reasoning_content", "")
        or (response.removesuffix(expected).strip() if expected else ""),
        meta=dict(sample.meta),
        messages=normal.messages[:at],
        tools=normal.tools,
        ids=prompt_ids(normal.ids, normal.weights),
        origin=sample.origin,
        chat_template_kwargs=sample.chat_template_kwargs,
        template=sample.template,
    )


def read_prompts(
    data: Data, config: DatasetConfig | None = None, *, split: str = "train", limit: int = 0
) -> list[GRPOSample]:
    """The first `limit` samples (0 for all) of a dataset. Those without a prompt are left out."""
    events, unused, config = Tally(), Tally(), config or DatasetConfig()
    loaded = source_of(data)
    # A loaded pair names no template, and needs one if the run makes a chat of it.
    forced = (loaded.config if isinstance(loaded, Reading) else config).chat_template.template
    samples = list(islice(_stream(data, config, split, unused), limit or None))
    if isinstance(data, SFTResetter):
        data.reset()
    usable = []
    for number, sample in enumerate(samples, 1):
        sample = sample if sample.origin else replace(sample, origin=f"sample {number}")
        if forced and not (sample.template or len(sample.ids)):
            sample = replace(sample, template=forced)
        if sample.template and (sample.tools or sample.chat_template_kwargs):
            events.add(_NO_FORM, sample.origin)
        if sample.prompt.strip() or sample.messages or len(sample.ids):
            usable.append(sample)
        else:
            events.add("left out, having no prompt", sample.origin)
    if not usable:
        raise DataError(f"{source_name(data)} holds no samples with a prompt")
    warn_of(unused.as_unused(len(samples)) + events.as_events(len(samples)))
    return usable


def split_prompts(
    samples: list[GRPOSample], source: Data, valid: Data | float | None, seed: int
) -> tuple[list[GRPOSample], list[GRPOSample]]:
    """The prompts to train on and those to validate on. `source` is where `samples` came from."""
    valid = validation_source(None if is_prompt_list(source) else source, valid)
    if isinstance(valid, float):
        chosen = held_out(len(samples), valid, seed)
        return list(compress(samples, ~chosen)), list(compress(samples, chosen))
    return samples, [] if valid is None else read_prompts(valid, split="valid")


def _stream(data: Data, config: DatasetConfig, split: str, unused: Tally) -> Iterator[GRPOSample]:
    columns = Columns(config.columns)
    rows = (
        iter(data)
        if is_prompt_list(data)
        else source_rows(data, split, config.encoding, columns.known)
    )
    for number, given in enumerate(rows, 1):
        if isinstance(given, GRPOSample):
            answer = as_text(plain_data(given.expected_answer), "expected_answer")
            yield replace(given, expected_answer=answer.strip())
        elif isinstance(given, SFTSample):
            sample = grpo_sample_from_sft(given)
            # go-mlx trims the prompt, but the model has to continue it as it is.
            yield sample if sample.messages else replace(sample, prompt=given.prompt or given.text)
        else:
            if not isinstance(given, Record):
                fields = {"prompt": given} if isinstance(given, str) else given
                given = object_record(fields, f"row {number}")
            with located(given.origin):
                sample = _read_row(row := columns.row(given.fields))
            for name in dict.fromkeys(row.passed_over):
                unused.add(name, given.origin)
            yield replace(sample, origin=given.origin, _fields=given.fields)


def is_prompt_list(data: object) -> TypeGuard[Sequence[Any]]:
    """In a list, a string is a prompt. Files are listed as `Path`s or as `Places`."""
    listed = data if isinstance(data, list | tuple) and not isinstance(data, Places) else ()
    return any(isinstance(each, str) for each in listed)


def _read_row(row: Row) -> GRPOSample:
    """The prompt, with every column that it does not take left to the rewards."""
    hidden = withhold_inputs(row)
    prompt, sample = read_prompt(row), GRPOSample()
    if prompt and (prompt.turns or prompt.system):
        sample = chat_sample(prompt.as_chat())
        sample.tools, sample.chat_template_kwargs = read_template_inputs(row)
    elif prompt and prompt.text:
        sample.prompt = prompt.text
        sample.tools, sample.chat_template_kwargs = read_template_inputs(row)
    elif key := row.first(TOKEN_KEYS):
        sample.ids = prompt_ids(*read_token_ids(row, key))
    elif row.fields.keys().isdisjoint((*PROMPT_KEYS, *CHAT_KEYS)):
        raise DataError(
            f"the keys found ({', '.join(row.fields)[:200] or 'none'}) include no prompt; use one "
            f"of {', '.join([*PROMPT_KEYS, *CHAT_KEYS, 'input_ids'])}, or --columns prompt=NAME"
        )
    system = {"system": row.fields.get("system")}
    return with_answer(sample, system | hidden | row.left)


def chat_sample(turns: list[dict[str, Any]]) -> GRPOSample:
    """A chat that ends with the assistant has its reference answer there."""
    answered = bool(turns) and turns[-1]["role"] == "assistant"
    asked = turns[:-1] if answered else turns
    return GRPOSample(
        prompt=asked[-1]["content"] if asked else "",
        reference_answer=turns[-1]["content"].strip() if answered else "",
        messages=asked,
    )


def with_answer(sample: GRPOSample, fields: Mapping[str, Any]) -> GRPOSample:
    """Fill in what the rewards see of a row's other columns."""
    texts = {key: _column_text(value, key) for key, value in fields.items()}
    sample.meta = {key: text for key, text in texts.items() if text}
    sample.reference_answer = sample.reference_answer or _one_text(fields, _RESPONSE_KEYS)
    reasoning, answer = split_answer(_one_text(fields, ("answer",)) or sample.reference_answer)
    sample.expected_answer = _one_text(fields, ("expected_answer",)) or answer
    sample.reasoning = _one_text(fields, _REASONING_KEYS) or reasoning
    return sample


def _one_text(fields: Mapping[str, Any], keys: tuple[str, ...]) -> str:
    """Empty for a list of answers, which only a reward function of the user's can interpret."""
    try:
        return next(filter(None, (as_text(fields.get(key), key).strip() for key in keys)), "")
    except DataError:
        return ""


def _column_text(value: Any, key: str) -> str:
    """Text and numbers as text, and a list or an object as JSON, for a reward to parse."""
    if isinstance(value, str | int | float) or is_missing(value):
        return as_text(value, key).strip()
    if isinstance(value, list | dict):
        return json.dumps(plain(value), ensure_ascii=False, default=str) if value else ""
    return str(value)


def prompt_ids(ids: list[int], weights: list[float]) -> list[int]:
    """The ids before the first that is marked as a target, or all of them if none is."""
    return list(ids[: next((at for at, weight in enumerate(weights) if weight), None) or None])
