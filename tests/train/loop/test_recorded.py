"""Runs on CUDA, whose steps are recorded, against the same runs op by op."""

import gc

import numpy as np
import pytest

import pymlxc as mlx
from pymlxc.core.kernels import cuda
from pymlxc.core.kernels.cuda_replay import Replays
from support import tiny
from support.backends import choose
from support.memory import assert_same_run, rows, run_method

pytestmark = pytest.mark.skipif(not cuda.is_running(), reason="there is no CUDA GPU")


@pytest.fixture
def blocks(monkeypatch):
    """The size of the block after each call that might be recorded."""
    sizes, run = [], Replays.run

    def watched(self, *call):
        outputs = run(self, *call)
        sizes.append(self.memory)
        return outputs

    monkeypatch.setattr(Replays, "run", watched)
    return sizes


def losses_and_norms(folder, **settings):
    data, lora = rows(90, 30, 200, 75, 140, 20), mlx.LoRAConfig(target_keys=["all-linear"])
    settings |= {"batch_size": 2, "learning_rate": 1e-3, "epochs": 2, "lora": lora}
    run = mlx.train_sft(mlx.load_model(folder), data, valid=data[:2], **settings).run
    steps = [figure for step in run.history for figure in (step.loss, step.grad_norm)]
    return [*steps, *(each.metrics["loss"] for each in run.validations)]


@pytest.mark.parametrize("architecture", ["llama", "gemma4_moe", "qwen3_moe", "qwen3_5"])
def test_recording_changes_no_figure(tmp_path, monkeypatch, blocks, architecture):
    folder = tiny.make_model(tmp_path, architecture, tokenizer=False)
    recorded = losses_and_norms(folder)
    assert min(blocks) > 0
    choose(monkeypatch, replay_bytes=0)
    np.testing.assert_allclose(recorded, losses_and_norms(folder), rtol=2e-4)


def test_joined_16_bit_rows_train_as_padded_ones_and_repeat_exactly(tmp_path, monkeypatch):
    folder = tiny.make_model(tmp_path, "llama", tokenizer=False, dtype="bfloat16")
    joined = losses_and_norms(folder, gradient_checkpointing=True)
    assert joined == losses_and_norms(folder, gradient_checkpointing=True)
    monkeypatch.setattr(cuda, "capability", lambda: 7)
    np.testing.assert_allclose(joined, losses_and_norms(folder), rtol=0.03)


def test_a_dry_run_finds_the_peak_and_a_limit_lowers_it(tmp_path):
    folder = tiny.make_model(tmp_path, "llama", tokenizer=False)
    gc.collect()
    mlx.synchronize()
    others = mlx.get_active_memory()
    estimate = run_method("sft", folder, 120, dry_run=True)[0].estimate.peak_memory - others
    whole = run_method("sft", folder, 120)
    assert estimate == pytest.approx(whole[0].peak_memory - others, rel=0.15)
    limit = others + round(0.6 * estimate)
    limited = run_method("sft", folder, 120, memory_limit=limit)
    assert limited[0].peak_memory <= limit
    assert_same_run(limited, whole)
