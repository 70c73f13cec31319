"""Every command, with each of a newcomer's mistakes: one clear line, and nothing lost."""

import io
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import pymlxc as mlx
from pymlxc.cli.main import COMMANDS, build_parser, main
from support import chats, tiny
from support.project import PACKAGE

RUN = "--model model --data rows.jsonl --valid rows.jsonl --adapter adapter --out out --steps 1"
LINES = {
    "generate": "--model model --adapter adapter --prompt Hi --max-tokens 1",
    "chat": "--model model --adapter adapter --max-tokens 1",
    "data": "--model model --adapter adapter --data rows.jsonl",
    "train": RUN,
    "eval": "--model model --adapter adapter --data rows.jsonl --report out/report.json",
    "distill": f"--teacher model --teacher-adapter adapter {RUN}",
    "grpo": f"{RUN} --reward exact_answer --max-tokens 1",
    "dpo": RUN.replace("rows.jsonl", "pairs.jsonl"),
    "kto": RUN.replace("rows.jsonl", "pairs.jsonl"),
    "fuse": "--model model --adapter adapter --out out",
    "convert": "--adapter adapter --to peft --model model --out out",
    "quantize": "--model model --bits 8 --out out",
    "merge": "--model model --model model --method linear --out out",
    "gguf": "--model model --format q8_0 --out out",
    "info": "",
    "check": "",
}
INPUTS = ("--model", "--teacher", "--adapter", "--teacher-adapter", "--data", "--valid")
OUTPUTS = ("--out", "--report")
NUMBERS = ("N", "X", "W")
NEEDS_TEXT = ("generate", "chat", "data", "train", "eval", "distill", "grpo")


def words(command):
    return [command, *LINES[command].split(), "--quiet"]


def changed(command, flag, value):
    line = words(command)
    line[line.index(flag) + 1] = value
    return line


def each(flags):
    pairs = [(command, flag) for command in LINES for flag in flags if flag in words(command)]
    return pytest.mark.parametrize(("command", "flag"), pairs)


def options(command):
    (subparsers,) = build_parser()._subparsers._group_actions
    return [action for action in subparsers.choices[command]._actions if action.nargs != 0]


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\n"))
    monkeypatch.chdir(tmp_path)
    mlx.new_lora(mlx.load_model(tiny.make_model("model"))).save("adapter")
    chats.write_jsonl(Path("rows.jsonl"), chats.echo_chats(2))
    pair = {"prompt": [{"role": "user", "content": "Is it?"}], "chosen": "Yes", "rejected": "No"}
    chats.write_jsonl(Path("pairs.jsonl"), [pair] * 2)
    Path("photos").mkdir()
    Path("photos/notes.txt").write_text("keep me")


@pytest.fixture
def refusal(capsys):
    def refusal(line):
        before = contents()
        code, (out, err) = main(line), capsys.readouterr()
        assert (code, out, err.count("\n")) == (2, "", 1), err
        assert contents() == before
        return err

    return refusal


@pytest.mark.parametrize("command", COMMANDS)
def test_the_line_that_the_mistakes_start_from_works(command, capsys):
    assert main([*words(command), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)


@each(INPUTS)
def test_a_missing_input_or_a_wrong_folder_is_named(command, flag, refusal):
    for path in ("nowhere", "photos"):
        assert path in refusal(changed(command, flag, path))


@each(INPUTS + OUTPUTS)
def test_an_unset_shell_variable_is_not_taken_for_a_path(command, flag, refusal):
    chats.write_jsonl(Path("train.jsonl"), chats.echo_chats(2))
    chats.write_jsonl(Path("valid.jsonl"), chats.echo_chats(2))
    assert re.search("empty|required|''", refusal(changed(command, flag, "")))


@each(OUTPUTS)
def test_an_unwritable_output_is_named(command, flag, refusal):
    assert "notes.txt" in refusal(changed(command, flag, "photos/notes.txt/out"))


@pytest.mark.parametrize("command", COMMANDS)
def test_a_mistyped_number_or_choice_is_refused_with_its_flag(command, capsys):
    parser = build_parser()
    for action in options(command):
        if action.choices or action.metavar in NUMBERS or isinstance(action.default, int | float):
            with pytest.raises(SystemExit, match="2"):
                parser.parse_args([*words(command), action.option_strings[0], "1O"])
            (line,) = capsys.readouterr().err.splitlines()
            assert action.option_strings[0] in line and "1o" in line.lower()
    assert main([*words(command), "--jsno"]) == 2 and "--jsno" in capsys.readouterr().err


@pytest.mark.parametrize("command", COMMANDS)
def test_help_explains_every_flag_and_shows_its_default(command, capsys):
    main([command, "--help"])
    page = capsys.readouterr().out
    assert f"example:\n  pymlxc {command}" in page
    for action in options(command):
        if action.dest.startswith("mlx_lm_"):  # docs/configs.md has mlx-lm's flags
            continue
        flag = action.option_strings[0]
        (entry,) = re.findall(rf"^  {flag}[ ,].*(?:\n {{4,}}.*)*", page, re.MULTILINE)
        assert action.help, flag
        assert action.default in (None, "", []) or "(default:" in entry, flag


@pytest.mark.parametrize(
    ("command", "module", "extra"),
    [
        *(
            (command, module, "llm")
            for command in NEEDS_TEXT
            for module in ("tokenizers", "jinja2")
        ),
        ("gguf", "gguf", "gguf"),
    ],
)
def test_a_missing_extra_gives_its_install_command(command, module, extra, refusal, monkeypatch):
    for name in [module, *(name for name in sys.modules if name.startswith(f"{module}."))]:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, "pymlxc.packs.jinja_sandbox", raising=False)
    assert f'pip install "pymlxc[{extra}]"' in refusal(words(command))


@each(["--model"])
def test_a_hub_name_needs_the_extra(command, flag, refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert 'pip install "pymlxc[llm]"' in refusal(changed(command, flag, "owner/name"))


def test_an_unreachable_hub_is_one_line_from_every_command(tmp_path_factory):
    """The Hub's client reads its settings on import, so this takes a new process."""
    lines = [changed(name, "--model", "owner/name") for name in LINES if LINES[name]]
    script = f"from pymlxc.cli.main import main; print(*map(main, {lines}))"
    environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    before = contents()
    with socket.socket() as closed:  # Ours, and bound, but it does not listen.
        closed.bind(("127.0.0.1", 0))
        environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}",
            "HF_HOME": str(tmp_path_factory.mktemp("hub")),
            "no_proxy": "127.0.0.1",
            "PYTHONPATH": str(PACKAGE.parent),
        }
        command = [sys.executable, "-c", script]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["2"] * len(lines), done.stderr
    assert done.stderr.count("\n") == done.stderr.count("cannot reach the Hugging") == len(lines)
    assert contents() == before
