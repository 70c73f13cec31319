"""A mixer with a running state, and a feed-forward block, that the package knows nothing of."""

import copy
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

import pymlxc as mlx
from pymlxc.generation.generate import GenerateConfig, sample_batch
from pymlxc.models.batch import Layout, make_shifted_batch, shifted
from pymlxc.models.feed_forward import MLP
from pymlxc.models.layer import FEED_FORWARDS, MIXERS
from pymlxc.packs.families import FAMILIES
from pymlxc.packs.layers import attention_layers
from support import tiny
from support.decoding import greedy_by_full_passes, ids_of, logits_of, random_ids

PROMPT = random_ids(9).tolist()
IDS = [[*PROMPT, 5, 6], PROMPT[:4], [7, 8, 9], [*PROMPT, 30]]
ROWS = [mlx.TokenRow(np.int32(ids), np.arange(len(ids), dtype=np.float32)) for ids in IDS]


class Total:
    """The sum so far, from which no token can be taken back."""

    def __init__(self):
        self.sum, self.count = 0.0, 0

    def offset(self):
        return self.count

    def state(self):
        return [self.sum]

    def select(self, rows):
        self.sum = mlx.take(self.sum, rows, 0)

    def copy(self):
        return copy.copy(self)


class RunningSum:
    joins_rows = False

    def __init__(self, weights, config, index):
        name, hidden = f"model.layers.{index}.self_attn", config.hidden_size
        self.output = weights.linear(f"{name}.o_proj", hidden, hidden)
        weights.skip(f"{name}.q_proj", f"{name}.k_proj", f"{name}.v_proj")

    def new_state(self, limit):
        return Total()

    def forward(self, x, span, state):
        sums = self.sums(x, span)
        if state is not None:
            sums = sums + state.sum
            state.sum, state.count = sums[:, -1:], state.count + span.length
        return self.output.forward(sums / 4)

    def sums(self, x, span):
        if span.first is not None:
            places = mlx.arange(span.offset, span.offset + span.length)
            x = mlx.where((places >= span.first)[..., None], x, 0.0)
        return mlx.cumsum(x, 1)


class JoiningSum(RunningSum):
    joins_rows = True

    def sums(self, x, span):
        places = mlx.arange(span.offset, span.offset + span.length)
        seen = places <= places[:, None]
        if span.first is not None:
            seen = seen & (places >= span.first[..., None])
        return span.at_distinct(seen.astype(x.dtype) @ span.at_all(x))


class Halved(MLP):
    def forward(self, x, residual):
        return super().forward(x, residual) / 2


def load(folder, monkeypatch, **kinds):
    """A Llama whose first layer has these kinds of block."""

    def layers(text):
        first, *others = attention_layers(text)
        return [replace(first, **kinds), *others]

    with monkeypatch.context() as patch:
        patch.setitem(FAMILIES, "llama", replace(FAMILIES["llama"], read_layers=layers))
        return mlx.load_model(folder)


@pytest.fixture(params=[RunningSum, JoiningSum])
def hybrid(request, tmp_path, monkeypatch):
    monkeypatch.setitem(MIXERS, "sum", request.param)
    return load(tiny.make_model(tmp_path), monkeypatch, mixer="sum")


@pytest.mark.parametrize("checkpoint", [False, True])
def test_the_batch_loss_is_the_sum_of_its_rows_alone(hybrid, checkpoint):
    net = mlx.training_model(hybrid)
    batch = net.make_batch(ROWS, pack_length=64)
    assert batch.tokens.dim(0) == (1 if net.layers[0].mixer.joins_rows else len(ROWS))
    assert (batch.distinct is None) == net.layout.pads
    alone = sum(net.loss_sum(mlx.make_batch([row], tiny.VOCAB_SIZE)).float() for row in ROWS)
    assert net.loss_sum(batch, checkpoint).float() == pytest.approx(alone, rel=1e-5)


@pytest.mark.parametrize("hybrid", [RunningSum], indirect=True)
def test_joined_rows_are_refused_by_a_mixer_that_would_mix_them(hybrid):
    batch = make_shifted_batch(shifted(ROWS), tiny.VOCAB_SIZE, layout=Layout.JOINED)
    with pytest.raises(ValueError, match="cannot keep joined rows apart"):
        mlx.training_model(hybrid).loss_sum(batch)


def test_cached_generation_of_unequal_prompts_equals_the_uncached(hybrid):
    net, prompts = mlx.training_model(hybrid), [*IDS, IDS[1]]
    replies = sample_batch(net, prompts, GenerateConfig(max_tokens=6))
    found = [[token for token in reply if token not in net.stop_ids] for reply in replies]
    assert found == [greedy_by_full_passes(hybrid, prompt, 6) for prompt in prompts]


def test_a_session_forks_and_survives_ctrl_c(hybrid, monkeypatch):
    session = hybrid.new_session()
    session.prefill(PROMPT)
    twin, last = session.fork(), mlx.training_model(hybrid).layers[-1]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(last.feed_forward, "forward", Mock(side_effect=KeyboardInterrupt))
        session.generate()
    expected = greedy_by_full_passes(hybrid, PROMPT, 3)
    for survivor in (session, twin):
        assert ids_of(survivor.generate_stream(max_tokens=3)) == expected
        whole = logits_of(hybrid, survivor.tokens())[0, -1]
        np.testing.assert_allclose(survivor.logits(), whole, atol=1e-4)


def test_what_needs_each_tokens_keys_is_refused(hybrid, tmp_path):
    session, net = hybrid.new_session(), mlx.training_model(hybrid)
    session.prefill(PROMPT)
    snapshot = mlx.load_model(tmp_path).capture_kv(PROMPT)
    calls = {
        "rewind": lambda: session.rewind(1),
        "take a KV snapshot": session.capture_kv,
        "restore a KV snapshot": lambda: session.restore_kv(snapshot),
        "inspect attention": lambda: hybrid.inspect_attention(PROMPT),
        "apply a mask": lambda: net.forward_masked(mlx.array([[5]]), mlx.array([[True]])),
    }
    for task, call in calls.items():
        with pytest.raises(ValueError, match=f"cannot {task}: layer 0 keeps a running state"):
            call()
    assert session.tokens() == PROMPT


def test_a_feed_forward_block_needs_only_its_entry_in_the_table(tmp_path, monkeypatch):
    monkeypatch.setitem(FEED_FORWARDS, "halved", Halved)
    model = load(tiny.make_model(tmp_path), monkeypatch, feed_forward="halved")
    plain, name = (
        mlx.training_model(mlx.load_model(tmp_path)),
        "model.layers.0.mlp.down_proj.weight",
    )
    plain.assign({name: plain.parameters()[name] / 2})
    np.testing.assert_allclose(logits_of(model, PROMPT), logits_of(plain, PROMPT), atol=1e-5)
