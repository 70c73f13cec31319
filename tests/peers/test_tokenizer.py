"""Token ids and rendered chats equal transformers'."""

import pytest

from pymlxc.packs.hub import resolve_model
from pymlxc.packs.tokenizer import load_tokenizer
from support import packs, tiny

transformers = pytest.importorskip("transformers")

TEXTS = [
    "",
    "a b",
    " the  cat\r\n\tat 12345.6",
    "naïve 猫 🙂 e\u0301",
    "<|im_end|> a</s>b<s>",
    "I'LL",
]
CHAT = [
    {"role": "system", "content": " Be brief. "},
    {"role": "user", "content": "2 + 2 <b>é</b>?"},
    {"role": "assistant", "content": "4"},
]
TOOLS = [{"type": "function", "function": {"name": "é<>", "parameters": {"z": 1, "a": None}}}]
# Uses each thing that transformers adds to Jinja or sets in it.
TEMPLATE = """{{ bos_token }}{{ strftime_now("%%") }}{{ mood | default("calm") }}
{% if tools is not none %}{{ tools | tojson(indent=2) }}{% endif %}
{% set seen = namespace(count=0) %}
{% for message in messages if message.content %}
    {% if message.role == "system" %}{% continue %}{% endif %}
    {% set seen.count = seen.count + 2 * loop.revindex %}
    {% generation %}{{ message.content | trim }} {{ loop.length }}{{ "!" * 2 }}{% endgeneration %}
    {% if loop.last %}{{ eos_token }}{% break %}{% endif %}
{% endfor %}
{{ seen.count }}{% if add_generation_prompt %}go{% endif %}
"""


@pytest.fixture(params=["bytes", "pieces", "SmolLM2"])
def folder(request, tmp_path):
    if request.param == "SmolLM2":
        return resolve_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    tiny.make_model(tmp_path)
    return packs.write_piece_tokenizer(tmp_path, True) if request.param == "pieces" else tmp_path


def test_ids_text_and_chats(folder):
    ours, theirs = load_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)
    assert (ours.bos(), ours.eos()) == (theirs.bos_token_id, theirs.eos_token_id)
    for text in TEXTS:
        ids = ours.encode(text)
        assert ids == theirs.encode(text)
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    for messages, cue in ((CHAT, False), (CHAT[1:2], True)):
        expected = theirs.apply_chat_template(messages, add_generation_prompt=cue)["input_ids"]
        assert ours.encode(ours.render_chat(messages, cue), add_special_tokens=False) == expected


@pytest.mark.parametrize("tools", [None, TOOLS])
def test_the_template_language(tmp_path, tools):
    (tiny.make_model(tmp_path) / "chat_template.jinja").write_text(TEMPLATE)
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        CHAT, tools=tools, add_generation_prompt=True, tokenize=False, mood="glad"
    )
    assert load_tokenizer(tmp_path).render_chat(CHAT, True, tools, mood="glad") == expected
