import io
import re
import sys
import time
from statistics import fmean
from types import SimpleNamespace

import pytest

from pymlxc.common import progress
from pymlxc.train.loop import display
from pymlxc.train.loop.report import StepRecord
from support.runs import NextToken, make_rows, make_trainer

VALID = [make_rows(2, seed=seed) for seed in (7, 8)]


@pytest.fixture
def clock(monkeypatch):
    """A clock that only the test moves."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    monkeypatch.setattr(display, "time", clock)
    return clock


def figure(line, name):
    return re.search(rf"\b{name}=(\S+)", line)[1]


def test_a_pipe_gets_plain_lines_in_the_order_of_events(model, capsys, clock):
    def tick(event):
        clock.now += 4

    settings = {"max_steps": 5, "eval_every": 4, "events": {"batchStart": tick}}
    report = make_trainer(model, valid=VALID, progress=True, **settings).run().report
    out, err = capsys.readouterr()
    assert out == "" and "\r" not in err and "\x1b" not in err
    lines = err.splitlines()
    assert [re.match(r"\D+\d+", line)[0] for line in lines] == [
        "validation at step 0",
        "train: step 1",
        "train: step 4",
        "validation at step 4",
        "train: step 5",
        "validation at step 5",
    ]
    assert figure(lines[0], "loss") == f"{report.baseline.metrics['loss']:.4g}"
    assert figure(lines[2], "loss") == f"{fmean(step.loss for step in report.history[1:4]):.4g}"
    assert (figure(lines[2], "lr"), figure(lines[2], "elapsed")) == ("0.01", "00:16")


def test_a_resume_and_an_early_end_are_announced(model, tmp_path, capsys):
    settings = {"valid": VALID, "patience": 1, "eval_every": 1, "checkpoint_dir": tmp_path}
    settings |= {"keep_best": True, "checkpoint_every": 2}
    settings["learning_rate"] = 1e-30  # so that no validation beats the first
    make_trainer(model, max_steps=1, **settings).run()
    make_trainer(model, max_steps=9, resume=True, progress=True, **settings).run()
    lines = capsys.readouterr().err.splitlines()
    assert lines[0] == "resuming after step 1 of 9"
    assert lines[-3].startswith("patience has run") and lines[-2] == f"saved {tmp_path}/step-000002"
    assert lines[-1] == "keeping the weights of step 1, which validated best"


def test_the_time_left_counts_validations_but_not_a_slow_first_step(capsys, clock):
    shown = display.RunDisplay(True, ["loss"], on_gpu=False)
    with shown.opened(0, 10, lambda: False):
        with shown.validating(1) as advance:
            advance()
            clock.now += 30
        for step, seconds in enumerate([200, 10, 14], 1):
            clock.now += seconds
            shown.end_step(StepRecord(step, 1, 1, 1, 1, False, 1, 600, seconds, {}), 10 - step, 2)
    last = capsys.readouterr().err.splitlines()[-1]
    assert (figure(last, "left"), figure(last, "tok/s")) == ("02:24", "50")  # 7 * 12 + 2 * 30


def test_lines_thin_out_to_one_a_minute(capsys, clock):
    with progress.progress_bar(7200, "work") as bar:
        for _ in range(7200):
            clock.now += 1
            bar.update()
    done = [int(count) for count in re.findall(r"(\d+)/7200", capsys.readouterr().err)]
    assert done[:2] == [10, 20] and done[-2] - done[-3] == 60 and done[-1] == 7200


def test_a_slow_first_step_is_explained_while_it_runs(model, monkeypatch):
    monkeypatch.setattr(display, "_SLOW_SECONDS", 0)
    monkeypatch.setattr(display, "_POLL_SECONDS", 0.001)
    monkeypatch.setattr(sys, "stderr", err := io.StringIO())

    class Waits(NextToken):
        def prepare(self, items, training):
            deadline = time.monotonic() + 20
            while not err.getvalue() and time.monotonic() < deadline:
                time.sleep(0.001)
            return super().prepare(items, training)

    make_trainer(model, objective=Waits, progress=True).run()
    assert err.getvalue().startswith("the first step is still running")
    assert err.getvalue().count("still running") == 1


def test_a_terminal_gets_a_bar_for_validation_and_whole_lines_above_the_bars(model, monkeypatch):
    err = io.StringIO()
    err.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", err)
    monkeypatch.setattr(sys, "stdout", err)
    monkeypatch.setenv("TERM", "xterm")
    events = {"batchEnd": lambda event: print("after", event.step)}
    make_trainer(model, valid=VALID, max_steps=2, progress=True, events=events).run()
    assert re.findall(r" \rafter (\d)\n", err.getvalue()) == ["0", "1"]
    assert sys.stdout is sys.stderr is err
    assert "\rvalidate 0/2 |" in err.getvalue() and "\rtrain 2/2 |" in err.getvalue()
    assert re.findall(r"\rvalidation at step (\d): loss=[\d.]+\n", err.getvalue()) == ["0", "2"]
