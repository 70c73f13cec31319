import json
import random
import threading

import numpy as np
import pytest

import pymlxc as mlx
from pymlxc.train.loop.folder import list_checkpoints
from support.runs import NextToken, logged, make_rows, make_trainer, weights

VALID = [make_rows(2, seed=seed) for seed in (7, 8, 9)]


def plain_loss(decoder):
    whole = NextToken(decoder).prepare([row for batch in VALID for row in batch], False)
    return decoder.loss_sum(whole.batch).item() / whole.weight


def cancelling(cancel, at_batch):
    """An objective that sets `cancel` in its `at_batch`th batch of validation."""

    class Cancels(NextToken):
        seen = 0

        def prepare(self, items, training):
            Cancels.seen += not training
            if Cancels.seen == at_batch:
                cancel.set()
            return super().prepare(items, training)

    return Cancels


def test_each_validation_is_an_event_from_step_0(model, tmp_path):
    seen = []

    def on_validation(event):
        seen.append((event.step, event.loss))

    settings = {"max_steps": 3, "eval_every": 2, "checkpoint_dir": tmp_path}
    trainer = make_trainer(model, valid=VALID, events=[on_validation], **settings)
    before = plain_loss(trainer.adapter.model)
    report = trainer.run().report
    assert [step for step, _ in seen] == [0, 2, 3]
    assert seen[0][1] == report.baseline.metrics["loss"] == pytest.approx(before, rel=1e-5)
    assert seen[-1][1] == pytest.approx(plain_loss(trainer.adapter.model), rel=1e-5)
    assert [each.step for each in report.validations] == [2, 3]
    lines = list(map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines()))
    assert [line["step"] for line in lines] == [1, 2, 2, 3, 3]
    assert [line.get("baseline_loss") for line in lines] == [seen[0][1], *[None] * 4]


@pytest.mark.cpu_only
def test_a_baseline_that_is_never_beaten_changes_nothing(model):
    class Noisy(NextToken):
        def prepare(self, items, training):
            micro = super().prepare(items, training)
            noise = random.random() + np.random.rand()
            if training:  # It climbs the loss, at a pace that the global generators set.
                micro.weight = -micro.weight - noise
            return micro

    def run(baseline):
        settings = {"keep_best": True, "patience": 2, "max_steps": 40, "learning_rate": 0.03}
        random.seed(0), np.random.seed(0)
        return make_trainer(
            model,
            VALID[0],
            valid=VALID,
            objective=Noisy,
            dropout=0.2,
            baseline=baseline,
            **settings,
        ).run()

    with_it, without = run(True), run(False)
    assert without.report.baseline is None and with_it.report.stopped_early
    assert with_it.report.baseline.metrics["loss"] < with_it.report.best.metrics["loss"]
    assert (with_it.step, with_it.report.best.step) == (without.step, without.report.best.step)
    np.testing.assert_array_equal(weights(with_it), weights(without))


def test_a_resume_keeps_the_baseline_unless_the_data_is_other(model, tmp_path):
    def run(steps, valid=VALID, **settings):
        events = {"validation": lambda event: seen.append(event.step)}
        settings |= {"max_steps": steps, "checkpoint_dir": tmp_path, "events": events}
        return make_trainer(model, valid=valid, **settings).run().report

    seen = []
    assert run(1).baseline == run(2, resume=True).baseline is not None
    assert seen == [0, 1, 2]
    with pytest.warns(UserWarning, match="validation data has changed"):
        assert run(3, VALID[:2], resume=True).baseline is None


def test_an_interrupted_baseline_ends_at_once_and_leaves_the_folder_usable(model, tmp_path):
    objective = cancelling(cancel := threading.Event(), 1)
    trainer = make_trainer(
        model, valid=VALID, objective=objective, cancel=cancel, checkpoint_dir=tmp_path
    )
    with pytest.raises(mlx.Cancelled):
        trainer.run()
    assert (objective.seen, trainer.step, trainer.report.baseline) == (1, 0, None)
    assert list_checkpoints(tmp_path) == []
    assert make_trainer(model, valid=VALID, checkpoint_dir=tmp_path).run().report.baseline


@pytest.mark.cpu_only
@pytest.mark.parametrize(("at_batch", "step"), [(4, 2), (10, 5)])
def test_an_interrupted_validation_is_made_by_the_resume(model, tmp_path, at_batch, step):
    settings = {"valid": VALID, "max_steps": 5, "eval_every": 2, "keep_best": True}
    whole = make_trainer(model, **settings).run()
    settings["checkpoint_dir"] = tmp_path
    objective = cancelling(cancel := threading.Event(), at_batch)
    with pytest.raises(mlx.Cancelled):
        make_trainer(model, objective=objective, cancel=cancel, **settings).run()
    assert objective.seen == at_batch
    assert list_checkpoints(tmp_path) == [tmp_path / f"step-{step:06d}"]
    resumed = make_trainer(model, resume=True, **settings).run()
    assert resumed.report.validations == whole.report.validations
    assert [line["step"] for line in logged(tmp_path, "validation")] == [2, 4, 5]
    np.testing.assert_array_equal(weights(resumed), weights(whole))
