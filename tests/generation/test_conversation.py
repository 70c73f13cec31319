"""A conversation gives what a fresh reading of its history gives, and reads less."""

import threading
from itertools import pairwise

import numpy as np
import pytest

import pymlxc as mlx
from pymlxc.generation.prompt_cache import PromptCache
from support import chats, tiny
from support.decoding import active_adapter, chain_model, logits_of, random_ids

LONGROPE = {"rope_scaling": tiny.LONGROPE, "original_max_position_embeddings": 16}


def afresh(model, chat, text):
    stream = model.chat_stream([*chat.history(), {"role": "user", "content": text}], chat.config)
    ids = [token.id for token in stream]
    return model.tokenizer().decode(ids, skip_special_tokens=False).rstrip("\ufffd")


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "lfm2", "phi3"])
def test_the_cache_reaches_any_prompt_with_the_logits_of_a_full_pass(architecture, tmp_path):
    config = LONGROPE if architecture == "phi3" else {}
    model = mlx.load_model(tiny.make_model(tmp_path, architecture, **config))
    cache, ids, reused = PromptCache(model.internal()), random_ids(40).tolist(), []
    for prompt in (ids[:8], ids[:12], ids[:30], ids[:30], [*ids[:9], 5, 6], ids[3:9]):
        reused.append(cache.read(prompt))
        np.testing.assert_allclose(
            cache.session.logits(), logits_of(model, prompt)[0, -1], atol=1e-4
        )
    assert reused[:2] == [0, 8]
    assert architecture != "llama" or reused[2:] == [12, 29, 9, 0]


def test_replies_follow_the_history_and_the_adapter_as_they_change(model):
    chat = mlx.Conversation(model, system="Be brief", max_tokens=5, temperature=0.8, seed=1)

    def cached(text, **keywords):
        expected, pieces = afresh(model, chat, text), []
        reply = chat.send(text, pieces.append, **keywords)
        assert reply.text == "".join(pieces) == expected
        return reply.cached_tokens > 0

    assert [cached("one"), cached("two")] == [False, True]
    adapter = active_adapter(model)
    assert [cached("three"), cached("four")] == [False, True]
    with model.without_adapter():
        assert cached("five", keep=False)
    assert cached("five") and chat.undo() == "five"
    assert [each["content"] for each in chat.messages[::2]] == ["one", "two", "three", "four"]
    adapter.step(mlx.Batch([[5, 6, 7]]), [[6, 7, 8]], mlx.new_adamw(0.1))
    assert not cached("after a step")
    model.merge_lora()
    assert not cached("after a merge")


@pytest.mark.parametrize(
    ("cue", "kept"),
    [
        ("", {"content": "a</think>b"}),
        ("{{ '<think>\n' }}", {"content": "b", "reasoning_content": "a"}),
    ],
)
def test_a_thought_that_the_prompt_opened_is_kept_apart(cue, kept, tmp_path):
    tokenizer = chats.make_tokenizer(tmp_path)
    ids = [*tokenizer.encode("\na</think>b"), tiny.END_OF_TURN]
    chain_model(tmp_path, dict(pairwise(ids)))
    chats.make_tokenizer(tmp_path, tiny.CHAT_TEMPLATE + cue)
    chat = mlx.Conversation(mlx.load_model(tmp_path))
    reply = chat.send("?")
    assert (reply.text, reply.finish_reason) == ("a</think>b", "stop")
    assert chat.messages[1] == {"role": "assistant", **kept}


def test_a_cancelled_reply_is_kept_if_it_has_begun(model):
    chat, cancel = mlx.Conversation(model, max_tokens=30), threading.Event()
    whole = chat.send("one", keep=False).text
    reply = chat.send("one", lambda _: cancel.set(), cancel=cancel)
    assert reply.finish_reason == "cancelled" and reply.text and whole.startswith(reply.text)
    assert chat.send("two", cancel=cancel).text == "" and len(chat.messages) == 2
    with pytest.raises(ZeroDivisionError):
        chat.send("two", lambda _: 1 / 0)
    assert afresh(model, chat, "two") == chat.send("two").text and len(chat.messages) == 4


def test_a_history_past_the_context_is_reported(tmp_path):
    folder = tiny.make_model(tmp_path, max_position_embeddings=24)
    chat = mlx.Conversation(mlx.load_model(folder))
    reply = chat.send("one")
    assert (reply.finish_reason, reply.prompt_tokens + reply.generated_tokens) == ("context", 24)
    with pytest.raises(ValueError, match="no room in the model's context of 24"):
        chat.send("two")
    assert len(chat.messages) == 2

    model = mlx.load_model(folder, context_length=24)
    chat = mlx.Conversation(model, max_tokens=9)
    chat.send("one")
    with pytest.warns(UserWarning, match="attends to the last 24 only") as told:
        for text in ("two", "three"):
            assert afresh(model, chat, text) == chat.send(text).text
    assert len(told) == 1


def test_a_variable_that_the_template_does_not_read_is_reported(model):
    with pytest.warns(UserWarning, match="does not read 'enable_thinking'"):
        mlx.Conversation(model, template={"enable_thinking": False})
