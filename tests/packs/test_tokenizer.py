import json
from types import SimpleNamespace

import pytest
import tokenizers

from pymlxc.api import root_tokenizer
from pymlxc.packs.chat_template import format_gemma_prompt, native_chat
from pymlxc.packs.tokenizer import load_tokenizer
from support import packs, tiny

CHAT = [{"role": "system", "content": "S"}, {"role": "user", "content": "U"}]
TEXT = "the  cat, naïve 猫 🙂 at b"


@pytest.fixture
def pieces(tmp_path):
    return packs.write_piece_tokenizer(tmp_path, add_space=True)


def with_template(folder, template):
    (folder / "chat_template.jinja").write_text(template)
    return load_tokenizer(folder)


def test_only_the_metal_twin_adds_bos(pieces):
    metal = load_tokenizer(pieces / "tokenizer.json")
    expected = [metal.token_id(piece)[0] for piece in ("▁a", "▁b")]
    assert metal.encode("a b") == [1, *expected]
    assert root_tokenizer.load_tokenizer(pieces).encode("a b") == expected
    assert root_tokenizer.Tokenizer.sharing(metal).encode("a b") == expected


def test_lookups(pieces):
    tokenizer = load_tokenizer(pieces)
    assert (tokenizer.bos(), tokenizer.eos_token(), tokenizer.has_bos_token()) == (1, 2, True)
    assert tokenizer.token_id("absent") == (0, False)
    the = tokenizer.token_id("▁the")[0]
    assert (tokenizer.id_token(the), tokenizer.decode_token(the)) == ("▁the", " the")
    assert tokenizer.id_token(-1) == tokenizer.id_token(9999) == tokenizer.decode_token(2) == ""
    assert tokenizer.decode([1, the, 2], skip_special_tokens=False) == "<s> the</s>"


def test_a_null_bos_stays_absent_though_the_config_names_one(model):
    tiny.edit_json(model / "tokenizer_config.json", bos_token=None)
    assert not load_tokenizer(model).has_bos_token()


def test_offsets_count_characters(model):
    ids, offsets = load_tokenizer(model).encode_with_offsets("é the")
    assert len(ids) == 3 and offsets == [(0, 1), (0, 1), (1, 5)]


def test_saved_truncation_and_padding_do_not_apply(model):
    expected = load_tokenizer(model).encode(TEXT)
    saved = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
    saved.enable_truncation(4)
    saved.enable_padding(length=100)
    saved.save(str(model / "tokenizer.json"))
    assert load_tokenizer(model).encode(TEXT) == expected


@pytest.mark.parametrize("kind", ["model", "pieces"])
def test_streaming_gives_whole_characters_and_every_space(request, kind):
    tokenizer = load_tokenizer(request.getfixturevalue(kind))
    ids, decoder = tokenizer.encode(TEXT), tokenizer.stream_decoder()
    ids.insert(3, 2)
    parts = [decoder.push(token) for token in ids]
    assert "".join(parts) == TEXT and "🙂" in parts and decoder.flush() == ""
    assert decoder.push(tokenizer.encode("🙂")[-4]) == ""
    assert decoder.flush() == "�"


def test_generation_stops_on_the_token_that_ends_a_turn(pieces):
    assert load_tokenizer(pieces).stop_ids() == [2, 3]
    (pieces / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 9]}))
    assert load_tokenizer(pieces).stop_ids() == [2, 9, 3]


def test_a_turn_that_ends_in_ordinary_text_adds_no_stop(pieces):
    template = "{% for m in messages %}{{ m.content }} the{% endfor %}"
    assert with_template(pieces, template).stop_ids() == [2]


def test_the_fingerprint_follows_the_token_map_alone(model):
    before = load_tokenizer(model).fingerprint()
    tiny.edit_json(model / "tokenizer.json", decoder=None)
    assert load_tokenizer(model).fingerprint() == before
    added = {"288": {"content": "<new>", "special": True}}
    tiny.edit_json(model / "tokenizer_config.json", added_tokens_decoder=added)
    assert load_tokenizer(model).fingerprint() != before
    assert load_tokenizer(model).encode("<new>") == [288]


def test_bad_input_is_named(model):
    tokenizer = load_tokenizer(model)
    with pytest.raises(ValueError, match="surrogate pair at character 1"):
        tokenizer.encode("a\ud83d")
    with pytest.raises(ValueError, match="token id -1"):
        tokenizer.decode([5, -1])
    with pytest.raises(TypeError, match="role and content"):
        tokenizer.render_chat(["hello"])
    (model / "tokenizer.json").write_text("{}")
    with pytest.raises(ValueError, match=r"tokenizer\.json is not a valid tokenizer"):
        load_tokenizer(model)


def test_a_file_that_makes_the_library_panic_is_an_ordinary_error(model):
    merges_into_nothing = {"type": "BPE", "vocab": {"h": 0, "e": 1}, "merges": ["h e"]}
    (model / "tokenizer.json").write_text(json.dumps({"model": merges_into_nothing}))
    with pytest.raises(ValueError, match=r"tokenizer\.json is not a valid tokenizer"):
        load_tokenizer(model)


def test_a_template_file_saved_on_windows_wins_over_the_config(model):
    source = "{% for m in messages %}\r\n{{ m.content }}{{ eos_token }}\r\n{% endfor %}"
    (model / "chat_template.jinja").write_bytes(source.encode("utf-8-sig"))
    messages = [SimpleNamespace(role="user", content="{{ 1 + 1 }}")]
    assert load_tokenizer(model).render_chat(messages) == "{{ 1 + 1 }}<|im_end|>\n"


def test_tools_choose_the_named_template(model):
    named = [
        {"name": "tool_use", "template": "{{ tools | tojson }}"},
        {"name": "default", "template": "plain"},
    ]
    tiny.edit_json(model / "tokenizer_config.json", chat_template=named)
    tokenizer = load_tokenizer(model)
    assert tokenizer.render_chat(CHAT) == "plain"
    assert tokenizer.render_chat(CHAT, tools=[{"z": "<é>", "a": 1}]) == '[{"z": "<é>", "a": 1}]'


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        (
            "{% set r = range(999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
            "steps",
        ),
        ("{{ 'a' * 10 ** 9 }}", "too large"),
        ("{{ 9 ** 9999999 }}", "too large"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% for %}", "Expected an expression"),
    ],
)
def test_a_template_cannot_escape_or_run_away(model, monkeypatch, template, message):
    monkeypatch.setattr("pymlxc.packs.template_budget.MAX_STEPS", 10_000)
    with pytest.raises(ValueError, match=rf"chat_template\.jinja failed.*{message}"):
        with_template(model, template).render_chat(CHAT)


def test_without_a_template_the_vocabulary_chooses_a_native_one(pieces):
    tiny.edit_json(pieces / "tokenizer_config.json", remove=["chat_template"])
    tokenizer = load_tokenizer(pieces)
    assert not tokenizer.has_chat_template
    assert tokenizer.render_chat(CHAT[1:]) == "<s>" + format_gemma_prompt("U")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "gemma3_text",
            "<start_of_turn>user\nS<end_of_turn>\n<start_of_turn>user\nU<end_of_turn>\n"
            "<start_of_turn>model\n",
        ),
        ("gemma4", "<bos><|turn>system\nS<turn|>\n<|turn>user\nU<turn|>\n<|turn>model\n"),
        (
            "qwen3",
            "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nU<|im_end|>\n"
            "<|im_start|>assistant\n",
        ),
        (
            "llama",
            "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\nS<|eot_id|>"
            "<|start_header_id|>user<|end_header_id|>\n\nU<|eot_id|>"
            "<|start_header_id|>assistant<|end_header_id|>\n\n",
        ),
        ("other", "S\nU\n"),
    ],
)
def test_native_templates(name, expected):
    assert native_chat(CHAT, name) == expected


@pytest.mark.parametrize("name", ["LlamaTokenizer", "PreTrainedTokenizerFast"])
def test_a_normalised_eos_is_one_token_after_a_word(pieces, name):
    description = json.loads((pieces / "tokenizer.json").read_text())
    added = [token | {"normalized": True} for token in description["added_tokens"]]
    tiny.edit_json(pieces / "tokenizer.json", added_tokens=added)
    tiny.edit_json(pieces / "tokenizer_config.json", tokenizer_class=name)
    tokenizer = load_tokenizer(pieces)
    assert tokenizer.encode("a</s>") == [*tokenizer.encode("a"), tokenizer.eos()]


@pytest.mark.parametrize(("legacy", "after"), [(False, "b"), (True, "▁b")])
def test_only_a_legacy_llama_tokenizer_puts_a_space_after_a_special_token(pieces, legacy, after):
    tiny.edit_json(
        pieces / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", legacy=legacy
    )
    tokenizer = load_tokenizer(pieces)
    assert list(map(tokenizer.id_token, tokenizer.encode(" a</s>b"))) == [
        "<s>",
        "▁a",
        "</s>",
        after,
    ]


def test_a_template_sees_no_nulls_and_a_thought_and_extra_tokens_by_their_names(model):
    tiny.edit_json(model / "tokenizer_config.json", extra_special_tokens={"go_token": "<|im_end|>"})
    source = "{% set m = messages[0] %}{{ 'tool_calls' in m }} {{ m.reasoning_content + go_token }}"
    message = {"role": "assistant", "content": "", "tool_calls": None, "reasoning": "hm"}
    assert with_template(model, source).render_chat([message]) == "False hm<|im_end|>"
