import dataclasses
import json
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest

import pymlxc as mlx
from support import packs, tiny
from support.decoding import (
    active_adapter,
    chain_model,
    greedy_by_full_passes,
    ids_of,
    logits_of,
    random_ids,
)

PROMPT = random_ids(10).tolist()  # well past the tiny models' window of 4
SAMPLING = {"temperature": 0.8, "seed": 7, "repeat_penalty": 1.3}

GO_ON = """
import json, sys
import pymlxc as mlx
for folder, snapshot in json.loads(sys.argv[1]):
    session = mlx.load_model(folder).new_session()
    session.load_kv(snapshot)
    session.generate(max_tokens=6, **json.loads(sys.argv[2]))
    print(session.tokens())
"""


def started(model, prompt=PROMPT):
    session = model.new_session()
    session.prefill(prompt)
    return session


def assert_logits_of_a_full_pass(session, model, tolerance=2e-5):
    expected = logits_of(model, session.tokens())[0, -1]
    np.testing.assert_allclose(session.logits(), expected, atol=tolerance, rtol=0)


def test_a_restored_session_has_the_logits_of_an_unbroken_run(any_model):
    restored = any_model.new_session_from_kv(any_model.capture_kv(PROMPT))
    for token in (7, 8, 9):
        assert_logits_of_a_full_pass(restored, any_model)
        restored.append([token])
    assert restored.tokens() == [*PROMPT, 7, 8, 9]
    assert_logits_of_a_full_pass(restored, any_model)


def test_a_new_process_goes_on_with_the_same_tokens(pack, tmp_path):
    jobs, expected = [], []
    for name in tiny.ARCHITECTURES:
        unbroken, saved = (started(mlx.load_model(pack(name))) for _ in range(2))
        unbroken.generate(max_tokens=10, **SAMPLING)
        expected.append(unbroken.tokens())
        saved.generate(max_tokens=4, **SAMPLING)
        saved.save_kv(tmp_path / name)
        jobs.append([str(pack(name)), str(tmp_path / name)])
    command = [sys.executable, "-c", GO_ON, json.dumps(jobs), json.dumps(SAMPLING)]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert [json.loads(line) for line in output.splitlines()] == expected


def test_a_q8_snapshot_is_close(model, tmp_path):
    started(model).save_kv(tmp_path / "q8", kv_encoding="q8")
    session = model.new_session_from_kv(mlx.load_kv_snapshot(tmp_path / "q8"))
    session.append([7])
    assert_logits_of_a_full_pass(session, model, tolerance=0.1)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("architecture", ["llama", "gemma4"])
def test_older_versions_restore(pack, architecture, version, tmp_path):
    model = mlx.load_model(pack(architecture))
    dataclasses.replace(model.capture_kv(PROMPT), version=version).save(tmp_path / "old")
    session = model.new_session()
    session.load_kv(tmp_path / "old")
    assert ids_of(session.generate_stream(max_tokens=4)) == greedy_by_full_passes(model, PROMPT, 4)


def test_layers_that_share_a_cache_repeat_it(pack):
    snapshot = mlx.load_model(pack("gemma4")).capture_kv(PROMPT)
    assert [layer.cache_index for layer in snapshot.layers] == [0, 1, 0, 1]
    assert [layer.heads[0].key.size for layer in snapshot.layers] == [4 * 16, 10 * 32] * 2
    assert snapshot.head(3, 1) == snapshot.head(1, 1)


def test_forks_do_not_disturb_each_other(any_model):
    parent = started(any_model)
    child = parent.fork()
    for session, token in ((parent, 7), (child, 8), (parent, 9), (child, 10)):
        session.append([token])
    assert (parent.tokens()[10:], child.tokens()[10:]) == ([7, 9], [8, 10])
    assert_logits_of_a_full_pass(parent, any_model)
    assert_logits_of_a_full_pass(child, any_model)


def test_an_abandoned_stream_leaves_what_it_yielded(model):
    session = started(model)
    stream = session.generate_stream()
    taken = [next(stream).id, next(stream).id]
    assert session.capture_kv().generated == taken
    rest = ids_of(session.generate_stream(max_tokens=3))
    assert taken + rest == greedy_by_full_passes(model, PROMPT, 5)
    with pytest.raises(RuntimeError, match="changed while"):
        next(stream)
    assert_logits_of_a_full_pass(session, model)


@pytest.mark.parametrize("architecture", ["llama", "gemma3"])
def test_ctrl_c_within_a_forward_pass_loses_nothing(pack, architecture, monkeypatch):
    model = mlx.load_model(pack(architecture))
    session = started(model)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        # Layer by layer, only the first cache has the token by then. After a fused step, all do.
        decoder, interrupt = model.internal(), Mock(side_effect=KeyboardInterrupt)
        patch.setattr(decoder.layers[0].feed_forward, "forward", interrupt)
        patch.setattr(decoder, "logits", interrupt)
        session.generate()
    expected = greedy_by_full_passes(model, PROMPT, 3)
    for survivor in (model.new_session_from_kv(session.capture_kv()), session):
        assert ids_of(survivor.generate_stream(max_tokens=3)) == expected
        assert_logits_of_a_full_pass(survivor, model)


def test_the_stop_token_joins_the_session_but_not_the_text(tmp_path):
    model = mlx.load_model(chain_model(tmp_path, {70: 71, 71: tiny.END_OF_TURN}))
    session = started(model, [70])
    assert ids_of(session.generate_stream()) == [71]
    assert session.tokens() == [70, 71, tiny.END_OF_TURN]
    assert session.capture_kv().token_offset == 3


@pytest.mark.parametrize(("architecture", "length"), [("llama", 10), ("mistral", 4)])
def test_rewinding_forgets_tokens(pack, architecture, length):
    model = mlx.load_model(pack(architecture))
    session = started(model, PROMPT[:length])
    session.rewind(2)
    session.append([7])
    assert session.tokens() == [*PROMPT[: length - 2], 7]
    assert_logits_of_a_full_pass(session, model)


def test_rewinding_beyond_the_window_raises_and_changes_nothing(pack):
    model = mlx.load_model(pack("gemma3"))
    session = started(model)
    with pytest.raises(ValueError, match="cannot rewind 5 tokens"):
        session.rewind(5)
    session.append([7])
    assert_logits_of_a_full_pass(session, model)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"architecture": "qwen2"}, "architecture is 'qwen2'"),
        ({"num_hidden_layers": 3}, "num_layers is 3"),
        ({"num_key_value_heads": 4}, "num_heads is 4"),
        ({"head_dim": 8}, "head_dim is 8"),
        ({"num_attention_heads": 8, "head_dim": 16}, "num_query_heads is 8"),
        ({"vocab_size": 320}, "vocabulary of 288"),
    ],
)
def test_a_snapshot_of_another_shape_is_refused(model, settings, message, tmp_path):
    other = mlx.load_model(tiny.make_model(tmp_path, tokenizer=False, **settings))
    session = started(model, PROMPT[:3])
    with pytest.raises(ValueError, match=message):
        session.restore_kv(other.capture_kv(PROMPT))
    assert session.tokens() == PROMPT[:3]
    assert_logits_of_a_full_pass(session, model)


def test_a_snapshot_that_lacks_positions_or_caches_is_refused(model, pack):
    short = mlx.load_model(pack(), context_length=4).capture_kv(PROMPT)
    with pytest.raises(ValueError, match="holds 4 positions and this model attends to 10"):
        model.new_session_from_kv(short)
    snapshot = model.capture_kv(PROMPT)
    with pytest.raises(ValueError, match="no keys and values for cache 1"):
        model.new_session_from_kv(dataclasses.replace(snapshot, layers=snapshot.layers[:1]))
    snapshot.layers[1].heads[0].value = np.zeros(5, np.float32)
    with pytest.raises(ValueError, match="cache 1 of the snapshot does not have 2 heads"):
        model.new_session_from_kv(snapshot)


def test_reset_empties_and_close_ends(model):
    session = started(model)
    session.reset()
    with pytest.raises(ValueError, match="empty"):
        session.generate()
    session.prefill("Hello")
    assert_logits_of_a_full_pass(session, model)
    session.close()
    with pytest.raises(ValueError, match="closed"):
        session.prefill("Hello")


def test_a_session_keeps_its_adapter_when_the_model_is_closed(model):
    active_adapter(model)
    expected = logits_of(model, PROMPT)[0, -1]
    session = model.new_session()
    model.close()
    session.prefill(PROMPT)
    np.testing.assert_allclose(session.logits(), expected, atol=1e-5)


def test_appending_beyond_the_context_is_refused(tmp_path):
    session = mlx.load_model(tiny.make_model(tmp_path, max_position_embeddings=12)).new_session()
    session.prefill(PROMPT)
    with pytest.raises(ValueError, match="3 tokens after the session's 10"):
        session.append([5, 6, 7])
    session.append([5, 6])
    assert session.tokens() == [*PROMPT, 5, 6]


def test_a_session_gives_no_empty_text_for_want_of_a_tokenizer(tmp_path):
    session = mlx.load_model(tiny.make_model(tmp_path, tokenizer=False)).new_session()
    session.prefill(PROMPT)
    with pytest.raises(FileNotFoundError, match=r"tokenizer\.json"):
        session.generate()
    assert session.tokens() == PROMPT


def test_a_snapshot_that_holds_nan_is_refused(model):
    spoiled_key, spoiled_logit = model.capture_kv(PROMPT), model.capture_kv(PROMPT)
    head = spoiled_key.layers[1].heads[0]
    head.key = head.key * np.nan
    spoiled_logit.logits[3] = np.nan
    for snapshot, message in ((spoiled_key, "cache 1 .* NaN"), (spoiled_logit, "logits hold NaN")):
        with pytest.raises(ValueError, match=message):
            model.new_session_from_kv(snapshot)


@pytest.mark.parametrize("more", ["b", " b", "\nb", "<end_of_turn>"])
def test_appended_text_gains_no_space_from_sentencepiece(tmp_path, more):
    model = mlx.load_model(packs.write_piece_tokenizer(tiny.make_model(tmp_path), add_space=True))
    session = model.new_session()
    session.prefill("a")
    session.append(more)
    assert session.tokens() == mlx.training_model(model).tokenizer().encode("a" + more)
