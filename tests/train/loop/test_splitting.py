"""A batch that is computed in parts gives the result of the whole."""

import numpy as np
import pytest

from pymlxc import core as mx
from pymlxc.core.dropout import drawn_at, kept
from pymlxc.models.batch import Layout
from pymlxc.train.loop.gradients import Gradients
from pymlxc.train.loop.splitting import Splitter
from support import tiny
from support.backends import pretend_mac
from support.memory import assert_same_run, run_method
from support.runs import make_rows


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("split") / "model", tokenizer=False)


def compare(monkeypatch, name, folder, tokens=14, **settings):
    sizes, call = [], Gradients._call

    def counted(self, batch, *others):
        sizes.append(batch.tokens.size)
        return call(self, batch, *others)

    monkeypatch.setattr(Gradients, "_call", counted)
    whole, calls = run_method(name, folder, **settings), len(sizes)
    assert_same_run(run_method(name, folder, micro_batch_tokens=tokens, **settings), whole)
    assert max(sizes[calls:]) < max(sizes[:calls])


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("sft", {"dropout": 0.3, "gradient_accumulation_steps": 2, "gradient_checkpointing": True}),
        ("sft", {"dropout": 0.3, "method": "dora", "sequence_packing": True, "max_seq_len": 16}),
        ("sft", {"method": "full"}),
        ("dpo", {"dropout": 0.3, "epochs": 2}),
        ("dpo", {"loss": "orpo"}),
        ("kto", {}),
        ("distill", {}),
        ("grpo", {"dropout": 0.3, "updates_per_step": 2}),
    ],
)
def test_every_method_keeps_its_figures_and_weights(monkeypatch, folder, name, settings):
    compare(monkeypatch, name, folder, **settings)


@pytest.mark.cpu_only
def test_padded_batches_keep_their_dropout(monkeypatch, folder):
    pretend_mac(monkeypatch)
    settings = {"sequence_packing": True, "max_seq_len": 40, "gradient_checkpointing": True}
    compare(monkeypatch, "sft", folder, 64, scale=3, dropout=0.3, **settings)


@pytest.mark.parametrize(("tokens", "width"), [(6, 4), (7, 5)])
def test_a_part_draws_what_mlx_draws_for_the_whole(tokens, width):
    places = [tokens - 1, 0, tokens // 2, 1]
    with mx.random_stream(mx.random_key(3)):
        whole = mx.random_bernoulli(0.6, (tokens, width)).numpy()
    with mx.random_stream(mx.random_key(3)), drawn_at(mx.array([tokens, *places], mx.DTYPE_UINT32)):
        np.testing.assert_array_equal(kept(0.6, (4, width)).numpy(), whole[places])


def test_dropout_that_cannot_be_split_is_refused(folder):
    with pytest.raises(ValueError, match="dropout on experts or on the head"):
        run_method("sft", folder, micro_batch_tokens=14, dropout=0.1, targets=["lm_head"])


@pytest.mark.parametrize("layout", list(Layout))
def test_parts_keep_the_order_and_the_bound(layout):
    items, splitter = make_rows(30, longest=300), Splitter(260, layout, pack_length=256)
    parts = splitter.parts(items, lambda row: [[row]])
    assert [id(row) for part in parts for row in part] == list(map(id, items))
    assert all(len(part) == 1 or splitter.size([part]) <= 260 for part in parts)
    assert any(len(part) > 1 for part in parts)
