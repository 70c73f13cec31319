"""Attention that misses the fused op trains a few queries at a time."""

import pytest

from pymlxc import core as mx
from pymlxc.core.kernels import cpu, gpu, table
from pymlxc.nn import attention
from support.arrays import close, gradient, rand


@pytest.fixture(autouse=True)
def only_narrow_heads_are_fused(monkeypatch):
    monkeypatch.setattr(table, "enabled", True)
    entries = table.TABLE["attention"]
    kernels, entries[:-1] = entries[:-1], []
    for backend in (cpu, gpu):
        monkeypatch.setattr(backend, "CHOICES", backend.CHOICES._replace(fused_head=4))
    with mx.using_device("cpu"):
        yield
    entries[:-1] = kernels


@pytest.mark.parametrize("keys", [23, 30])
@pytest.mark.parametrize(
    "options",
    [{}, {"window": 7, "softcap": 2.0}, {"first": 0, "sinks": 0}, {"first": 0, "window": 3}],
)
def test_blocks_change_no_gradient(monkeypatch, options, keys):
    made = {"first": mx.array([[0] * 9 + [9] * 14, [0] * 23]), "sinks": rand(4)}
    options = {name: made.get(name, value) for name, value in options.items()}
    inputs = [rand(2, 4, 23, 8), rand(2, 2, keys, 8, seed=1), rand(2, 2, keys, 8, seed=2)]

    def weighted(*qkv):
        return attention.attention(*qkv, 0.4, **options) * rand(2, 4, 23, 8, seed=3)

    whole = gradient(weighted, *inputs)
    monkeypatch.setattr(attention, "_MOST_SCORES", 0)
    monkeypatch.setattr(attention, "_BLOCK_SCORES", 1000)
    close(gradient(weighted, *inputs), whole)


def test_blocks_hold_less_than_one_matrix_of_scores(monkeypatch):
    monkeypatch.setattr(attention, "_MOST_SCORES", 0)
    monkeypatch.setattr(attention, "_BLOCK_SCORES", 2**16)
    inputs = [rand(1, 2, 1024, 8, seed=seed) for seed in range(3)]
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    mx.eval(*gradient(lambda *qkv: attention.attention(*qkv, 0.4), *inputs))
    assert mx.get_peak_memory() - before < 2 * 1024**2 * 4


@pytest.mark.parametrize(("window", "share"), [(0, 0.63), (16, 0.2)])
def test_blocks_score_only_the_keys_in_reach(monkeypatch, window, share):
    monkeypatch.setattr(attention, "_MOST_SCORES", 0)
    monkeypatch.setattr(attention, "_BLOCK_SCORES", 2**11)
    scored, real = [], attention._masked
    monkeypatch.setattr(
        attention, "_masked", lambda *call: scored.append(call[3].size) or real(*call)
    )
    inputs = [rand(1, 1, 256, 8, seed=seed) for seed in range(3)]
    gradient(lambda *qkv: attention.attention(*qkv, 0.4, window=window), *inputs)
    assert max(scored) <= 2**11
    assert sum(scored) < 2 * share * 256**2  # Each block is scored in both passes.
