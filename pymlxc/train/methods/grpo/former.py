"""How release 0.1.0 read GRPO's rows, kept so that its checkpoints can recognise their data."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace

from pymlxc.common.records import plain
from pymlxc.train.data import former
from pymlxc.train.data.row import Row
from pymlxc.train.data.token_ids import read_token_ids
from pymlxc.train.data.values import as_list, is_filled
from pymlxc.train.methods.grpo.samples import chat_sample, prompt_ids, with_answer
from pymlxc.train.methods.grpo.types import GRPOSample


def hashed_form(sample: GRPOSample) -> bytes:
    """What goes into the hash for a sample, then as now."""
    return json.dumps(plain(sample), sort_keys=True, default=str).encode()


def former_samples(samples: Sequence[GRPOSample]) -> Iterator[tuple[bytes, str]]:
    """The `FormerSamples` of GRPO."""
    for sample in samples:
        if sample._fields is not None:
            old, used = _prompt(sample._fields)
            unused = sample._fields.keys() - {*used, "tools"}
            old = with_answer(old, {key: sample._fields[key] for key in unused})
        elif "format" in sample.meta:  # from a loaded dataset, which was trimmed
            old = replace(sample, prompt=sample.prompt.strip())
            old.messages = former.messages({}, sample.messages)
        else:
            old = sample
        old = replace(old, template="", chat_template_kwargs={})  # it had neither field
        yield hashed_form(old), "" if old == sample else sample.origin


def _prompt(fields: former.Fields) -> tuple[GRPOSample, list[str]]:
    """A sample with the row's prompt, and the keys that it came from."""
    chats = [key for key in former.CHATS if is_filled(fields.get(key))]
    for key in chats + ["prompt"] * former.is_chat(fields.get("prompt")):
        sample = chat_sample(former.messages(fields, as_list(fields[key], key)))
        return replace(sample, tools=as_list(fields.get("tools"), "")), [key]
    for shape in (*former.SHAPES, (("text",), ())):
        if any(former.text(fields, key) for key in shape[0]):
            used = [next((k for k in keys if former.text(fields, k)), "") for keys in shape[:2]]
            text = "\n\n".join(former.text(fields, key) for key in used if key)
            turns = former.messages(fields, [{"role": "user", "content": text}])
            return GRPOSample(text, messages=turns if len(turns) > 1 else []), used
    key = next(key for key in (*former.TOKENS, "") if not key or is_filled(fields.get(key)))
    return GRPOSample(ids=prompt_ids(*read_token_ids(Row(fields), key))), [key]
