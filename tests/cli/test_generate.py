import io
import json

import pytest

import pymlxc as mlx
from pymlxc.cli.main import main
from support import tiny
from support.decoding import active_adapter, ids_of

USER = {"role": "user", "content": "Hello"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("model"))


def command(folder, *flags):
    return ["generate", "--model", str(folder), "--prompt", "Hello", "--max-tokens", "8", *flags]


def generated(capsys, folder, *flags):
    assert main(command(folder, "--json", *flags)) == 0
    return json.loads(capsys.readouterr().out)


def test_stdout_holds_the_reply_alone(folder, capsys):
    assert main(command(folder)) == 0
    output = capsys.readouterr()
    assert output.out == mlx.load_model(folder).chat([USER], max_tokens=8) + "\n"
    assert "stopped at --max-tokens" in output.err


def test_flags_reach_the_library(folder, capsys, tmp_path):
    model = mlx.load_model(folder)
    active_adapter(model).save(tmp_path)
    flags = ["--adapter", str(tmp_path), "--system", "Be brief", "--temperature", "0.9"]
    result = generated(capsys, folder, *flags, "--top-k", "20", "--seed", "3")
    messages = [{"role": "system", "content": "Be brief"}, USER]
    expected = model.chat_stream(messages, max_tokens=8, temperature=0.9, top_k=20, seed=3)
    assert result["token_ids"] == ids_of(expected)
    assert result["prompt_tokens"] == model.metrics().prompt_tokens


def test_raw_text_and_base_models_get_no_template(folder, capsys, tmp_path):
    expected = mlx.load_model(folder).generate("Hello", max_tokens=8)
    assert generated(capsys, folder, "--raw")["text"] == expected
    tiny.edit_json(tiny.make_model(tmp_path) / "tokenizer_config.json", remove=["chat_template"])
    assert generated(capsys, tmp_path)["text"] == expected


def test_a_piped_prompt_is_the_same_prompt(folder, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("\ufeffHello\r\n"))
    piped, typed = generated(capsys, folder, "--prompt", "-"), generated(capsys, folder)
    assert (piped["prompt_tokens"], piped["text"]) == (typed["prompt_tokens"], typed["text"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompt", " "], "the prompt is empty"),
        (["--top-p", "2"], "from 0 to 1"),
        (["--adapter", "nowhere"], "no adapter"),
        (["--model", "./nowhere"], "no model folder"),
    ],
)
def test_bad_input_gets_one_line(folder, capsys, flags, message):
    assert main(command(folder, *flags)) == 2
    output = capsys.readouterr()
    assert (output.out, output.err.count("\n")) == ("", 1)
    assert message in output.err
