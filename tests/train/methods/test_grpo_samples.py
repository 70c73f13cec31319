import pytest

from pymlxc.api.data import DataError, DataWarning, SFTSample, load_dataset
from pymlxc.api.grpo import GRPOSample, extract_grpo_expected_answer, grpo_sample_from_sft
from pymlxc.inference import Message
from pymlxc.train.methods.grpo.former import former_samples, hashed_form
from pymlxc.train.methods.grpo.samples import read_prompts

USER = {"role": "user", "content": "2 + 2?"}


@pytest.mark.parametrize(
    ("sample", "answer"),
    [
        (SFTSample(response="so\nFINAL ANSWER: 4\n\n"), "4"),
        (SFTSample(response="5", meta={"solution": "6", "answer": " 4 "}), "4"),
        (SFTSample(text="think\nSolution: a b"), "a b"),
        (SFTSample(response="two and two\n#### 4"), "4"),
        (SFTSample(prompt="only a prompt"), ""),
    ],
)
def test_the_expected_answer(sample, answer):
    assert extract_grpo_expected_answer(sample) == answer


def test_a_sample_from_sft_separates_the_reasoning():
    sample = grpo_sample_from_sft(SFTSample("2 + 2?", "Add them.\n\n4", meta={"id": "7"}))
    assert (sample.prompt, sample.reasoning, sample.expected_answer) == ("2 + 2?", "Add them.", "4")
    assert (sample.reference_answer, sample.meta) == ("Add them.\n\n4", {"id": "7"})


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"Prompt": "2 + 2?", "Answer": 4}, []),
        ({"question": "2 + 2?", "answer": "Add.\n#### 4"}, []),
        ({"problem": "2 + 2?", "solution": "It is four.", "answer": "4"}, []),
        ({"instruction": "2 + 2?", "output": "Answer: 4"}, []),
        ({"text": "2 + 2?", "expected_answer": "4"}, []),
        ({"messages": [USER, {"role": "assistant", "content": "4"}]}, [USER]),
        ({"messages": [USER], "answer": "4"}, [USER]),
        ({"prompt": [USER], "answer": "4"}, [USER]),
    ],
)
def test_rows_of_every_shape_give_the_same_question(row, messages):
    (sample,) = read_prompts([row])
    assert (sample.prompt, sample.expected_answer, sample.messages) == ("2 + 2?", "4", messages)


def test_a_loaded_chat_keeps_its_turns_without_the_reply():
    (sample,) = read_prompts(load_dataset([[USER, {"role": "assistant", "content": "4"}]]))
    assert (sample.messages, sample.expected_answer) == ([USER], "4")


def test_other_columns_reach_the_reward_as_text(tmp_path):
    (tmp_path / "rows.csv").write_text("prompt;Level\r\nCount;3\r\n", encoding="utf-16")
    assert read_prompts(tmp_path / "rows.csv")[0].meta == {"level": "3"}
    (sample,) = read_prompts([{"prompt": "Count", "numbers": [1, 2], "one": [5], "none": None}])
    assert sample.meta == {"numbers": "[1, 2]", "one": "[5]"}


def test_a_list_of_answers_is_left_to_the_reward():
    (sample,) = read_prompts([{"prompt": "Capital?", "answer": ["Paris", "paris"]}])
    assert (sample.expected_answer, sample.meta["answer"]) == ("", '["Paris", "paris"]')


def test_token_ids_end_at_the_first_target():
    rows = [{"input_ids": [5, 6, 7]}, {"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}]
    assert [sample.ids for sample in read_prompts(rows)] == [[5, 6, 7], [5, 6]]


def test_no_row_is_dropped_silently():
    with pytest.warns(DataWarning, match="1 of 2 samples left out.*row 2"):
        assert len(read_prompts(["a prompt", {"prompt": " ", "answer": "4"}])) == 1
    with pytest.raises(DataError, match=r"row 1: the keys found \(riddle\)"):
        read_prompts([{"riddle": "2 + 2?"}])


def test_only_the_columns_that_made_the_prompt_are_kept_from_the_reward():
    (sample,) = read_prompts([{"prompt": "Add", "input": "1 2", "question": "q", "ids": "x7"}])
    assert (sample.prompt, sample.meta) == ("Add", {"input": "1 2", "question": "q", "ids": "x7"})
    (sample,) = read_prompts([{"instruction": "Add", "input": "1 2", "text": "t"}])
    assert (sample.prompt, sample.meta) == ("Add\n\n1 2", {"text": "t"})


def test_samples_built_by_hand_are_read_like_rows():
    chat = SFTSample(messages=[Message("user", "2 + 2?"), Message("assistant", "4")])
    first, second = read_prompts([chat, GRPOSample("2 + 2?", expected_answer=4)])
    assert (first.messages, first.expected_answer, second.expected_answer) == ([USER], "4", "4")


def test_the_column_names_of_a_data_frame_are_not_taken_for_prompts():
    class Frame:
        columns = ("prompt", "answer")
        to_dict = dict

        def __iter__(self):
            return iter(self.columns)

    with pytest.raises(TypeError, match="to_dict"):
        read_prompts(Frame())


def test_a_forced_format_is_kept_and_is_hashed_only_if_there_is_one():
    own, forced = (SFTSample(messages=[USER], template=name) for name in ("", "gemma"))
    assert grpo_sample_from_sft(forced).template == "gemma"
    own, forced = read_prompts([own, forced])
    assert b"template" not in hashed_form(own) and b"gemma" in hashed_form(forced)
    # Release 0.1.0 hashed neither, and asked both in the model's own format.
    before = [(hashed_form(own), ""), (hashed_form(own), "sample 2")]
    assert list(former_samples([own, forced])) == before


def test_tools_that_a_forced_format_cannot_write_are_told_of():
    sample = SFTSample(messages=[USER], tools=[{"name": "add"}], template="gemma")
    with pytest.warns(DataWarning, match="1 of 1 samples have tools or template variables"):
        read_prompts([sample])
