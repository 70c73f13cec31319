"""Every key of a row is used or named, and text reaches training as it was written."""

import json
import pickle
from dataclasses import replace

import pytest

from pymlxc.api.data import (
    DataError,
    DatasetConfig,
    DataWarning,
    SFTSample,
    inspect_dataset,
    load_dataset,
    new_sft_slice_dataset,
)
from support.chats import make_tokenizer

pytestmark = pytest.mark.filterwarnings("error")


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def read(row, **config):
    (sample,) = load_dataset([row], DatasetConfig(**config))
    return sample


def typed(kind, **fields):
    return {"type": kind, **fields}


ASK, LOW = say("user", "Tide?"), say("assistant", "Low.")
WRONG, MASKED = say("assistant", "Red."), say("assistant", "Red.", weight=0)
THOUGHT = [ASK, LOW | {"reasoning_content": "moon"}]
CALL = {"name": "tide", "arguments": {"port": "N"}}
CALLS = say("assistant", "", tool_calls=[typed("function", function=CALL)])
USE = [ASK, CALLS, say("tool", '{"m": 2}'), LOW]
PADDED = {"function": {"name": "tide", "arguments": {"port": "N", "city": None}}, "id": None}
SHARED = {"from": "human", "value": "Tide?"}
CHATS = [
    *(
        ({"messages": [ASK, WRONG | flag, ASK, LOW]}, [ASK, MASKED, ASK, LOW])
        for flag in ({"weight": 0}, {"train": False}, {"loss_weight": 0.0}, {"loss": "false"})
    ),
    ({"prompt": [ASK, WRONG, ASK], "completion": [LOW]}, [ASK, MASKED, ASK, LOW]),
    ({"messages": [ASK, WRONG, ASK], "completion": "Low."}, [ASK, MASKED, ASK, LOW]),
    ({"prompt": repr([ASK]), "completion": repr([LOW])}, [ASK, LOW]),
    ({"prompt": "Tide?", "prompt_id": "a", "messages": [ASK, LOW], "label": True}, [ASK, LOW]),
    (
        {"system_prompt": "Hi", "query": "Tide?", "response": "Low."},
        [say("system", "Hi"), ASK, LOW],
    ),
    ({"question": "Tide?", "reasoning": "moon", "answer": "Low."}, THOUGHT),
    ([ASK, LOW | {"thinking": "moon", "reasoning": "moon"}], THOUGHT),
    (
        [ASK, LOW | {"content": [typed("reasoning", value="moon"), typed("text", value="Low.")]}],
        THOUGHT,
    ),
    ([ASK, LOW | {"tool_calls": [CALL], "tool_responses": [{"response": {"m": 2}}]}], USE),
    ([ASK | {"tool_calls": None}, CALLS | {"tool_calls": [PADDED]}, *USE[2:]], USE),
    ([SHARED, {"from": "function_call", "value": json.dumps([CALL])}, *USE[2:]], USE),
    (
        [
            ASK,
            say("assistant", [typed("tool_use", name="tide", input={"port": "N"})]),
            say("user", [typed("tool_result", content={"m": 2})]),
            LOW,
        ],
        USE,
    ),
    (
        [
            ASK,
            say("assistant", None, function_call=CALL | {"arguments": json.dumps('{"port": "N"}')}),
        ],
        USE[:2],
    ),
]


@pytest.mark.parametrize(("row", "messages"), CHATS)
def test_each_dialect_gives_the_normal_form_without_a_warning(row, messages):
    assert read(row, as_chat=True).messages == messages


def test_tools_and_template_keywords_reach_the_sample():
    keywords = {"enable_thinking": False, "padding": None}
    sample = read(
        {"messages": USE, "functions": '[{"name": "tide"}]', "chat_template_kwargs": keywords}
    )
    assert sample.tools == [typed("function", function={"name": "tide"})]
    assert sample.chat_template_kwargs == {"enable_thinking": False}


def test_unused_keys_are_named_in_one_warning():
    odd = {"messages": [ASK | {"train": True}, LOW], "hint": "x"}
    with pytest.warns(DataWarning) as caught:
        load_dataset([{"text": "a", "id": 1}, odd, odd])
    (warning,) = caught
    for name in ("'hint'", "'train' in a message"):
        assert f"{name} in 2 of 3 rows (first at row 2)" in str(warning.message)


def test_bad_replies_are_not_trained(tmp_path):
    rows = [{"messages": [ASK, reply], "label": reply is LOW} for reply in (WRONG, LOW)]
    found = inspect_dataset(make_tokenizer(tmp_path), rows)
    assert [row.origin for row in found.rows] == ["row 2"]
    assert found.notices == [
        "1 of 2 samples left out, as 'label' marks a bad reply; --columns label= ignores it (row 1)"
    ]
    pair = {"prompt": "Tide?", "chosen": "Low.", "rejected": "Red."}
    with pytest.raises(DataError, match="row 1: this is a preference row"):
        read(pair)
    assert read(pair, columns={"response": "chosen", "rejected": ""}).response == "Low."


def test_preference_rows_are_shown_reply_by_reply(tmp_path):
    tokenizer = make_tokenizer(tmp_path)
    pair = {"prompt": [ASK], "chosen": "Low.", "rejected": "Red.", "why": "x"}
    labelled = [{"messages": [ASK, reply], "label": reply is LOW} for reply in (LOW, WRONG)]
    paired = inspect_dataset(tokenizer, iter([pair]))
    assert [(row.origin, row.pieces[-1]) for row in paired.rows] == [
        ("row 1, chosen", ("Low.<|im_end|>", True)),
        ("row 1, rejected", ("Red.<|im_end|>", True)),
    ]
    assert "'why' in 1 of 1 rows" in paired.notices[0]
    rows = inspect_dataset(tokenizer, labelled, preferences=True).rows
    assert [row.origin for row in rows] == ["row 1, chosen", "row 2, rejected"]


@pytest.mark.parametrize("mode", ["on", "off", True])
def test_a_switch_for_reasoning_is_no_thought(mode):
    with pytest.warns(DataWarning, match="'reasoning' in 1 of 1 rows"):
        assert read({"input": [ASK], "output": "Low.", "reasoning": mode}).messages == [ASK, LOW]
    with pytest.warns(DataWarning, match="'thinking' in 1 of 1 rows"):
        assert (
            read({"input": "a", "output": "b", "thinking": mode, "cot": "c"}).response == "c\n\nb"
        )


def test_an_entry_may_hold_a_whole_exchange():
    entry = {"input": ASK["content"], "output": "Low."}
    sample = read({"conversation": [entry | {"system": "Be brief."}, entry]})
    assert sample.messages == [say("system", "Be brief."), ASK, LOW, ASK, LOW]


def test_an_indent_alone_is_kept_as_the_prompt():
    assert read({"prompt": "    ", "completion": "return"}).prompt == "    "


def test_a_last_turn_with_no_reply_is_reported(tmp_path):
    found = inspect_dataset(make_tokenizer(tmp_path), [[ASK, LOW], [ASK, LOW, ASK]])
    assert found.notices == [
        "1 of 2 samples end with a user's turn, which has no reply and is not used (row 2)"
    ]


def test_named_columns_win_over_the_rows_own():
    columns = {"prompt": "Ask", "response": "sql"}
    with pytest.warns(DataWarning, match="'text' in 1 .*'completion' in 1 "):
        sample = read({"ask": "a", "sql": "b", "text": "c", "completion": "d"}, columns=columns)
    assert (sample.prompt, sample.response) == ("a", "b")
    with pytest.raises(DataError, match="no column 'sql'; the row has ask, answer"):
        read({"ask": "a", "answer": "b"}, columns=columns)
    with pytest.raises(ValueError, match="'sql' is not a key that is read"):
        read({}, columns={"sql": "response"})


def test_an_edit_is_trained_and_leaves_the_dataset_alone(tmp_path):
    tokenizer, dataset = make_tokenizer(tmp_path), load_dataset([[ASK, LOW]])
    first, second, third = (dataset.samples()[0] for _ in range(3))
    second.messages[1]["content"] = "High."
    third.prompt = "Say: "
    edited = [replace(first, response="Slack."), second, third]
    rows = inspect_dataset(tokenizer, edited).rows
    assert [row.pieces[-1][0].partition("<")[0] for row in rows] == ["Slack.", "High.", "Low."]
    assert rows[2].pieces[0] == ("Say: ", False)
    assert pickle.loads(pickle.dumps(dataset)).samples() == [first]


def test_a_dataset_keeps_and_hands_out_copies():
    sample = SFTSample("p", "r", meta={"id": "1"})
    dataset = new_sft_slice_dataset([sample])
    sample.prompt = dataset.next()[0].meta["id"] = "changed"
    assert list(dataset) == [SFTSample("p", "r", meta={"id": "1"})]
