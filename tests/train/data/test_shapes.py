"""What each shape of row means."""

import json

import numpy as np
import pytest

from pymlxc.api.data import (
    ChatTemplateConfig,
    DataError,
    DatasetConfig,
    DataWarning,
    SFTDataset,
    SFTResetter,
    SFTSample,
    format_chat_messages,
    load_dataset,
    new_jsonl_dataset,
    new_sft_slice_dataset,
)
from pymlxc.inference import Message
from support.chats import chat


def read(row, **config):
    (sample,) = load_dataset([row], DatasetConfig(**config))
    return sample


@pytest.mark.parametrize(
    ("row", "name", "prompt", "response"),
    [
        ({"prompt": " p ", "response": "r\n"}, "prompt_response", " p ", "r\n"),
        ({"prompt": "p", "completion": 7}, "prompt_response", "p", "7"),
        ({"instruction": "i", "input": "x", "output": "o"}, "alpaca", "i\n\nx", "o"),
        ({"instruction": "i", "input": None, "output": 0}, "alpaca", "i", "0"),
        ({"instruction": "i", "context": "c", "response": "r"}, "alpaca", "i\n\nc", "r"),
        ({"input": "x", "output": False}, "alpaca", "x", "false"),
        ({"problem": "p", "thinking": "t", "solution": "s"}, "reasoning", "p", "t\n\ns"),
        ({"question": "q", "answer": np.int64(4)}, "reasoning", "q", "4"),
        ({"prompt": "", "text": "", "question": "q", "answer": "a"}, "reasoning", "q", "a"),
        ({"system": "s", "prompt": "p", "response": "r"}, "prompt_response", "s\n\np", "r"),
    ],
)
def test_prompts_and_responses(row, name, prompt, response):
    assert read(row) == SFTSample(prompt, response, meta={"format": name})


def test_text_wins_as_in_go_but_not_silently():
    assert read({"text": " t ", "id": 3}) == SFTSample(text=" t ", meta={"format": "text"})
    with pytest.warns(DataWarning, match="'instruction' in 1 of 1 rows.*; 'output' in 1 of"):
        assert read({"instruction": "i", "output": "o", "text": "t"}).text == "t"


PARTS = [{"type": "text", "text": "H"}, {"Type": "text", "Text": "i"}]
TURNS = chat("Hi", "4", system="Be brief")["messages"]


@pytest.mark.parametrize(
    "row",
    [
        {"Messages": [{"Role": m["role"].upper(), "CONTENT": m["content"]} for m in TURNS]},
        {"messages": [TURNS[0], {"role": "user", "content": PARTS}, {**TURNS[2], "content": 4}]},
        {"messages": [{**turn, "tool_calls": None, "name": None} for turn in TURNS], "text": None},
        {"messages": json.dumps(TURNS)},
        {"messages": [Message(**turn) for turn in TURNS]},
        {
            "system": "Be brief",
            "conversations": [{"from": "Human", "value": "Hi"}, {"from": "gpt", "value": "4"}],
        },
        {"prompt": TURNS[:2], "completion": TURNS[2:]},
        TURNS,
    ],
)
def test_every_spelling_of_a_chat_gives_the_same_messages(row):
    assert read(row).messages == TURNS


def test_pairs_become_chats_on_request_or_with_a_history():
    assert (
        read({"system": "Be brief", "question": "Hi", "answer": 4}, as_chat=True).messages == TURNS
    )
    with_history = {"instruction": "c", "output": "d", "history": [["a", "b"]]}
    assert read(with_history).messages == chat("a", "b", "c", "d")["messages"]


def test_a_chat_also_has_gos_prompt_and_response():
    qwen = ChatTemplateConfig(architecture="qwen3")
    sample = read(chat("a", "b", "c"), chat_template=qwen)
    assert sample.prompt == "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n"
    assert (sample.response, sample.meta) == ("b", {"format": "openai_messages"})
    assert read(chat("a"), chat_template=qwen).text == "<|im_start|>user\na<|im_end|>\n"


def test_a_named_template_overrides_the_architecture():
    config = ChatTemplateConfig("llama", "gemma", no_generation_prompt=True)
    text = format_chat_messages([Message("gpt", "b")], config)
    assert text == "<start_of_turn>model\nb<end_of_turn>\n"


@pytest.mark.parametrize(
    ("row", "weights"),
    [
        ([5, 6, 2], [1, 1, 1]),
        (np.array([5, 6, 2]), [1, 1, 1]),
        ({"tokens": "[5, 6, 2]", "mask": [0, 0, 1]}, [0, 0, 1]),
        ({"input_ids": np.array([5, 6, 2]), "labels": [-100, 6, 2], "text": "x"}, [0, 1, 1]),
        ({"input_ids": [5, 6, 2, 2, 2, 2], "attention_mask": [1, 1, 1, 0, 0, 0]}, [1, 1, 1]),
        ({"input_ids": [2, 5, 6, 2], "attention_mask": [False, True, True, True]}, [1, 1, 1]),
    ],
)
def test_token_ids_lose_their_padding_but_not_their_eos(row, weights):
    sample = read(row)
    assert (sample.ids, sample.weights) == ([5, 6, 2], weights)


def one_message(**fields):
    return {"messages": [{"role": "assistant", **fields}]}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (one_message(role="narrator", content="a"), "message 1: unknown role 'narrator'"),
        (one_message(), "the assistant message has no 'content'"),
        (one_message(content=[{"type": "image_url"}]), "a part of type 'image_url'"),
        (one_message(content="a", weight=2), "'weight' must be 0 or 1"),
        (one_message(tool_calls=[{"name": "f", "arguments": "{x"}]), "is not valid JSON"),
        ({"messages": TURNS * 334}, "1,002 messages; the limit is 1,000"),
        ({"question": "q", "answer": ["Paris", "paris"]}, "'answer' is a list of 2 values"),
        ({"question": "q", "answer": {"city": "Paris"}}, "'answer' holds an object"),
        ({"question": "q", "answer": float("nan")}, r"answer \(null\)"),
        ({"input_ids": [5, 6], "labels": [6, 2]}, "labels must repeat the ids, not shifted"),
        ({"input_ids": [5, 6], "loss_mask": [1]}, "1 entries for 2 token ids"),
        ({"input_ids": [5, 6.5]}, "whole numbers"),
        ({"input_ids": [5, -1]}, "-1, which is not a token id"),
    ],
)
def test_an_ambiguous_row_is_refused(row, message):
    with pytest.raises(DataError, match=f"row 2: .*{message}"):
        load_dataset([{"text": "fine"}, row])


@pytest.mark.parametrize("make", [new_sft_slice_dataset, new_jsonl_dataset])
def test_gos_dataset_interface(make):
    samples = [SFTSample(text="a"), SFTSample(text="b")]
    dataset = make(samples)
    assert isinstance(dataset, SFTDataset) and isinstance(dataset, SFTResetter)
    assert [dataset.next() for _ in range(3)] == [
        *((s, True) for s in samples),
        (SFTSample(), False),
    ]
    dataset.reset()
    assert load_dataset(dataset).samples() == load_dataset(dataset).samples() == samples


def test_an_input_follows_a_prompt():
    assert read({"prompt": "Add", "input": "1 2", "response": "3"}).prompt == "Add\n\n1 2"
