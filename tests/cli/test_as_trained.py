"""After a run, its record says how the model is to be asked."""

import json
import shutil

import pytest

import pymlxc as mlx
from pymlxc.cli.main import main
from pymlxc.packs.layout import RUN_FILE
from support import chats, tiny

pytestmark = pytest.mark.filterwarnings("default")
FORM = ["--as-chat", "--columns", "prompt=q,response=sql"]
OWN = [{"q": f"say {n}", "sql": "ab"[n % 2]} for n in range(4)]
PAIRS = [{"prompt": row["q"], "response": row["sql"]} for row in OWN]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    tiny.make_model(folder / "model")
    chats.write_jsonl(folder / "own.jsonl", OWN)
    chats.write_jsonl(folder / "pairs.jsonl", PAIRS)
    chats.write_jsonl(folder / "chats.jsonl", [chats.chat(*row.values()) for row in OWN])
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        train = ["train", "--model", "model", "--steps", "2", "--lr", "0.02", "--save-every", "1"]
        assert main([*train, "--data", "own.jsonl", *FORM, "--out", "run"]) == 0
        assert main([*train, "--data", "pairs.jsonl", "--out", "plain"]) == 0
    return folder


@pytest.fixture
def run(trained, monkeypatch, capsys):
    monkeypatch.chdir(trained)

    def run(*words):
        capsys.readouterr()
        assert main([*map(str, words), "--json"]) == 0
        output = capsys.readouterr()
        return json.loads(output.out), output.err

    return run


@pytest.fixture
def loss(run):
    """That of the rows as chats, for which no record is needed."""
    return run("eval", "--adapter", "run", "--data", "chats.jsonl")[0]["loss"]


@pytest.mark.parametrize(
    ("flags", "taken"),
    [
        ("--adapter run --data own.jsonl", " ".join(FORM)),
        ("--adapter run/step-000002 --data pairs.jsonl", "--as-chat"),
        ("--adapter run --data own.jsonl --as-chat", " ".join(FORM[1:])),
        ("--model model --adapter run --data pairs.jsonl --compare-base", "--as-chat"),
        ("--model model --adapter run --data own.jsonl", " ".join(FORM)),  # was an error
    ],
)
def test_eval_reads_rows_as_the_run_did_and_says_so(run, loss, flags, taken):
    found, err = run("eval", *flags.split())
    assert found["loss"] == loss and f"read with {taken}, as" in err


def test_a_released_command_line_keeps_its_result_and_warns(run, loss):
    found, err = run("eval", "--model", "model", "--adapter", "run", "--data", "pairs.jsonl")
    plain, quiet = run("eval", "--adapter", "run", "--data", "pairs.jsonl", "--no-as-chat")
    assert found["loss"] == plain["loss"] != loss
    assert "run was trained with --as-chat;" in err and "was trained" not in quiet


def test_rows_may_have_only_some_of_the_columns(run, loss, tmp_path, capsys):
    words = ["eval", "--adapter", "run", "--data", str(data := tmp_path / "rows.jsonl")]
    chats.write_jsonl(data, [{"q": row["q"], "response": row["sql"]} for row in OWN])
    assert run(*words)[0]["loss"] == loss
    chats.write_jsonl(data, [{"sql": "a"}])
    assert main(words) == 2 and f"trained with --columns {FORM[2]}" in capsys.readouterr().err


@pytest.mark.parametrize("scope", ["--no-eos", "--train-on all"])
def test_eval_says_when_the_run_had_other_targets(run, scope, tmp_path):
    rows = ["--data", "pairs.jsonl"]
    run("train", "--model", "model", *rows, "--steps", 1, *scope.split(), "--out", tmp_path / "out")
    words = ["eval", "--adapter", tmp_path / "out", *rows]
    assert f"was trained with {scope}," in run(*words)[1]
    assert ("was trained" in run(*words, "--no-eos")[1]) == (scope != "--no-eos")


def test_rows_that_need_nothing_get_no_note(run):
    assert "was trained" not in run("eval", "--adapter", "run", "--data", "chats.jsonl")[1]


@pytest.mark.parametrize("command", ["fuse", "gguf"])
def test_a_check_reads_rows_as_the_run_did(run, loss, command, tmp_path):
    found, _ = run(command, "--adapter", "run", "--out", tmp_path / "out", "--check", "own.jsonl")
    assert found["adapter_loss"] == pytest.approx(loss, rel=1e-5)


def test_the_library_does_the_same(run, loss):
    model = mlx.load_model(adapter_path="run")
    assert mlx.run_model_eval(model, OWN, compare_base=True).metrics.loss == pytest.approx(loss)
    with pytest.warns(mlx.DataWarning) as caught:
        assert mlx.run_model_eval(model, PAIRS).metrics.loss != pytest.approx(loss)
    assert "was trained with --as-chat" in str(caught[0].message)


def test_a_broken_record_stops_nothing(run, loss, tmp_path):
    shutil.copytree("run", tmp_path / "run")
    (tmp_path / "run" / "pymlxc_run.json").write_text("{")
    found, err = run("eval", "--adapter", tmp_path / "run", "--data", "chats.jsonl")
    assert found["loss"] == loss and "cannot tell how" in err


def test_a_chat_template_around_a_plain_prompt_is_told_of(run, monkeypatch, tmp_path):
    def warns(*words):
        return "trained on plain prompts" in run(*words)[1]

    ask = ["generate", "--prompt", "say 1", "--max-tokens", "1", "--adapter"]
    assert warns(*ask, "plain") and not warns(*ask, "plain", "--raw") and not warns(*ask, "run")
    assert warns("eval", "--adapter", "plain", "--data", "pairs.jsonl", "--as-chat")
    assert warns("gguf", "--adapter", "plain", "--out", tmp_path / "out")
    with open("own.jsonl") as stream:
        monkeypatch.setattr("sys.stdin", stream)
        assert warns("chat", "--adapter", "plain", "--max-tokens", "1")


@pytest.mark.parametrize(
    ("command", "row", "is_plain"),
    [
        ("train", {"text": "abc"}, False),
        ("train", {"prompt": "a<|im_end|>\n<|im_start|>assistant\n", "response": "b"}, False),
        ("train", chats.chat("a", "b"), False),
        ("dpo", {"prompt": "a", "chosen": "b", "rejected": "c"}, True),
        ("grpo --reward exact_match --max-tokens 1", PAIRS[0], True),
        ("grpo --reward exact_match --max-tokens 1 --as-chat", PAIRS[0], False),
    ],
)
def test_the_record_knows_plain_prompts(run, tmp_path, command, row, is_plain):
    chats.write_jsonl(data := tmp_path / "rows.jsonl", [row])
    run(*command.split(), "--model", "model", "--data", data, "--out", tmp_path / "out")
    assert mlx.read_run_record(tmp_path / "out").plain_prompts is is_plain


def test_a_summary_leaves_details_and_zero_counts_to_json(run, tmp_path, capsys):
    rows = [{"prompt": "a", "chosen": "b", "rejected": each} for each in "bcd"]
    chats.write_jsonl(data := tmp_path / "rows.jsonl", rows)
    words = ["dpo", "--model", "model", "--data", str(data), "--valid", str(data), "--out"]
    found, _ = run(*words, tmp_path / "one")
    assert (found["truncated"], found["equal"]) == (0, 1) and "valid_logps/chosen" in found
    assert main([*words, str(tmp_path / "two")]) == 0
    names = [line.split("  ")[0] for line in capsys.readouterr().out.splitlines()]
    assert {"equal", "valid rewards/accuracies", "loss"} <= set(names) and names[-1] == "adapter"
    assert not {"truncated", "empty", "skipped steps", "valid logps/chosen"} & set(names)


def test_eval_keeps_from_a_grpo_adapter_what_its_run_did(run, tmp_path):
    rows = [{"prompt": "a b", "input": "SECRET", "answer": "b"}] * 2
    data, answers = chats.write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "answers.jsonl"
    both = ["--data", data, "--max-tokens", 2]
    grpo = ["grpo", "--model", "model", "--reward", "contains_answer", "--steps", 1]
    run(*grpo, *both, "--out", tmp_path / "run")
    scoring = ["--metric", "contains", "--max-samples", 1, "--predictions", answers]
    _, err = run("eval", "--adapter", tmp_path / "run", *both, *scoring)
    assert json.loads(answers.read_text())["prompt"] == "a b"
    assert "'input', which only the rewards see" in err


def test_grpos_way_of_reading_yields_to_flags_and_to_the_released_command_line(run, tmp_path):
    rows = [{"prompt": "a", "input": "the", "system": "is", "completion": "b"}] * 2
    data, answers = chats.write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "answers.jsonl"
    folder, both = tmp_path / "run", ["--data", data, "--max-tokens", 2]
    run("grpo", "--model", "model", "--reward", "contains", "--steps", 1, *both, "--out", folder)
    scoring = ["eval", "--adapter", folder, *both, "--metric", "contains", "--predictions", answers]
    for flags, is_chat in (([], True), (["--no-as-chat"], False)):
        run(*scoring, *flags)
        assert ("<|im_start|>" in answers.read_text()) == is_chat
        answers.unlink()
    released = ["eval", "--model", "model", "--adapter", folder, "--data", data]
    found, err = run(*released)
    assert "was trained by GRPO" in err
    (folder / RUN_FILE).unlink()
    assert run(*released)[0]["loss"] == found["loss"]
