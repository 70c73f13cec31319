"""Whatever a template does to a chat, its text is trained, put back or reported."""

import pytest

from pymlxc.api.data import DataError, SFTSample
from pymlxc.train.data.chat_rows import ChatWriter
from pymlxc.train.data.encoding import SampleEncoder
from support import packs, tiny
from support.chats import FORGETFUL, TEMPLATES, WITH_TOOLS, chat, make_tokenizer
from support.real_templates import CHATS, say

END = "<|im_end|>"


def template(content="{{ m.content }}", cue="", loop="messages"):
    return (
        "{% for m in " + loop + " %}<|im_start|>{{ m.role }}:" + content + END + "{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant:" + cue + "{% endif %}"
    )


def shown(tokenizer, sample, limit=0):
    """The sample's rows with their targets in «», and its notices."""
    ((rows, notices),) = SampleEncoder(tokenizer).encode_many([sample], limit)
    texts = []
    for row in rows:
        pieces = (tokenizer.decode([token], skip_special_tokens=False) for token in row.ids)
        marked = (f"«{p}»" if weight else p for p, weight in zip(pieces, row.weights, strict=True))
        texts.append("".join(marked).replace("»«", ""))
    return texts, notices


def reply_to_q(folder, source, content, variables=None, meta=None, **more):
    """What follows the assistant's header, and the notices."""
    sample = SFTSample(
        messages=[say("user", "q"), say("assistant", content, **more)],
        chat_template_kwargs=variables or {},
        meta=meta or {},
    )
    (text,), notices = shown(make_tokenizer(folder, source), sample)
    return text.partition("assistant:")[2].replace(END, ""), notices


CUTS = template("{{ m.content.split('</think>')[-1] }}", cue="<think> ")
WRITES = "{% if m.role == 'assistant' %}<think>{{ m.thinking }}</think>{% endif %}{{ m.content }}"
EMPTY_THOUGHT = template(
    "{% if m.thinking %}<think>{{ m.thinking }}</think>{% endif %}{{ m.content }}",
    cue="{% if not enable_thinking %}<think></think>{% endif %}",
)


@pytest.mark.parametrize(
    ("source", "content", "more", "expected"),
    [
        (CUTS, "<think> six</think>six", {}, "<think> «six</think>six»"),
        (CUTS, "<think> </think>six", {}, "<think> «</think>six»"),
        (CUTS, "six", {"reasoning_content": "q"}, "<think> «q\n</think>\n\nsix»"),
        (template(WRITES), "<think>add</think> six", {}, "«<think>add</think>six»"),
        (template(WRITES, "<think>\n"), "six", {}, "<think>\n«</think>six»"),
        (EMPTY_THOUGHT, "six", {}, "<think></think>«six»"),
        (
            EMPTY_THOUGHT,
            "six",
            {"reasoning_content": "add", "variables": {"enable_thinking": True}},
            "«<think>add</think>six»",
        ),
        (
            template(),
            "six",
            {"reasoning_content": "add", "meta": {"format": "reasoning"}},
            "«add\n\nsix»",
        ),
    ],
)
def test_a_thought_is_trained_where_generation_has_it(tmp_path, source, content, more, expected):
    assert reply_to_q(tmp_path, source, content, **more) == (expected, ())


def test_a_thought_that_the_cue_has_closed_is_trained_as_written_and_reported(tmp_path):
    text, (notice,) = reply_to_q(tmp_path, EMPTY_THOUGHT, "six", reasoning_content="add")
    assert text == "«<think>add</think>six»"
    assert "another prompt" in notice


@pytest.mark.parametrize(
    ("source", "name", "lost"),
    [
        (template(loop="messages if m.role != 'system'"), "system", "text of a system prompt"),
        (template("{{ m.content.split('?')[0] }}"), "one turn", "text of a user's turn"),
        (template(), "unused tools", "their tools"),
        (template(), "reasoning", "their reasoning"),
        (
            WITH_TOOLS.replace("in messages", "in messages if m.role != 'tool'"),
            "a call",
            "a tool's",
        ),
        (WITH_TOOLS.replace("function | tojson", "function.name"), "a call", "a tool call's arg"),
        (
            WITH_TOOLS.replace("m.content", "('' if m.tool_calls else m.content)"),
            "a call with text",
            "text of an assistant's turn",
        ),
    ],
)
def test_what_a_template_leaves_out_is_reported(tmp_path, source, name, lost):
    _, (notice,) = shown(make_tokenizer(tmp_path, source), SFTSample(**CHATS[name]))
    assert notice.startswith(f"lose {lost}")


def test_a_loss_is_seen_although_the_same_words_stand_elsewhere(tmp_path):
    tokenizer = make_tokenizer(tmp_path, template(loop="messages if m.role != 'system'"))
    _, (notice,) = shown(tokenizer, SFTSample(**chat("a", "a", system="a")))
    assert "system prompt" in notice


def test_keywords_are_checked(tmp_path):
    _, notices = reply_to_q(tmp_path, template(), "a", {"enable_thinking": True})
    assert notices == ("set 'enable_thinking', which the chat template does not read",)
    with pytest.raises(DataError, match="cannot set 'messages'"):
        reply_to_q(tmp_path, template(), "a", {"messages": []})


def test_a_template_that_puts_the_question_in_the_reply_is_refused(tmp_path):
    with pytest.raises(DataError, match="text of the prompt inside"):
        reply_to_q(tmp_path, template("{{ m.content }}{{ messages[0].content }}"), "a")


@pytest.mark.parametrize(
    "source",
    [
        WITH_TOOLS.replace("{% if tools %}", "{% if tools | length %}"),
        WITH_TOOLS.replace(
            "call.function | tojson", "call.function.name + call.function.arguments"
        ),
    ],
    ids=["needs tools", "needs arguments as text"],
)
def test_a_demanding_template_still_trains_calls(tmp_path, source):
    (text,), notices = shown(make_tokenizer(tmp_path, source), SFTSample(**CHATS["a call"]))
    assert '{"port": "ARGUMENT0"}' in text.partition("«")[2].partition("»")[0]
    assert not notices


def test_a_template_without_a_role_for_tools_gets_results_in_the_calling_turn(tmp_path):
    source = template(
        "{% for c in m.tool_calls %}{{ c.function.name }}({{ c.function.arguments | join }}"
        "={{ c.function.arguments.values() | join }}){% endfor %}"
        "{% for r in m.tool_responses %}[{{ r.name }} {{ r.response }}]{% endfor %}{{ m.content }}"
    )
    sample = SFTSample(messages=CHATS["a call"]["messages"])
    (call, answer), notices = shown(make_tokenizer(tmp_path, source), sample)
    assert call.endswith(f"«tide_at(port=ARGUMENT0){END}»")
    assert "(port=ARGUMENT0)[tide_at RESULT0 m]" in answer.partition("«")[0]
    assert not notices


def test_a_turn_that_the_next_ones_opener_ends_trains_that_token(tmp_path):
    source = "{% for m in messages %}{{ eos_token if m.role == 'user' }}{{ m.content }}{% endfor %}"
    texts, _ = shown(make_tokenizer(tmp_path, source), SFTSample(**chat("a", "b", "c", "d")))
    assert texts == [f"{END}a«b{END}»c«d{END}»"]


@pytest.mark.parametrize(
    "source",
    [
        *TEMPLATES.values(),
        FORGETFUL,
        CUTS,
        template("{{ m.content | trim }}"),
        template("{{ m.content[:30] }}"),
        template("{{ m.content | tojson }}"),
        template("{{ m.content.replace('/quiet', '') }}"),
        template(cue="{% if '/quiet' in messages[-1].content | lower %}!{% endif %}"),
        template(cue="{% set w = 'stop' %}{% if messages[-1].content == w %}!{% endif %}"),
    ],
    ids=range(len(TEMPLATES) + 8),
)
def test_a_filled_stencil_equals_the_rendering(tmp_path, source, monkeypatch):
    tokenizer = make_tokenizer(tmp_path, source)
    texts = [
        "plain",
        "{0} {x}",
        ' "a" ',
        "x /quiet",
        "/QUIET",
        "stop",
        "a</think>b",
        "long " * 9 + ".",
    ]
    samples = [SFTSample(**chat(text, "a", "q", text, system="s")) for text in texts]
    filled = SampleEncoder(tokenizer).encode_many(samples)
    monkeypatch.setattr(ChatWriter, "_filled", lambda self, sample: None)
    for ours, theirs in zip(filled, SampleEncoder(tokenizer).encode_many(samples), strict=True):
        assert ours.notices == theirs.notices
        assert [[part.tolist() for part in row] for row in ours.rows] == [
            [part.tolist() for part in row] for row in theirs.rows
        ]


def test_chats_of_one_shape_are_rendered_once(tmp_path, monkeypatch):
    encoder = SampleEncoder(make_tokenizer(tmp_path))
    encoder.encode(SFTSample(**chat("a", "b")))
    monkeypatch.setattr("pymlxc.packs.jinja_sandbox.render", None)
    (row,) = encoder.encode(SFTSample(**chat("other", "xyz")))
    assert row.weights.sum() == 4


@pytest.mark.parametrize(
    "sample",
    [
        SFTSample(text="the cat " * 9000),
        SFTSample("q", "the cat " * 9000),
        SFTSample("the cat " * 9000, "a"),
        SFTSample(**chat("q", "the cat " * 9000, "q", "a")),
        SFTSample(**chat(*["the cat " * 9] * 100)),
    ],
    ids=["text", "response", "prompt", "reply", "turns"],
)
def test_a_long_row_is_tokenised_little_beyond_the_limit(tmp_path, sample):
    encoder = SampleEncoder(make_tokenizer(tmp_path))
    (whole,), (short,) = encoder.encode(sample), encoder.encode_many([sample], 50)[0].rows
    assert len(short.ids) < 800 < len(whole.ids)
    assert [part[:51].tolist() for part in short] == [part[:51].tolist() for part in whole]
    assert short.weights[51:].any()


@pytest.mark.parametrize("pieces", [False, True])
@pytest.mark.parametrize(
    "pair", [("the bath is", " at a"), ("a=", "b"), ("at ", "the"), ("def a():\n", "    b\n")]
)
def test_a_pair_keeps_its_text_and_its_prompts_ids(tmp_path, pieces, pair):
    from pymlxc.packs.tokenizer import load_tokenizer

    packs.write_piece_tokenizer(tmp_path, True) if pieces else tiny.write_tokenizer(tmp_path)
    tokenizer = load_tokenizer(tmp_path)
    (row,) = SampleEncoder(tokenizer).encode(SFTSample(*pair))
    assert tokenizer.decode(row.ids) == "".join(pair)
    assert row.ids[row.weights == 0].tolist() == tokenizer.encode(pair[0])


def test_plain_pairs_for_a_chat_model_are_reported_unless_they_are_in_its_format(tmp_path):
    tokenizer = make_tokenizer(tmp_path)
    (notice,) = shown(tokenizer, SFTSample("q", "a"))[1]
    assert "--as-chat" in notice
    assert not shown(tokenizer, SFTSample(tokenizer.render_chat([say("user", "q")]), "a"))[1]
    assert not shown(make_tokenizer(tmp_path, None), SFTSample("q", "a"))[1]
