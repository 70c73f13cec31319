import json

import pytest

import pymlxc as mlx
from pymlxc.cli.main import main
from support import chats, tiny
from support.decoding import active_adapter

pytestmark = pytest.mark.filterwarnings("default")
SCORED = ["--metric", "exact_match", "--max-tokens", "4"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.make_model(tmp_path / "model")
    rows = [*chats.echo_chats(2), chats.chat("\x1b]0;title\x07", "\x1b[2J")]
    chats.write_jsonl(tmp_path / "rows.jsonl", rows)
    (tmp_path / "mine.py").write_text(
        "def size(context):\n    return len(context.sample.prompt)\nloss = size\n"
    )
    return tmp_path


def run(*flags):
    return main(["eval", "--model", "model", "--data", "rows.jsonl", "--quiet", *flags])


def figures(capsys, *flags):
    assert run("--json", *flags) == 0
    return json.loads(capsys.readouterr().out)


def test_metrics_and_the_base_only_add_figures(capsys, folder):
    active_adapter(mlx.load_model("model")).save("adapter")
    base, tuned = figures(capsys), figures(capsys, "--adapter", "adapter")
    more = ["--metric", "mine.py:size", "--compare-base", "--predictions", "p", "--report", "r"]
    full = figures(capsys, "--adapter", "adapter", *SCORED, *more)
    assert {**full, **tuned, "seconds": 0} == {**full, "seconds": 0}
    assert full["base_loss"] == base["loss"] != full["loss"]
    assert (full["size"], full["base_size"], full["base_exact_match"]) == (7, 7, 0)
    assert len((folder / "p").read_text().splitlines()) == full["scored"] == 3
    assert json.loads((folder / "r").read_text())["base"]["answers"]["scores"]["size"] == 7


def test_wrong_answers_are_shown_without_their_control_characters(capsys):
    assert run(*SCORED) == 0
    out = capsys.readouterr().out
    assert "3 of 3 answers scored below 1 on exact_match" in out
    assert r"reference  \x1b[2J" in out and out.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--predictions", "p"], "--predictions needs --metric"),
        (["--compare-base"], "needs --adapter"),
        (["--metric", "mine.py:sise"], "has no function 'sise'; it has size"),
        (["--metric", "mine.py:loss"], "the name of another figure"),
        ([*SCORED, "--predictions", "rows.jsonl"], "would overwrite rows.jsonl"),
        ([*SCORED, "--predictions", "model/config.json"], "would overwrite"),
        ([*SCORED, "--predictions", "model"], "is a folder"),
        ([*SCORED, "--predictions", "p", "--report", "./p"], "both name"),
    ],
)
def test_bad_flags_get_one_line(capsys, flags, message):
    assert run(*flags) == 2
    output = capsys.readouterr()
    assert (output.out, output.err.count("\n")) == ("", 1) and message in output.err


def test_predictions_that_serve_as_the_data_are_not_replaced(capsys):
    assert run(*SCORED, "--predictions", "p.jsonl") == 0
    again = ["--data", "p.jsonl", "--columns", "response=reference", "--predictions", "p.jsonl"]
    assert main(["eval", "--model", "model", *SCORED, *again]) == 2
    assert "which is the data" in capsys.readouterr().err


def test_prompts_alone_get_a_score_and_no_loss(capsys, folder):
    chats.write_jsonl(folder / "rows.jsonl", [{"prompt": "abc"}, {"prompt": "a"}])
    active_adapter(mlx.load_model("model")).save("adapter")
    flags = ["--adapter", "adapter", "--compare-base", "--as-chat", "--report", "r"]
    found = figures(capsys, "--metric", "mine.py:size", "--max-tokens", "2", *flags)
    assert found["size"] == found["base_size"] == 2 and not {"loss", "base_loss"} & set(found)


def test_a_metric_file_may_be_upper_case_but_may_not_exit(capsys, folder):
    (folder / "mine.py").rename(folder / "OTHER.PY")
    assert figures(capsys, "--metric", "OTHER.PY:size", "--max-tokens", "1")["size"] == 7
    (folder / "script.py").write_text("raise SystemExit(0)")
    assert run("--metric", "script.py:size") == 2
    assert "script.py failed to load" in capsys.readouterr().err
