"""What holds for every command: help, usage errors, and how failures are shown."""

import json
import shlex
import subprocess
import sys
import warnings

import pytest

from pymlxc.cli import info
from pymlxc.cli.command import Report
from pymlxc.cli.main import COMMANDS, build_parser, main
from pymlxc.common.errors import MLXError


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example_that_parses(command, capsys):
    assert main([command, "--help"]) == 0
    example = capsys.readouterr().out.partition("example:")[2].replace("\\\n", " ")
    program, *arguments = shlex.split(example.strip().splitlines()[0])
    assert (program, arguments[0]) == ("pymlxc", command)
    assert build_parser().parse_args(arguments).run.__module__ == f"pymlxc.cli.{command}"


def test_help_shows_defaults(capsys):
    main(["train", "--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert "(default: q_proj,v_proj)" in text and "(default: 0.0002)" in text
    assert "None" not in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required: COMMAND"),
        ("trian", "invalid choice: 'trian'"),
        ("train --model m", "required: --data, --out"),
        ("train --steps ten", "--steps: expected a whole number above 0, got 'ten'"),
        ("train --lr nan", "--lr: expected a number above 0, got 'nan'"),
        ("train --steps 1 --epochs 1", "not allowed with"),
        ("info --jsno", "unrecognized arguments: --jsno (see pymlxc info --help)"),
        ("eval --device tpu", "invalid choice: 'tpu'"),
        ("distill --hard-label-weight 2", "a number from 0 to 1"),
    ],
)
def test_a_usage_error_is_one_line(arguments, message, capsys):
    assert main(arguments.split()) == 2
    out, err = capsys.readouterr()
    assert out == "" and err.count("\n") == 1 and message in err


@pytest.mark.parametrize(
    ("error", "code", "line"),
    [
        (ValueError("two\n  lines"), 2, "pymlxc: error: two lines\n"),
        (
            PermissionError(13, "Permission denied", "out"),
            2,
            "pymlxc: error: out: Permission denied\n",
        ),
        (MLXError("no kernel"), 1, "pymlxc: error: no kernel\n"),
        (KeyboardInterrupt(), 130, "pymlxc: interrupted\n"),
    ],
)
def test_a_failure_is_one_line_and_an_exit_code(error, code, line, monkeypatch, capsys):
    def fail(args):
        raise error

    monkeypatch.setattr(info, "run", fail)
    assert (main(["info"]), *capsys.readouterr()) == (code, "", line)
    if code != 130:
        monkeypatch.setenv("PYMLXC_DEBUG", "1")
        with pytest.raises(type(error)):
            main(["info"])


def test_json_output_is_one_valid_object_whatever_else_is_printed(monkeypatch, capsys):
    def noisy(args):
        print("chatter")
        warnings.warn("careful", stacklevel=1)
        return Report({"loss": float("nan"), "steps": 3})

    monkeypatch.setattr(info, "run", noisy)
    assert main(["info", "--json"]) == 0
    expected = ('{"loss": null, "steps": 3}\n', "chatter\npymlxc: warning: careful\n")
    assert tuple(capsys.readouterr()) == expected


def test_info_runs_as_a_module():
    command = [sys.executable, "-m", "pymlxc", "info", "--json"]
    values = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert values["provider"] in ("bundled", "installed") and values["device"] in ("cpu", "gpu")
    assert {"blas", "kernels"} <= values.keys() and values["versions"]["mlx"][0].isdigit()


def test_memory_is_in_gigabytes_for_people_and_in_bytes_for_programs():
    report = Report({"peak_memory": 701163677})
    assert report.render(False) == "peak memory  0.70 GB"
    assert json.loads(report.render(True)) == {"peak_memory": 701163677}
