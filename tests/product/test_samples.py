"""The examples, and the samples in the README and docs, run on a tiny model."""

import re
import runpy
import shlex
import sys
import textwrap

import pytest

from pymlxc.cli.main import build_parser, main
from support import chats, tiny
from support.project import PACKAGE, ROOT

HUB_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = sorted((ROOT / "examples").glob("*.py"))
PAGES = [*ROOT.glob("README.md"), *sorted((ROOT / "docs").glob("*.md"))]
WALK_THROUGHS = ("README.md", "training.md", "models.md", "adapters.md")
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)


def samples(page, language):
    """Each block in that language, after enough blank lines to keep its line numbers."""
    text = page.read_text(encoding="utf-8")
    blocks = (block for block in FENCED.finditer(text) if block[1] == language)
    return [
        "\n" * text.count("\n", 0, block.start(2)) + textwrap.dedent(block[2]) for block in blocks
    ]


def over(paths):
    return pytest.mark.parametrize("path", paths, ids=[path.name for path in paths])


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """What a sample may count on: ./model, ./train.jsonl and ./valid.jsonl."""
    tiny.make_model(tmp_path / "model")
    chats.write_jsonl(tmp_path / "train.jsonl", chats.echo_chats(12))
    chats.write_jsonl(tmp_path / "valid.jsonl", chats.echo_chats(4, start=12))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(PACKAGE.parent))
    return tmp_path


@over(EXAMPLES)
def test_an_example_runs_and_writes_its_output(path, folder, monkeypatch, capfd):
    source = path.read_text(encoding="utf-8")
    flags = {"--model": "model", "--out": "out", "--steps": "2"}
    arguments = [f"{flag}={value}" for flag, value in flags.items() if f'"{flag}"' in source]
    monkeypatch.setattr(sys, "argv", [str(path), *arguments])
    runpy.run_path(str(path), run_name="__main__")
    assert capfd.readouterr().out and any((folder / "out").iterdir())


@over([page for page in PAGES if samples(page, "python")])
def test_the_python_samples_of_a_page_run_in_order(path, folder):
    names = {"__name__": "__main__"}
    for sample in samples(path, "python"):
        exec(compile(sample.replace(HUB_NAME, "model"), str(path), "exec"), names)


def commands(page):
    """The arguments of each `pymlxc` line in the page's shell samples."""
    script = "\n".join(samples(page, "sh")).replace("\\\n", " ").replace("$M", HUB_NAME)
    lines = re.findall(r"(?:^| )pymlxc ([a-z].*)", script, re.MULTILINE)
    return [shlex.split(line.replace(HUB_NAME, "model"), comments=True) for line in lines]


@over([page for page in PAGES if commands(page)])
def test_the_commands_of_a_page_parse(path):
    parser = build_parser()
    assert all(parser.parse_args(line).run for line in commands(path))


@over([page for page in PAGES if page.name in WALK_THROUGHS])
def test_the_commands_of_a_walk_through_run_in_order(path, folder):
    (folder / "wikisql").symlink_to(folder)
    if path.name == "adapters.md":  # its commands use the adapter that its first sample saves
        exec(samples(path, "python")[0].replace(HUB_NAME, "model"), {})
    assert {main(line) for line in commands(path)} == {0}


def anchors(page):
    prose = FENCED.sub("", page.read_text(encoding="utf-8"))
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@over(PAGES)
def test_the_links_of_a_page_lead_somewhere(path):
    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", path.read_text(encoding="utf-8")))
    broken = []
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = path.parent / (file or path.name)
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{file}#{anchor}")
    assert broken == []


def test_the_api_reference_is_current():
    generator = runpy.run_path(str(ROOT / "docs/write_api.py"))
    written = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert written == generator["reference"](), "run `make docs`"


def test_the_tables_of_settings_are_current():
    rewrite = runpy.run_path(str(ROOT / "docs/write_settings.py"))["with_tables"]
    for path in (ROOT / "docs").glob("*.md"):
        page = path.read_text(encoding="utf-8")
        assert page == rewrite(page), "run `make docs`"
