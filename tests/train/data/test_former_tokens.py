"""A checkpoint of release 0.1.0 on rows that are read as before, but written differently."""

import hashlib
import warnings
from functools import partial

import pytest

import pymlxc as mlx
from pymlxc.train.data import feed, former
from pymlxc.train.data.dataset import open_data
from pymlxc.train.data.identity import TRAINING_DATA, former_samples, identify
from pymlxc.train.loop.objective import TrainingData
from support import tiny
from support.chats import FORGETFUL, TEMPLATES, chat, make_tokenizer

ROWS = [{"text": "the cat"}, chat("a", "b", "c", "d", system="be brief")]
LENGTH = "the schedule's length"


@pytest.mark.parametrize("name", [*TEMPLATES, "forgetful"])
def test_only_another_rendering_gives_a_note_and_a_new_schedule(name, tmp_path):
    reading, data = open_data(ROWS), TrainingData(list, {})
    tokenizer = make_tokenizer(tmp_path, TEMPLATES.get(name, FORGETFUL))
    identify(data, TRAINING_DATA, "new", partial(former_samples, reading, tokenizer))
    old = b"".join(former.hashed_form(former.former_sample(row, reading.config)) for row in ROWS)
    saved = {TRAINING_DATA: hashlib.sha256(old).hexdigest(), LENGTH: 2}
    current = data.identity | {LENGTH: 3}
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always")
        changes = data.migrations[0](saved, current)
    if name in ("moving_system", "longer_cue"):
        assert changes == current
        assert "1 of its rows" in str(notes[0].message) and "row 2" in str(notes[0].message)
    else:
        assert (changes, notes) == (data.identity, [])


@pytest.mark.parametrize(("before", "now", "left"), [(6, 2, 2), (2, 6, 5)])
def test_a_schedule_ends_with_the_run_if_epochs_change_length(
    before, now, left, tmp_path, monkeypatch
):
    def same_data(data, *_):
        data.migrations.append(lambda saved, current: {LENGTH: current[LENGTH]})

    def train(rows, stop_at, **more):
        def after_step(event):
            if event.process.step == stop_at:
                event.process.stop()

        config = mlx.SFTConfig(epochs=2, schedule="linear", checkpoint_dir=tmp_path / "run", **more)
        model = mlx.load_model(tmp_path / "model")
        return model.train_sft([[3, 4]] * rows, config, events={"batchEnd": after_step}).run

    tiny.make_model(tmp_path / "model")
    monkeypatch.setattr(feed, "identify", same_data)
    done = 5 if before > now else 3
    peak = train(before, done).history[0].learning_rate
    train(now, done + 1, resume=True)
    run = train(now, 0, resume=True)
    assert run.steps == done + left
    assert run.history[-1].learning_rate == pytest.approx(peak / run.steps)
