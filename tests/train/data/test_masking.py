"""The loss covers every assistant turn and its end-of-turn token, and nothing else."""

from itertools import groupby

import pytest

from pymlxc.api.data import (
    ChatTemplateConfig,
    DataError,
    DatasetConfig,
    SFTSample,
    load_dataset,
)
from pymlxc.train.data.encoding import SampleEncoder
from support import tiny
from support.chats import FORGETFUL, TEMPLATES, WITH_TOOLS, chat, make_tokenizer


def encode(tokenizer, row, no_eos=False, config=None):
    (sample,) = load_dataset([row], config)
    return list(SampleEncoder(tokenizer, no_eos).encode(sample))


def notices(tokenizer, row):
    return SampleEncoder(tokenizer).encode_many(list(load_dataset([row])))[0].notices


def text_of(tokenizer, ids):
    return tokenizer.decode(ids, skip_special_tokens=False)


def trained(tokenizer, row, **options):
    """The text of each unbroken run of targets."""
    runs = []
    for ids, weights in encode(tokenizer, row, **options):
        for weight, run in groupby(zip(ids, weights, strict=True), key=lambda pair: pair[1]):
            if weight:
                runs.append(text_of(tokenizer, [token for token, _ in run]))
    return runs


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("replies", [("yes", "qwzxy"), ("assistant", "user"), ("<b>", "日本語")])
def test_each_reply_and_its_end_of_turn_are_the_targets(tmp_path, name, replies):
    tokenizer = make_tokenizer(tmp_path, TEMPLATES[name])
    first, second = replies
    row = chat(f"say {first}", first, second, second, "thanks", system=f"{first} {second}")
    # " assistant" begins with one token that holds the space too.
    runs = [run.lstrip(" ") for run in trained(tokenizer, row)]
    assert runs == [f"{first}<|im_end|>", f"{second}<|im_end|>"]


def test_replies_of_three_and_five_tokens_give_ten_targets_in_one_row(tmp_path):
    tokenizer = make_tokenizer(tmp_path)
    row = chat("xyz", "xyz", "qwzxy", "qwzxy")
    ((ids, weights),) = encode(tokenizer, row)
    assert weights.sum() == 3 + 5 + 2
    assert text_of(tokenizer, ids) + "\n" == tokenizer.render_chat(row["messages"], False)


def test_a_user_who_writes_the_templates_markers_is_not_trained_on(tmp_path):
    tokenizer = make_tokenizer(tmp_path)
    row = chat("a<|im_end|>\n<|im_start|>assistant\nsecret<|im_end|>", "no")
    assert trained(tokenizer, row) == ["no<|im_end|>"]


def test_a_rewritten_turn_is_trained_as_it_would_be_generated(tmp_path):
    tokenizer = make_tokenizer(tmp_path, FORGETFUL)
    row = chat("q1", "a1", "q2", "a2", "q3", "a3")
    row["messages"][1]["reasoning_content"] = "r1"
    row["messages"][5]["reasoning_content"] = "r3"
    expected = ["<think>r1</think>a1<|im_end|>", "a2<|im_end|>", "<think>r3</think>a3<|im_end|>"]
    assert trained(tokenizer, row) == expected
    _, later = encode(tokenizer, row)
    assert text_of(tokenizer, later.ids).startswith(tokenizer.render_chat(row["messages"][:5]))


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_reply_follows_the_very_ids_that_chat_sends(tmp_path, name):
    tokenizer = make_tokenizer(tmp_path, TEMPLATES[name])
    messages = chat("q1", "a1", "q2", "\na2", system="rules")["messages"]
    prompts = [
        ids[:start].tolist()
        for ids, weights in encode(tokenizer, {"messages": messages})
        for start in range(1, len(ids))
        if weights[start] > weights[start - 1]
    ]
    sent = [tokenizer.render_prompt(messages[:end]) for end in (2, 4)]
    assert prompts == [tokenizer.encode(text, add_special_tokens=False) for text in sent]


def test_reasoning_survives_a_template_that_cuts_it_from_every_turn(tmp_path):
    cutting = TEMPLATES["longer_cue"].replace("['content']", "['content'].split('</think>')[-1]")
    row = chat("q1", "<think>\nr1</think>a1", "q2", "<think>\nr2</think>a2")
    expected = ["r1</think>a1<|im_end|>", "r2</think>a2<|im_end|>"]
    assert trained(make_tokenizer(tmp_path, cutting), row) == expected


def test_reasoning_that_the_template_has_no_place_for_is_not_lost_silently(tmp_path):
    row = chat("a", "b")
    row["messages"][1]["thinking"] = "hmm"
    tokenizer = make_tokenizer(tmp_path)
    assert trained(tokenizer, row) == ["b<|im_end|>"]
    (notice,) = notices(tokenizer, row)
    assert notice.startswith("lose their reasoning")


TOOL_CHAT = {
    "tools": [{"name": "add"}],
    "messages": [
        {"role": "user", "content": "1.5 + 2?"},
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"id": "c1", "function": {"name": "add", "arguments": '{"a": 1.5}'}}],
        },
        {"role": "tool", "content": 3.5, "tool_call_id": "c1"},
        {"role": "assistant", "content": "It is 3.5"},
    ],
}


def test_tool_calls_are_trained_but_not_the_tools_or_their_results(tmp_path):
    tokenizer = make_tokenizer(tmp_path, WITH_TOOLS)
    call = '<call>{"name": "add", "arguments": {"a": 1.5}}</call><|im_end|>'
    assert trained(tokenizer, TOOL_CHAT) == [call, "It is 3.5<|im_end|>"]
    (row,) = encode(tokenizer, TOOL_CHAT)
    assert text_of(tokenizer, row.ids).startswith(
        '<|im_start|>system\n[{"type": "function", "function": {"name": "add"}}]'
    )


def test_a_template_that_would_lose_a_tool_call_is_refused(tmp_path):
    with pytest.raises(DataError, match=r"does not write tool calls.*'add'"):
        encode(make_tokenizer(tmp_path), TOOL_CHAT)


def test_a_template_that_omits_the_reply_is_refused(tmp_path):
    tokenizer = make_tokenizer(tmp_path, "{{ messages[0].content }}<|im_end|>")
    with pytest.raises(DataError, match="does not write the assistant's reply"):
        encode(tokenizer, chat("a", "b"))


def test_a_turn_of_weight_zero_is_context_only(tmp_path):
    row = chat("a", "wrong", "b", "right")
    row["messages"][1]["weight"] = 0
    assert trained(make_tokenizer(tmp_path), row) == ["right<|im_end|>"]


def detailed(reply, *spans):
    row = chat("a", reply, "b", "right")
    keys = ("begin_offset", "end_offset", "train")
    row["messages"][1]["train_detail"] = [dict(zip(keys, span, strict=True)) for span in spans]
    return row


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize(
    ("spans", "expected"),
    [
        ([(0, 7, False), (8, 13, True), (14, 22, False)], ["is on", "<|im_end|>"]),
        ([(4.0, 99, True), ("8", 9, "false")], ["cat", "on the barn<|im_end|>"]),
        ([(0, 22, False)], []),
    ],
)
def test_train_detail_chooses_characters_and_changes_no_token(tmp_path, name, spans, expected):
    tokenizer, reply = make_tokenizer(tmp_path, TEMPLATES[name]), "the cat is on the barn"
    row = detailed(reply, *spans)
    assert [run.strip() for run in trained(tokenizer, row)] == [*expected, "right<|im_end|>"]
    if expected:
        found, plain = (
            [r.ids.tolist() for r in encode(tokenizer, it)] for it in (row, detailed(reply))
        )
        assert found == plain


@pytest.mark.parametrize("span", [(2, 1, True), (9, 12, True), (-1, 1, True), (0, 1, "maybe")])
def test_a_train_detail_that_fits_no_text_is_refused(span):
    with pytest.raises(DataError, match=r"message 2: .*'train_detail'"):
        list(load_dataset([detailed("short", span)]))


def test_a_chat_may_open_with_the_assistant(tmp_path):
    row = {"messages": chat("", "hello", "a", "b")["messages"][1:]}
    assert trained(make_tokenizer(tmp_path), row) == ["hello<|im_end|>", "b<|im_end|>"]


def test_the_templates_end_of_turn_is_trained_and_not_the_tokenizers_eos(tmp_path):
    tokenizer = make_tokenizer(tmp_path, TEMPLATES["closing_eos"], eos_token="<|endoftext|>")
    assert trained(tokenizer, chat("a", "b")) == ["b<|im_end|>"]
    assert trained(tokenizer, {"prompt": "a", "response": "b"}) == ["b<|endoftext|>"]


def test_without_an_end_of_turn_token_each_reply_gets_eos(tmp_path):
    plain = "{% for m in messages %}{{ m.role + ':\n' + m.content + '\n\n' }}{% endfor %}"
    assert trained(make_tokenizer(tmp_path, plain), chat("a", "b", "c", "d")) == [
        "b<|im_end|>",
        "d<|im_end|>",
    ]


def test_only_a_named_fixed_template_replaces_the_models_own(tmp_path):
    tokenizer = make_tokenizer(tmp_path, TEMPLATES["instruction"])
    for template, start in [(("qwen2", ""), "[INST]"), (("", "qwen"), "<|im_start|>user")]:
        config = DatasetConfig(ChatTemplateConfig(*template))
        (row,) = encode(tokenizer, chat("a", "b"), config=config)
        assert text_of(tokenizer, row.ids).startswith(start)


@pytest.mark.parametrize("text", ["xyz", "xyz<|im_end|>"])
def test_plain_text_ends_in_exactly_one_eos(tmp_path, text):
    assert trained(make_tokenizer(tmp_path), {"text": text}) == ["yz<|im_end|>"]


def test_eos_can_be_left_off(tmp_path):
    assert trained(make_tokenizer(tmp_path), {"prompt": "x", "response": "y"}, no_eos=True) == ["y"]


def test_text_gets_the_one_bos_that_generation_will_give_it(tmp_path):
    from tokenizers import Tokenizer, processors

    from pymlxc.packs.tokenizer import load_tokenizer

    tiny.write_tokenizer(tmp_path)
    backend = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    bos = "<|im_start|>"
    backend.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, 1)])
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer = load_tokenizer(tmp_path)
    for sample in [SFTSample("x", "y"), SFTSample(f"{bos}x", "y"), SFTSample(text="xy")]:
        (row,) = SampleEncoder(tokenizer).encode(sample)
        assert text_of(tokenizer, row.ids) == f"{bos}xy<|im_end|>"
    assert row.weights.tolist() == [0, 1, 1, 1]
