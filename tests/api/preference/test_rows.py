"""Every form of preference row gives the same two token rows, and the unusable are counted."""

import json

import pytest

import pymlxc as mlx
from pymlxc.train.data.reading import Reading
from pymlxc.train.methods.preference.feed import preference_feed

pytestmark = pytest.mark.filterwarnings("error", "ignore:.*join a prompt to its response")


def turn(role, content):
    return {"role": role, "content": content}


def share(role, value):
    return {"from": role, "value": value}


ASKED = [turn("user", "Hi"), turn("assistant", "Hello"), turn("user", "The sky?")]
GOOD, BAD = turn("assistant", "Blue"), turn("assistant", "Green")
SHARED = [share("human", "Hi"), share("gpt", "Hello"), share("human", "The sky?")]
CHATS = {
    "explicit": {"prompt": ASKED, "chosen": [GOOD], "rejected": [BAD]},
    "implicit": {"chosen": [*ASKED, GOOD], "rejected": [*ASKED, BAD]},
    "with copies": {
        "prompt": "Hi",
        "prompt_id": "a",
        "messages": [*ASKED, GOOD],
        "chosen": [*ASKED, GOOD],
        "rejected": [*ASKED, BAD],
    },
    "texts": {"prompt": ASKED, "chosen": "Blue", "rejected": "Green"},
    "cells": {
        "prompt": json.dumps(ASKED),
        "chosen": json.dumps([GOOD]),
        "rejected": json.dumps([BAD]),
    },
    "sharegpt": {
        "conversations": SHARED,
        "chosen": share("gpt", "Blue"),
        "rejected": share("gpt", "Green"),
    },
    "alpaca": {
        "instruction": "The sky?",
        "input": "",
        "history": [["Hi", "Hello"]],
        "chosen": "Blue",
        "rejected": "Green",
    },
    "openai": {
        "input": {"messages": ASKED, "tools": []},
        "preferred_output": [GOOD],
        "non_preferred_output": [BAD],
    },
}


def read(model, rows, config=None, **reading):
    """For each example, each row's (context, trained text), then its label; and the report."""
    source, decoder = Reading(rows, mlx.DatasetConfig(**reading)), model.internal()
    data, report = preference_feed(decoder, source, None, config or mlx.DPOConfig(shuffle=False))

    def text(ids):
        return decoder.tokenizer().decode(ids.tolist())

    return [
        ([(text(r.ids[r.weights == 0]), text(r.ids[r.weights > 0])) for r in rows], label.good)
        for batch in data.epoch(0)
        for rows, label in batch
    ], report


@pytest.mark.parametrize("form", CHATS)
def test_each_form_of_chat_trains_the_last_reply_alone(model, form):
    ((((context, good), (same, bad)), _),), _ = read(model, [CHATS[form]])
    assert (good.strip(), bad.strip()) == ("Blue", "Green") and context == same
    tokenizer = model.internal().tokenizer()
    assert context == tokenizer.decode(tokenizer.encode(tokenizer.render_chat(ASKED), False))


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"prompt": "The sky is", "chosen": " blue.", "rejected": " black."}, {}),
        ({"chosen": "The sky is blue.", "rejected": "The sky is black."}, {}),
        (
            {"question": "The sky is", "a": " blue.", "b": " black."},
            {"chosen": "a", "rejected": "b"},
        ),
    ],
)
def test_plain_text_is_kept_as_it_is_and_no_word_is_split(model, row, columns):
    ((rows, _),), _ = read(model, [row], columns=columns)
    assert rows == [("The sky is", " blue."), ("The sky is", " black.")]


def test_kto_reads_labels_and_takes_a_pair_apart(model):
    rows = [
        {"prompt": ASKED, "completion": [GOOD], "label": True},
        {"messages": [*ASKED, BAD], "label": False},
        {"conversations": [*SHARED, share("gpt", "Blue")], "kto_tag": "true"},
        CHATS["implicit"],
    ]
    examples, report = read(model, rows, mlx.KTOConfig(shuffle=False, group_by_length=False))
    found = [(text.strip(), good) for ((_, text),), good in examples]
    blue, green = ("Blue", True), ("Green", False)
    assert found == [blue, green, blue, blue, green] and report.samples == 5


def test_equal_empty_and_long_pairs_are_counted_and_named(model):
    rows = [
        {"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected}
        for prompt, chosen, rejected in [
            ([5, 6], [7], [8]),
            ([5, 6], [7], [7]),
            ([5, 6], [7], []),
            ([5, 6], [7] * 9, [8]),
            ([5] * 9, [7], [8]),
            ([5, 6], [7] * 9, [7] * 8 + [8]),
        ]
    ]
    rows += [{"prompt": "a", "chosen": "", "rejected": "b", "score": 3}]
    with pytest.warns(mlx.DataWarning) as caught:
        examples, report = read(model, rows, mlx.DPOConfig(max_seq_len=6))
    assert (len(examples), report.equal, report.empty) == (2, 2, 2)
    assert (report.samples, report.truncated, report.left_out) == (7, 1, 5)
    said = "\n".join(str(each.message) for each in caught)
    for words in ("equal (row 2)", "empty reply (row 3; row 7)", "6 tokens (row 4)", "'score'"):
        assert words in said
    assert "prompt alone fills" in said and "equal within the length limit" in said


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "completion": "b"}, "row 1: the keys found .prompt, completion."),
        ({"prompt": "a", "chosen": None, "rejected": "b"}, "prompt, chosen .null., rejected"),
        ({"prompt": "a", "completion": "b", "label": True}, "train it by KTO"),
        ({"prompt": "a", "completion": "b", "label": "maybe"}, "must be true or false"),
        ({"chosen": [GOOD], "rejected": [BAD]}, "no prompt"),
        ({"chosen": [*ASKED, GOOD], "rejected": [turn("user", "x"), BAD]}, "differ in message 1"),
        ({"prompt": "a", "chosen": "b", "rejected": "b"}, "no sample to learn from.*equal"),
        ({"prompt_ids": [1], "chosen_ids": [10**6], "rejected_ids": [2]}, "row 1: token id"),
    ],
)
def test_a_row_that_cannot_be_used_is_refused_with_the_cause(model, row, message):
    with pytest.raises(mlx.DataError, match=message):
        mlx.train_dpo(model, [row])
    assert model.internal().adapter is None
