"""train, eval and distill, end to end on a tiny model."""

import json
import math
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from pymlxc.cli.main import main
from support.chats import echo_chats
from support.fixtures import workspace  # noqa: F401
from support.runs import finish, ring

TRAIN = "train --model model --data train.jsonl --out out --lr 1e-2"
EVAL = "eval --model model --data valid.jsonl"
DISTILL = "distill --teacher model --model model --data train.jsonl --out student --lr 1e-2"
pytestmark = pytest.mark.usefixtures("workspace")


@pytest.fixture
def run(capsys):
    def run(command):
        code = main([*command.split(), "--json"])
        out, run.err = capsys.readouterr()
        assert code == 0, run.err
        return json.loads(out)

    return run


def test_train_then_eval_then_distill(run):
    base = run(f"{EVAL} --report report.json")
    assert base["perplexity"] == pytest.approx(math.exp(base["loss"]))
    assert json.loads(Path("report.json").read_text())["metrics"]["tokens"] == base["tokens"]

    trained = run(f"{TRAIN} --valid valid.jsonl --steps 8 --rank 4 --targets q_proj,up_proj")
    assert "tok/s" in run.err
    assert (trained["steps"], trained["epochs"], trained["samples"]) == (8, 2 + 2 / 3, 32)
    assert trained["data_samples"] == 12
    assert trained["tokens_per_second"] == pytest.approx(trained["tokens"] / trained["seconds"])
    log = [json.loads(line) for line in Path("out/metrics.jsonl").read_text().splitlines()]
    assert log[7]["loss"] == trained["loss"] and Path("out/loss.svg").exists()
    config = json.loads(Path("out/adapter_config.json").read_text())
    assert (config["rank"], config["lora_layers"]) == (4, ["mlp.up_proj", "self_attn.q_proj"])

    tuned = run("eval --model model --adapter out --data . --quiet")
    assert run.err == ""
    assert tuned["loss"] == pytest.approx(trained["valid_loss"], abs=1e-4)
    assert tuned["loss"] < base["loss"] - 1

    student = run(f"{DISTILL} --teacher-adapter out --valid valid.jsonl --epochs 2 --top-k 50")
    assert student["valid_kl"] < student["valid_kl_before"]
    assert (student["teacher_cache_hits"], student["teacher_cache_misses"]) == (12, 12)


def test_training_can_go_on_from_an_adapter(run):
    run(f"{TRAIN} --steps 3")
    loss = run("eval --model model --adapter out --data train.jsonl")["loss"]
    more = run(f"{TRAIN} --out more --adapter out --steps 1 --batch-size 12")
    assert more["loss"] == pytest.approx(loss, abs=1e-4)


def test_a_table_of_pairs_can_be_trained_as_chats(run):
    pairs = [[turn["content"] for turn in row["messages"]] for row in echo_chats(4, start=100)]
    Path("a.csv").write_text("Prompt;Response\n" + "\n".join(map(";".join, pairs)), "utf-16")
    assert run("eval --model model --data a.csv --as-chat")["loss"] == pytest.approx(
        run(EVAL)["loss"]
    )
    run(f"{TRAIN} --data a.csv")
    assert "pass --as-chat" in run.err


def test_files_are_joined_and_a_share_is_held_out(run):
    values = run(f"{TRAIN} --data valid.jsonl --valid 0.25 --steps 1")
    assert values["data_samples"] == 12 and values["valid_loss"] > 0


def test_data_shows_the_trained_tokens(run):
    Path("a.csv").write_text("ask,sql\nthe cat, is near\n")
    values = run("data --model model --data a.csv --columns prompt=ask,response=sql --no-eos")
    assert values["shown"][0]["text"].endswith("the cat« is near»")
    assert (values["samples"], values["lengths"]["max"]) == (1, values["tokens"])


def test_rows_that_do_not_fit_are_counted_and_named(run):
    values = run(f"{TRAIN} --max-seq-len 19")
    assert values["left_out"] > 0 and values["truncated"] > 0
    assert f"warning: {values['left_out']} of 12 samples left out" in run.err
    assert "train.jsonl, line" in run.err


def launch(command, variables=None):
    home = str(Path(sys.modules["pymlxc"].__file__).parents[1])
    return subprocess.Popen(
        [sys.executable, "-m", "pymlxc", *command.split()],
        env={**os.environ, "PYTHONPATH": home, **(variables or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def snapshot():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{TRAIN} --data missing.jsonl", "missing.jsonl: No such file"),
        (f"{TRAIN} --valid broken.jsonl", "broken.jsonl, line 2: not valid JSON"),
        (f"{TRAIN} --data model", "holds no train.jsonl"),
        (f"{TRAIN} --model .", "holds no model"),
        (f"{TRAIN} --model ./missing", "missing"),
        (f"{TRAIN} --out train.jsonl", "is a file"),
        (f"{TRAIN} --out train.jsonl/out", "train.jsonl/out"),
        (f"{TRAIN} --out model", "already holds"),
        (f"{TRAIN} --targets q_prj", "'q_prj' matches no layer"),
        (f"{TRAIN} --resume", "holds no run"),
        (f"{TRAIN} --keep-best", "validation data"),
        (f"{TRAIN} --eval-every 2", "--eval-every needs validation data"),
        (f"{TRAIN} --out=", "expected a path"),
        (f"{EVAL} --report valid.jsonl", "not an earlier report"),
        (f"{EVAL} --report model/config.json", "not an earlier report"),
        (f"{EVAL} --report model/model.safetensors", "not an earlier report"),
        (f"{EVAL} --report model", "is a folder"),
        (f"{TRAIN} --max-seq-len 4", "no sample has a token in the loss"),
        (f"{TRAIN} --adapter model --rank 4", "do not apply"),
        (f"{EVAL} --adapter missing", "missing"),
        (f"{EVAL} --report train.jsonl/report.json", "is a file"),
        (f"{DISTILL} --teacher-adapter missing", "missing"),
    ],
)
def test_bad_input_gives_one_line_and_touches_nothing(command, message, capsys):
    Path("broken.jsonl").write_text('{"text": "a"}\n{"text": }\n')
    before = snapshot()
    assert main(command.split()) == 2
    out, err = capsys.readouterr()
    assert out == "" and err.count("\n") == 1 and message in err
    assert snapshot() == before


def test_a_report_replaces_an_earlier_one_but_no_pipe_or_link(run):
    Path("report.json").touch()
    for rows in (1, 2):
        run(f"{EVAL} --max-samples {rows} --report report.json")
        assert json.loads(Path("report.json").read_text())["metrics"]["samples"] == rows
    os.mkfifo("pipe")
    Path("link").symlink_to("report.json")
    assert [main([*EVAL.split(), "--report", name]) for name in ("pipe", "link")] == [2, 2]
    assert Path("pipe").is_fifo() and Path("link").is_symlink()


def test_a_missing_extra_gives_its_install_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    assert main(EVAL.split()) == 2
    err = capsys.readouterr().err
    assert err.count("\n") == 1 and "pymlxc[llm]" in err


def test_a_finished_run_is_not_overwritten(run, capsys):
    run(f"{TRAIN} --steps 1")
    before = snapshot()
    assert main(TRAIN.split()) == 2
    assert "already holds a run" in capsys.readouterr().err and snapshot() == before


@pytest.mark.cpu_only
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_the_resumed_run_equals_an_unbroken_one(run, number):
    with launch(f"{TRAIN} --steps 100000 --quiet") as process:
        log = Path("out/metrics.jsonl")
        while process.poll() is None and not (log.exists() and log.stat().st_size):
            time.sleep(0.01)
        process.send_signal(number)
        err = process.communicate()[1]
    assert process.returncode == 128 + number and "add --resume" in err
    steps = len(log.read_text().splitlines()) + 2
    run(f"{TRAIN} --steps {steps} --resume")
    run(f"{TRAIN} --steps {steps} --out whole")
    resumed, whole = (Path(name, "adapter.safetensors").read_bytes() for name in ("out", "whole"))
    assert resumed == whole


@pytest.mark.cpu_only
def test_of_two_ranks_only_the_first_prints_the_result():
    ranks = [launch(f"{TRAIN} --steps 1 --json", variables) for variables in ring(".")]
    (first, _), (second, _) = finish(*ranks)
    assert [rank.returncode for rank in ranks] == [0, 0]
    assert json.loads(first)["steps"] == 1 and second == ""
