"""A row as a question: the tokens that training puts before its last reply, and that reply."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pymlxc.generation.generate import checked_prompt
from pymlxc.generation.text import decode_reply
from pymlxc.models.batch import TokenRow
from pymlxc.models.decoder import Decoder
from pymlxc.train.data.blocks import encoded_samples
from pymlxc.train.data.encoding import SampleEncoder
from pymlxc.train.data.messages import is_reply
from pymlxc.train.data.notices import Tally
from pymlxc.train.data.prompts import read_prompt, withhold_inputs
from pymlxc.train.data.reading import Reading, entries
from pymlxc.train.data.record import DataError, Record
from pymlxc.train.data.sample import SFTSample
from pymlxc.train.data.shapes import LEFT_OUT, PROMPT_ALONE, as_context
from pymlxc.train.methods.grpo.samples import with_answer
from pymlxc.train.methods.grpo.types import GRPOSample


@dataclass
class Question:
    """What the model is sent, and the `sample` that metrics see. Or else why it is `skipped`."""

    sample: GRPOSample
    ids: list[int] = field(default_factory=list)
    text: str = ""  # that of `ids`
    reply_tokens: int = 0
    skipped: str = ""  # completes "3 of 10 samples are not scored, ..."


def read_questions(decoder: Decoder, reading: Reading, needs_replies: bool) -> Iterator[Question]:
    """One question for each row, in the format and the tokens that the model now has."""
    encoder = SampleEncoder(decoder.tokenizer())
    for block in reading.blocks():
        given = reading.samples(block, Tally())
        opens = [not needs_replies and _is_open(sample) for sample in given]
        samples = [
            _to_last_reply(_with_stand_in(sample) if is_open else sample)
            for sample, is_open in zip(given, opens, strict=True)
        ]
        encoded = encoded_samples(encoder, samples, decoder.context_length)
        for entry, sample, is_open, (rows, _) in zip(
            entries(block), samples, opens, encoded, strict=True
        ):
            question = _question(decoder, sample, rows)
            if is_open:
                question.sample.reference_answer, question.reply_tokens = "", 0
            columns = _columns(reading, entry) if isinstance(entry, Record) else sample.meta
            thought = question.sample.reasoning
            if not question.skipped:
                with_answer(question.sample, columns)
                question.sample.reasoning = thought or question.sample.reasoning
            yield question


def has_replies(reading: Reading) -> bool:
    """Whether any row could have a loss."""
    return any(
        each.response or each.text or len(each.ids) or any(map(is_reply, each.messages))
        for each in reading
    )


def _is_open(sample: SFTSample) -> bool:
    """Whether it is a prompt alone. A blank reply is more likely a fault of the data."""
    if not sample.messages:
        return sample.meta.get("format") == PROMPT_ALONE
    return sample.messages[-1]["role"] != "assistant" and not any(map(is_reply, sample.messages))


def _with_stand_in(sample: SFTSample) -> SFTSample:
    """The sample with some reply, by which the end of its prompt is found as any other's is."""
    if not sample.messages:
        return replace(sample, response="?")
    return replace(sample, messages=[*sample.messages, {"role": "assistant", "content": "?"}])


def _to_last_reply(sample: SFTSample) -> SFTSample:
    """The sample with one reply in the loss. Earlier ones are part of the prompt."""
    last = max((at for at, turn in enumerate(sample.messages) if is_reply(turn)), default=None)
    if last is None:
        return sample
    earlier = map(as_context, sample.messages[:last])
    return replace(sample, messages=[*earlier, sample.messages[last]])


def _question(decoder: Decoder, sample: SFTSample, rows: list[TokenRow]) -> Question:
    def skipped(why: str) -> Question:
        return Question(GRPOSample(origin=sample.origin), skipped=why)

    targets = np.flatnonzero(np.asarray(rows[-1].weights) if rows else [])
    if not len(targets):
        return skipped(sample.meta.get(LEFT_OUT, "having no reply to compare with"))
    end = targets[-1] + 1
    start = max(targets[1:][np.diff(targets) > 1], default=targets[0])  # of their last run
    if not _has_prompt(sample, start):
        return skipped("being one text, with no prompt before a reply")
    if end - 1 > decoder.context_length:
        return skipped(f"being longer than the context of {decoder.context_length:,} tokens")
    ids, tokenizer = np.asarray(rows[-1].ids).tolist(), decoder.tokenizer()
    try:
        prompt = checked_prompt(decoder, ids[:start])
    except (ValueError, IndexError) as error:
        raise DataError(f"{sample.origin}: {error}") from error
    text = tokenizer.decode(prompt, skip_special_tokens=False)
    # Read back from its tokens as an answer is, so that a tool call has the template's form.
    thought, reply, words = decode_reply(decoder, prompt, ids[start:end], whole=True)
    if not reply:
        return skipped("having no reply to compare with")
    turns = [] if len(sample.ids) else sample.messages[:-1]
    seen = GRPOSample(
        prompt=turns[-1]["content"] if turns else text if len(sample.ids) else sample.prompt,
        reference_answer=reply,
        reasoning=thought,
        messages=[{key: turn[key] for key in turn if key != "weight"} for turn in turns],
        tools=sample.tools,
        ids=prompt if len(sample.ids) else [],
        origin=sample.origin,
        chat_template_kwargs=sample.chat_template_kwargs,
        template=sample.template,
    )
    return Question(seen, prompt, text, len(words))


def _has_prompt(sample: SFTSample, start: int) -> bool:
    if len(sample.ids):
        return start > 1  # a row's first token is never a target
    if sample.messages:
        return len(sample.messages) > 1
    return bool(sample.prompt and not sample.text)


def _columns(reading: Reading, record: Record) -> dict[str, Any]:
    """The row's columns but for the prompt's, which is what a reward sees of it in GRPO."""
    row = reading.columns.row(record.fields)
    withheld = withhold_inputs(row)
    if not row.first(("input_ids", "segments")):
        read_prompt(row)
    return {"system": row.fields.get("system"), **withheld, **row.left}
