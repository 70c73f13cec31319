"""Distillation between two tiny models."""

import json

import numpy as np
import pytest

import pymlxc as mlx
from pymlxc.core import kernels
from pymlxc.models.decoder import Decoder
from support import tiny
from support.chats import echo_chats

ROWS, HELD_OUT = echo_chats(8), echo_chats(4, start=100)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model, and under `tuned` an adapter that makes it a teacher."""
    folder = tiny.make_model(tmp_path_factory.mktemp("model"))
    settings = {"batch_size": 4, "learning_rate": 1e-2, "epochs": 3}
    mlx.load_model(folder).train_sft(ROWS, save_path=folder / "tuned", **settings)
    return folder


def distil(folder, teacher=None, student=None, rows=ROWS, **settings):
    teacher = teacher or mlx.load_model(folder, adapter_path=folder / "tuned")
    runner = mlx.new_model_distill_runner(teacher, student or mlx.load_model(folder))
    settings = {"batch": mlx.DatasetBatchConfig(4), "learning_rate": 1e-2, **settings}
    return mlx.run_distillation(runner, rows, **settings)


@pytest.mark.parametrize("settings", [{}, {"teacher_top_k": 64, "temperature": 2.0}])
def test_the_student_halves_its_held_out_divergence(folder, settings):
    result = distil(folder, valid=HELD_OUT, epochs=5, **settings)
    assert result.valid_after.kl < result.valid_before.kl / 2


@pytest.mark.parametrize("top_k", [0, 5])
def test_a_teacher_equal_to_the_student_teaches_nothing(folder, top_k):
    result = distil(folder, mlx.load_model(folder), max_steps=1, teacher_top_k=top_k)
    assert result.losses[0].kl == pytest.approx(0, abs=1e-6)
    assert result.run.history[0].grad_norm < 1e-4


def logits_of(model, ids, vocab):
    tokens = mlx.from_numpy(np.array([ids[:-1]], np.int32))
    return mlx.training_model(model).forward(tokens).numpy()[..., :vocab]


@pytest.mark.parametrize("heads", [(320, 296), (296, 320)])
@pytest.mark.parametrize("length", [7, 8, 9, 24])
def test_padded_heads_are_compared_on_the_shared_ids(tmp_path, monkeypatch, heads, length):
    choices = kernels.choices()._replace(teacher_logits=8 * tiny.VOCAB_SIZE)
    monkeypatch.setattr(kernels, "choices", lambda: choices)
    teacher, student = (
        mlx.load_model(tiny.make_model(tmp_path / str(size), seed=size, vocab_size=size))
        for size in heads
    )
    ids = list(range(10, 11 + length))
    config = mlx.DistillConfig(temperature=2.0)
    pair = (logits_of(model, ids, tiny.VOCAB_SIZE) for model in (teacher, student))
    expected = mlx.distillation_batch_loss(*pair, None, config)
    (loss,) = distil(None, teacher, student, [ids], temperature=2.0).losses
    assert (loss.kl, loss.value) == pytest.approx((expected.kl, 4 * expected.kl), abs=1e-5)
    assert loss.soft_cross_entropy == pytest.approx(expected.soft_cross_entropy, abs=1e-5)


def test_different_token_maps_are_refused(folder, tmp_path):
    path = tiny.make_model(tmp_path) / "tokenizer.json"
    content = json.loads(path.read_text())
    vocab = content["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    path.write_text(json.dumps(content))
    with pytest.raises(ValueError, match="different token maps: 'a' is"):
        distil(folder, mlx.load_model(tmp_path))


def test_hard_labels_alone_are_supervised_fine_tuning(folder):
    supervised = mlx.load_model(folder).train_sft(ROWS, batch_size=4, learning_rate=1e-2)
    distilled = distil(folder, hard_label_weight=1.0, temperature=3.0)
    assert [loss.value for loss in distilled.losses] == pytest.approx(supervised.losses, abs=1e-4)


def test_the_cache_spares_the_teacher_within_its_bound_and_changes_nothing(folder, monkeypatch):
    asked = []
    hidden_states = Decoder.hidden_states

    def counting(decoder, *arguments):
        asked.append(decoder.info().adapter.name == "tuned")
        return hidden_states(decoder, *arguments)

    monkeypatch.setattr(Decoder, "hidden_states", counting)
    rows = [list(range(start, start + 11)) for start in range(8)]
    row_bytes = 10 * (5 + 4) * 4  # ten positions of five log-probabilities and four ids
    losses = []
    for size, hits in [(8 * row_bytes, 8), (3 * row_bytes + 1, 3), (0, 0)]:
        asked.clear()
        result = distil(folder, rows=rows, epochs=2, teacher_top_k=4, teacher_cache_bytes=size)
        assert result.metrics.teacher_cache_hits == hits
        assert result.metrics.teacher_cache_misses == sum(asked) == 16 - hits
        losses.append([loss.value for loss in result.losses])
    assert losses[1] == pytest.approx(losses[0]) and losses[2] == pytest.approx(losses[0])


@pytest.mark.cpu_only
def test_a_resume_is_exact_although_the_cache_starts_empty(folder, tmp_path):
    whole = distil(folder, max_steps=5)
    distil(folder, max_steps=3, checkpoint_dir=tmp_path)
    resumed = distil(folder, max_steps=5, checkpoint_dir=tmp_path, resume=True)
    assert (resumed.resumed_from.step, resumed.losses) == (3, whole.losses[3:])
    assert resumed.metrics.kl == whole.metrics.kl
    pairs = zip(*(run.adapter.all_trainable_params() for run in (whole, resumed)), strict=True)
    assert all(np.array_equal(a.numpy(), b.numpy()) for a, b in pairs)
    with pytest.raises(ValueError, match="the teacher"):
        distil(folder, mlx.load_model(folder), max_steps=6, checkpoint_dir=tmp_path, resume=True)


def test_the_model_runner_takes_checkpoint_and_evaluation_callbacks(folder, tmp_path):
    runner = mlx.new_model_distill_runner(mlx.load_model(folder), mlx.load_model(folder))
    runner.save_checkpoint = lambda context: (tmp_path / context.path / "mine.txt").touch()
    runner.evaluate = lambda context: mlx.DistillEvalResult(name=str(context.metrics.samples))
    cadence = {"checkpoint_every": 2, "eval_every": 2}
    result = mlx.run_distillation(runner, ROWS, max_samples=3, checkpoint_dir=tmp_path, **cadence)
    assert (tmp_path / "step-000002" / "mine.txt").exists()
    assert [(item.step, item.name) for item in result.evaluations] == [(2, "2")]
    assert mlx.load_distill_checkpoint_metadata(result.checkpoints[0]).step == 2
    runner.apply_loss = print
    with pytest.raises(ValueError, match="cannot use apply_loss"):
        mlx.run_distillation(runner, ROWS)


def test_one_model_cannot_be_its_own_teacher(folder):
    model = mlx.load_model(folder)
    with pytest.raises(ValueError, match="load the model twice"):
        mlx.new_model_distill_runner(model, model)
