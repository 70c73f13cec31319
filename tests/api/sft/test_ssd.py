"""Self-distillation asks and trains a chat with all that the chat brings."""

from contextlib import nullcontext

import pytest
from tokenizers import Tokenizer, processors

import pymlxc as mlx
from support import chats, tiny
from support.chats import chat
from support.real_templates import TOOLS

pytestmark = pytest.mark.filterwarnings("error")
GEMMA = mlx.ChatTemplateConfig(template="gemma")
ASK = chat("a")["messages"]
WITH_INPUTS = chat("a", "old") | {"tools": TOOLS, "chat_template_kwargs": {"mood": "glad"}}


def distil(data, can_chat=True, **settings):
    """What was sent for the one row, and the sample that was trained on."""
    sent, trained = [], []

    def reply(asked, config, **keywords):
        sent.append((asked, keywords))
        return "new"

    runner = mlx.SSDRunner(generate=reply, train_sft=lambda rows, _: trained.extend(rows))
    runner.chat = reply if can_chat else None
    mlx.run_ssd(runner, data, **settings)
    return *sent, *trained


def test_a_model_is_asked_and_trained_with_a_chats_tools_and_variables(tmp_path):
    chats.make_tokenizer(tiny.make_model(tmp_path), "{{ mood }}" + chats.WITH_TOOLS)
    model, config = mlx.load_model(tmp_path), mlx.SSDConfig(sample_max_tokens=6)
    variables = {"tools": TOOLS, "mood": "glad"}
    reply = model.chat(ASK, config.sample_generate_config(), seed=0, template=variables)
    expected = mlx.inspect_dataset(model, [WITH_INPUTS | chat("a", reply)]).report.tokens
    result = model.run_ssd([WITH_INPUTS], config)
    assert (result.samples[0].response, result.sft.data.tokens) == (reply, expected)
    assert distil([WITH_INPUTS])[0] == (ASK, {"template": variables})


@pytest.mark.parametrize("prefix", ["", "k"])
@pytest.mark.parametrize("can_chat", [False, True])
def test_a_forced_format_is_asked_in_and_trained_in(can_chat, prefix):
    loaded = mlx.load_dataset([chat("a")], mlx.DatasetConfig(GEMMA))
    for data in (loaded, [mlx.SFTSample(messages=ASK, template="gemma")]):
        sent, trained = distil(data, can_chat, kernel_prefix=prefix)
        assert sent == (prefix + mlx.format_chat_messages(ASK, GEMMA), {})
        assert (trained.messages, trained.template) == (chat("a", "new")["messages"], "gemma")


@pytest.mark.parametrize("ending", [(), ("old",)])
def test_the_last_question_is_answered_and_only_that_answer_is_trained(ending):
    sent, trained = distil([chat("a", "b", "c", *ending)])
    assert sent == (chat("a", "b", "c")["messages"], {})
    weights = [(turn["content"], turn.get("weight", 1)) for turn in trained.messages[1::2]]
    assert weights == [("b", 0), ("new", 1)]


@pytest.mark.parametrize("row", [WITH_INPUTS, chat("a", "b", "c")])
@pytest.mark.parametrize("how", [{"can_chat": False}, {"kernel_prefix": "k"}])
def test_what_a_plain_prompt_cannot_hold_is_told_of(row, how):
    with pytest.warns(mlx.DataWarning, match="1 of 1 samples are asked as plain text, without"):
        distil([row], **how)


@pytest.mark.parametrize("row", [{"prompt": "a"}, {"question": "a"}, {"instruction": "a"}])
def test_a_row_may_be_a_prompt_alone(row, tmp_path):
    for data in ([row], chats.write_jsonl(tmp_path / "prompts.jsonl", [row])):
        sent, trained = distil(data)
        assert (sent, trained.prompt, trained.response) == (("a", {}), "a", "new")


@pytest.mark.parametrize("around", ["$A", "{0} $A", "{0} $A {1}"])
@pytest.mark.parametrize("template", ["", "qwen", "plain"])
def test_a_model_is_asked_with_the_ids_that_it_is_trained_on(
    around, template, tmp_path, monkeypatch
):
    path, marks = tiny.make_model(tmp_path) / "tokenizer.json", ["<|im_start|>", "<|endoftext|>"]
    backend = Tokenizer.from_file(str(path))
    special = [(mark, backend.token_to_id(mark)) for mark in marks]
    backend.post_processor = processors.TemplateProcessing(around.format(*marks), None, special)
    backend.save(str(path))
    tiny.edit_json(tmp_path / "tokenizer_config.json", bos_token=marks[0])
    model, asked = mlx.load_model(tmp_path), []
    new_ids = model._new_ids
    monkeypatch.setattr(model, "_new_ids", lambda ids, *a: asked.append(ids) or new_ids(ids, *a))

    def sample(*reply):
        if not template:
            return mlx.SFTSample("a", *reply)
        return mlx.SFTSample(messages=chat("a", *reply)["messages"], template=template)

    with nullcontext() if template else pytest.warns(mlx.DataWarning, match="as plain text"):
        model.run_ssd([sample()], sample_max_tokens=6)
        (batch,) = mlx.build_sft_batches(model.tokenizer(), [sample("b")], mlx.SFTConfig())
    assert asked == [batch.batch.tokens[0][: batch.batch.loss_mask[0].index(1) + 1]]
