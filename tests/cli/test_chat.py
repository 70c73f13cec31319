import io
import json
import os
import pty
import select
import subprocess
import sys
from itertools import pairwise

import pytest

import pymlxc as mlx
from pymlxc.cli.main import main
from pymlxc.cli.terminal import inert
from support import chats, tiny
from support.decoding import active_adapter, chain_model
from support.project import PACKAGE


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    active_adapter(mlx.load_model(tiny.make_model(tmp_path / "model"))).save("adapter")
    return tmp_path


@pytest.fixture
def piped(folder, monkeypatch):
    def piped(text, *flags, model="model", encoding="utf-8"):
        (folder / "input").write_bytes(text.encode(encoding))
        with (folder / "input").open() as stream:
            monkeypatch.setattr(sys, "stdin", stream)
            return main(["chat", "--model", model, "--max-tokens", "6", *flags])

    return piped


def babbler(text):
    """A model that follows a line end with `text`, over and over."""
    ids = chats.make_tokenizer(tiny.make_model("babbler")).encode(f"\n{text}\n")
    chain_model(tiny.make_model("babbler"), dict(pairwise(ids)), max_position_embeddings=10**6)
    return "babbler"


def test_stdout_holds_the_answers_alone(piped, capsys):
    assert piped("one\n\ntwo", "--system", "Be brief") == 0
    chat = mlx.Conversation(mlx.load_model("model"), system="Be brief", max_tokens=6)
    output = capsys.readouterr()
    assert output.out == "".join(inert(chat.send(text).text) + "\n" for text in ("one", "two"))
    assert output.err.count("cut at --max-tokens") == 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_piped_messages_arrive_as_they_were_written(piped, capsys, encoding):
    text = 'é\r\n"""\r\na\r\n\r\n/b\r\n"""\r\n"""/c"""\r\n/exit\r\nunread'
    assert piped(text, "--json", encoding=encoding) == 0
    messages = json.loads(capsys.readouterr().out)["messages"]
    assert [each["content"] for each in messages[::2]] == ["é", "a\n\n/b", "/c"]


def test_the_adapter_is_switched_off_and_compared(piped, capsys):
    script = "one\n/adapter off\n/retry\n/adapter on\n/retry\n"
    assert piped(script, "--adapter", "adapter", "--compare-base", "--json") == 0
    result = json.loads(capsys.readouterr().out)
    said = {
        who: mlx.Conversation(mlx.load_model("model", adapter_path=path), max_tokens=6).send("one")
        for who, path in (("base", ""), ("adapter", "adapter"))
    }
    got = [(each["from"], each["text"]) for each in result["replies"]]
    assert got == [(who, reply.text) for who, reply in said.items()] * 2 and got[0][1] != got[1][1]
    assert [each["content"] for each in result["messages"]] == ["one", got[1][1].strip()]


def test_the_history_is_edited_and_saved_as_a_row(piped, folder):
    assert piped("a\n/clear\n/system Be brief\nb\nc\n/undo\n/save row.jsonl\n") == 0
    (row,) = map(json.loads, (folder / "row.jsonl").read_text(encoding="utf-8").split("\n")[:-1])
    assert [each["content"] for each in row["messages"][:-1]] == ["Be brief", "b"]
    assert main(["data", "--model", "model", "--data", "row.jsonl"]) == 0


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("/hlep", [], "there is no command /hlep"),
        ("/undo", [], "no messages yet"),
        ("/clear all", [], "takes nothing after it"),
        ("/adapter off", [], "has no adapter"),
        ("/adapter of", ["--adapter", "adapter"], "on, off or both"),
        ("/save model/config.json", [], "does not exist yet"),
        ('"""open', [], "before the closing"),
        ("x " * 3000, [], "no room in the model's context"),
        ("", ["--compare-base"], "needs --adapter"),
        ("", ["--template-args", "[1]"], "expected a JSON object"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_mistake_in_a_pipe_ends_the_command(piped, capsys, text, flags, message):
    assert piped(text, *flags) == 2
    output = capsys.readouterr()
    assert (output.out, output.err.count("\n")) == ("", 1) and message in output.err


def test_the_model_cannot_control_the_terminal(piped, capsys, monkeypatch):
    model = babbler("\x1b[2J\r\x07\x9b\t")
    assert piped("hi", "--max-tokens", "9", model=model) == 0
    assert capsys.readouterr().out == "\\x1b[2J\\r\\x07\\x9b\t\n"

    command = ["generate", "--model", model, "--prompt", "hi", "--max-tokens", "4"]
    assert main(command) == 0 and capsys.readouterr().out == "\x1b[2J\n"
    monkeypatch.setattr(sys, "stdout", screen := io.StringIO())
    screen.isatty = lambda: True
    assert main(command) == 0 and screen.getvalue() == "\\x1b[2J\n"


# The terminal must be the program's own for Ctrl-C to become a signal.
_ON_ITS_TERMINAL = """
import fcntl, signal, sys, termios
from pymlxc.cli.main import main
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.exit(main())
"""


def test_at_a_terminal_only_ctrl_d_ends_the_chat(folder):
    ours, theirs = pty.openpty()
    flags = ["chat", "--model", babbler("AbC"), "--adapter", "adapter", "--max-tokens", "900000"]
    process = subprocess.Popen(
        [sys.executable, "-c", _ON_ITS_TERMINAL, *flags],
        **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
        start_new_session=True,
        env={**os.environ, "PYTHONPATH": str(PACKAGE.parent), "TERM": "dumb"},
    )

    def enter(keys, *awaited):
        os.write(ours, keys.encode())
        seen = b""
        for text in map(str.encode, awaited):
            while text not in seen:
                assert select.select([ours], [], [], 120)[0], seen
                seen += os.read(ours, 4096)
            seen = seen.partition(text)[2]

    try:
        enter("", "/help", ">>> ")
        enter("/help\n", "/undo", ">>> ")
        enter("/nothing\n", "error: there is no command", ">>> ")
        enter("/adapter off\n", "(base) >>> ")
        enter("hi\n", "AbC", "AbC")
        enter("\x03", "(stopped)", ">>> ")
        enter("/save row.jsonl\n", "Wrote", ">>> ")
        enter("unsent", "unsent")
        while not select.select([ours], [], [], 0.2)[0]:  # readline can miss an early signal
            enter("\x03")
        enter("", "Ctrl-D", ">>> ")
        enter("\x04")
        assert process.wait(120) == 0
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)
    asked, answered = json.loads((folder / "row.jsonl").read_text())["messages"]
    assert asked["content"] == "hi" and answered["content"].startswith("AbC\nAbC")
