"""Trackers that misbehave. tests/peers reads back what the real ones record."""

import json
import sys
import threading

import numpy as np
import pytest

import pymlxc as mlx
from pymlxc.train.loop import reporting
from pymlxc.train.loop.trackers import courier
from pymlxc.train.loop.trackers.event_files import EventFiles
from support.runs import make_trainer, weights

FAKE_WANDB = """
import json, sys, time, types

def note(**what):
    with open({log!r}, "a") as stream:
        print(json.dumps(what), file=stream)

def init(mode=None, **request):
    print("noise")
    {init}
    note(mode=mode, **request)
    return types.SimpleNamespace(
        disabled=False, offline=bool(mode), dir="kept/files", url="https://example.com/run",
        define_metric=lambda *_, **__: None, log=lambda figures: {log_call}, finish=note,
    )
"""


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    """Installs a stand-in for W&B, and returns a reader of what it was given."""
    for name in ("PROJECT", "NAME", "RUN_ID", "DIR", "ENTITY"):
        monkeypatch.delenv(f"WANDB_{name}", raising=False)
    monkeypatch.delitem(sys.modules, "wandb", raising=False)
    log = tmp_path / "given.jsonl"

    def install(init="", log_call="note(**figures)"):
        code = FAKE_WANDB.format(log=str(log), init=init, log_call=log_call)
        (tmp_path / "wandb.py").write_text(code)
        monkeypatch.syspath_prepend(tmp_path)
        return lambda: list(map(json.loads, log.read_text().splitlines()))

    return install


def test_a_login_prompt_gets_no_answer_and_the_run_is_kept_offline(model, wandb, tmp_path):
    given = wandb("if not (mode or sys.stdin.isatty()): raise ValueError('No API key')")
    with pytest.warns(RuntimeWarning, match="No API key.*offline.*wandb sync kept") as caught:
        trainer = make_trainer(model, report_to="wandb", checkpoint_dir=tmp_path / "first").run()
    start, *steps, end = given()
    assert len(caught) == 1 and end == {"exit_code": 0}
    assert (start["mode"], start["project"], start["name"]) == ("offline", "pymlxc", "first")
    assert [step["train/loss"] for step in steps] == [s.loss for s in trainer.report.history]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"log_call": "1 / 0"}, r"wandb failed \(division by zero\)"),
        ({"init": "import os; os._exit(1)"}, "its process has ended"),
        ({"init": "time.sleep(600)"}, "wandb did not finish in time"),
    ],
)
def test_a_tracker_that_fails_or_hangs_is_one_warning(model, wandb, monkeypatch, fault, message):
    wandb(**fault)
    if "time" in message:
        monkeypatch.setattr(reporting, "_CLOSING_SECONDS", 0.2)
    with pytest.warns(RuntimeWarning, match=message) as caught:
        trainer = make_trainer(model, report_to="wandb").run()
    assert len(caught) == 1
    np.testing.assert_allclose(weights(trainer), weights(make_trainer(model).run()), atol=1e-6)


def test_a_hang_is_reported_during_the_run_and_a_recovery_loses_nothing(
    model, tmp_path, monkeypatch
):
    freed, steps = threading.Event(), []
    monkeypatch.setattr(courier, "_SILENT_SECONDS", 0)
    monkeypatch.setattr(EventFiles, "start", lambda self, run: freed.wait(60))
    monkeypatch.setattr(EventFiles, "write", lambda self, points: steps.extend(dict(points)))
    monkeypatch.setattr(EventFiles, "finish", lambda self, failed: None)
    settings = {"report_to": "tensorboard", "checkpoint_dir": tmp_path}
    with pytest.warns(RuntimeWarning, match="tensorboard has not answered") as caught:
        make_trainer(model, events={"end": freed.set}, **settings).run()
    assert len(caught) == 1 and steps == [1, 2, 3, 4]


def test_one_tracker_goes_on_when_the_other_cannot_write(model, wandb, tmp_path):
    given = wandb()
    (tmp_path / "tensorboard").touch()
    with pytest.warns(RuntimeWarning, match="tensorboard failed .*File exists"):
        make_trainer(model, report_to="tensorboard,wandb", checkpoint_dir=tmp_path).run()
    assert [each.get("train/step") for each in given()] == [None, 1, 2, 3, 4, None]


def test_a_run_that_raises_is_marked_as_failed(model, wandb):
    given = wandb()
    with pytest.raises(ZeroDivisionError):
        make_trainer(model, report_to="wandb", events={"batchEnd": lambda: 1 / 0}).run()
    assert given()[-1] == {"exit_code": 1}


def test_a_runner_of_callbacks_reports_too(wandb):
    def rollout(request):
        return [mlx.GRPORollout(token_ids=[1] * n) for n in range(1, request.group_size + 1)]

    given = wandb()
    rewards = [lambda context: len(context.rollout.token_ids)]
    config = mlx.GRPOConfig(reward_funcs=rewards, group_size=2, report_to=["wandb"], run_name="a")
    mlx.run_grpo_reasoning_training(mlx.GRPORunner(rollout=rollout), [{"prompt": "hi"}], config)
    start, step, _ = given()
    assert (start["name"], start["config"]["group_size"], step["train/reward"]) == ("a", 2, 1.5)
