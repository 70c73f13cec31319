"""A small model whose activations outweigh it, and control over the memory that a run sees."""

import gc

import numpy as np
import pytest

import pymlxc as mlx
from pymlxc.common.host_memory import HostRoom
from pymlxc.train.loop.sizing import room
from support import tiny
from support.methods import pairs

MB = 10**6


def rows(*lengths, prompt=0.5):
    rng = np.random.default_rng(0)
    return [
        {
            "input_ids": rng.integers(3, tiny.VOCAB_SIZE, length).tolist(),
            "loss_mask": (np.arange(length) >= max(prompt * length, 1)).astype(int).tolist(),
        }
        for length in lengths
    ]


def last_token(context):
    return context.rollout.token_ids[-1] / 100


def run_method(name, folder, scale=1, **settings):
    """The report of a short run, and what the model then predicts. `scale` lengthens the rows."""
    model = mlx.load_model(folder)
    settings = {"batch_size": 4, "learning_rate": 1e-3} | settings
    texts = rows(*(scale * length for length in (9, 4, 12, 7, 5)))
    judged = [{key: ids * scale for key, ids in row.items()} for row in pairs(5)]
    gc.collect(2 if scale > 3 else 0)  # Only runs on long rows have their peaks compared.
    mlx.reset_peak_memory()
    if name == "sft":
        result = mlx.train_sft(model, texts, valid=texts[:2], **settings)
    elif name == "distill":
        runner = mlx.new_model_distill_runner(mlx.load_model(folder), model)
        result = mlx.run_distillation(runner, texts, hard_label_weight=0.5, **settings)
    elif name == "grpo":
        prompts = [{"input_ids": row["input_ids"]} for row in texts]
        settings |= {"reward_funcs": [last_token], "group_size": 3, "max_tokens": 3}
        result = mlx.train_grpo(model, prompts, kl_coefficient=0.1, **settings)
    else:
        train = mlx.train_kto if name == "kto" else mlx.train_dpo
        result = train(model, judged, valid=judged[:2], **settings)
    return result.run, model.internal().forward(mlx.array([[5, 6, 7]])).numpy()


def assert_same_run(found, expected):
    (report, logits), (whole, wanted) = found, expected
    assert (report.samples, report.tokens) == (whole.samples, whole.tokens)
    for step, other in zip(report.history, whole.history, strict=True):
        figures = [{"loss": s.loss, "norm": s.grad_norm, **s.metrics} for s in (step, other)]
        if step.step == 1:  # The rewards are all 0 then, so rounding decides which is the higher.
            figures = [each | {"rewards/accuracies": 0} for each in figures]
        assert figures[0] == pytest.approx(figures[1], rel=2e-3, abs=1e-4, nan_ok=True), figures
    for own, other in zip(report.validations, whole.validations, strict=True):
        assert own.metrics == pytest.approx(other.metrics, rel=2e-3, abs=1e-4)
    np.testing.assert_allclose(logits, wanted, atol=2e-4)


def count_arrays_only(monkeypatch, available=2**40):
    """The process holds nothing but arrays, which may take `available` more than they do now."""
    gc.collect()
    mlx.clear_cache()
    total = mlx.get_active_memory() + available

    def left():
        free = total - mlx.get_active_memory() - mlx.get_cache_memory()
        return HostRoom(free, free)

    monkeypatch.setattr(room, "_GROWTH", 0)
    monkeypatch.setattr(room, "resident_memory", lambda: 0)
    monkeypatch.setattr(room, "host_room", left)


def record_peaks(monkeypatch):
    """A list that gets the peak whenever it is reset, so that none is missed."""
    peaks, reset = [], mlx.core.reset_peak_memory
    monkeypatch.setattr(
        mlx.core, "reset_peak_memory", lambda: peaks.append(mlx.get_peak_memory()) or reset()
    )
    reset()
    return peaks
