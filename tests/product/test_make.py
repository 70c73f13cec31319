"""How the Makefile treats a Python that is too old."""

import shutil
import subprocess

import pytest

from support.project import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="needs make")

# A stand-in that has a version, and makes environments whose pip does nothing.
PYTHON = """#!/bin/sh
for last; do :; done
case "$*" in
*"(3, 10)"*) [ {minor} -ge 10 ] ;;
*"(3, 11)"*) [ {minor} -ge 11 ] ;;
*python_version*) echo 3.{minor}.6 ;;
*--clear*) rm -r "$last" && "$0" -m venv "$last" ;;
"-m venv"*) mkdir -p "$last/bin" && cp "$0" "$last/bin/python" && cp "$0" "$last/bin/pip" &&
    touch "$last/pyvenv.cfg" ;;
esac
"""


@pytest.fixture
def make(tmp_path):
    for minor in (9, 10):
        (tmp_path / f"python3.{minor}").write_text(PYTHON.format(minor=minor))
        (tmp_path / f"python3.{minor}").chmod(0o755)
    command = [shutil.which("make"), "-f", ROOT / "Makefile", "PACKAGING=", "NATIVE="]
    return lambda *words: subprocess.run(
        [*command, *words], cwd=tmp_path, env={"PATH": "/usr/bin:/bin"}, capture_output=True
    )


@pytest.mark.parametrize(
    ("goal", "python", "expected"),
    [
        ("demo", "./python3.9", "3.10 or later is needed, but ./python3.9 is 3.9.6"),
        ("lint", "./nothing", "3.10 or later is needed, but ./nothing is missing"),
        ("test-peers", "./python3.10", "3.11 or later is needed, but ./python3.10 is 3.10.6"),
    ],
)
def test_it_gives_one_line_and_no_environment(make, tmp_path, goal, python, expected):
    done = make(goal, f"PYTHON={python}")
    (line,) = (done.stdout + done.stderr).decode().splitlines()
    assert done.returncode and expected in line and f"make PYTHON=python3.13 {goal}" in line
    assert not list(tmp_path.glob(".venv*"))


def test_an_environment_left_by_an_old_python_is_replaced(make, tmp_path):
    subprocess.run([tmp_path / "python3.9", "-m", "venv", tmp_path / ".venv"], check=True)
    assert make(".venv/.dev", "PYTHON=./python3.10").returncode == 0
    assert (tmp_path / ".venv/bin/python").read_text() == PYTHON.format(minor=10)
    # One that is good is kept, whatever PYTHON is.
    assert make(".venv/.llm", "PYTHON=./python3.9").returncode == 0
    assert (tmp_path / ".venv/.dev").exists()
