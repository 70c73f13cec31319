"""Token ids and rendered chats equal transformers'."""

import json

import pytest

import pymlxc as mlx
from pymlxc.packs.hub import resolve_model
from pymlxc.packs.tokenizer import load_tokenizer
from support import packs, real_templates, tiny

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


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize(
    "settings", [{}, {"legacy": False}, {"legacy": True}, {"add_prefix_space": False}], ids=str
)
def test_llamas_tokenizer_class(tmp_path, settings, normalized):
    packs.write_piece_tokenizer(tiny.make_model(tmp_path), True)
    added = json.loads((tmp_path / "tokenizer.json").read_text())["added_tokens"]
    added = [token | {"normalized": normalized} for token in added]
    tiny.edit_json(tmp_path / "tokenizer.json", added_tokens=added)
    tiny.edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", **settings)
    ours, theirs = load_tokenizer(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    for text in [*TEXTS, "<s>the bat</s> a</s>"]:
        ids = ours.encode(text)
        assert ids == theirs.encode(text)
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)


def test_nulls_reasoning_and_extra_tokens(tmp_path):
    tiny.edit_json(
        tiny.make_model(tmp_path) / "tokenizer_config.json",
        chat_template="{{ go_token }}{% for m in messages %}{{ m | dictsort }}{% endfor %}",
        extra_special_tokens={"go_token": "<|im_start|>"},
    )
    names = ("reasoning_content", "thinking", "reasoning")
    chat = [{"role": "assistant", "content": None, "thinking": None, name: name} for name in names]
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    expected = theirs.apply_chat_template(chat, tokenize=False)
    assert load_tokenizer(tmp_path).render_chat(chat, False) == expected


def test_every_real_template(shared, tmp_path):
    compared = 0
    for path in sorted((shared / "real" / "templates").glob("*.jinja")):
        real_templates.write_tokenizer(tmp_path, path.read_text(encoding="utf-8"))
        ours = load_tokenizer(tmp_path)
        theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
        for name in ("reasoning", "calls with reasoning"):
            chat = real_templates.CHATS[name]
            options = {"tools": chat.get("tools"), "add_generation_prompt": False}
            try:
                expected = theirs.apply_chat_template(chat["messages"], tokenize=False, **options)
            except Exception:  # whatever the template raises
                with pytest.raises(ValueError, match="chat template"):
                    ours.render_chat(chat["messages"], **options)
            else:
                assert ours.render_chat(chat["messages"], **options) == expected, path.name
                compared += 1
    print(compared)
    assert compared > 100


def test_transformers_reads_the_format_that_an_adapter_was_trained_in(tmp_path):
    base = tiny.make_model(tmp_path / "base")
    tiny.edit_json(base / "tokenizer_config.json", remove=["chat_template"])
    expected = load_tokenizer(base).render_chat(CHAT[:2])
    mlx.load_model(base).train_sft(
        [{"messages": CHAT}], max_steps=1, save_path=tmp_path / "adapter"
    )
    mlx.fuse_lora_into_model_pack(
        model_path=base, adapter_path=tmp_path / "adapter", output_path=tmp_path / "fused"
    )
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "fused")
    assert (
        theirs.apply_chat_template(CHAT[:2], add_generation_prompt=True, tokenize=False) == expected
    )
