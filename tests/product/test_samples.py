"""The examples, and the samples in the README and docs, run on a tiny model."""

import io
import re
import runpy
import sys

import pytest

from support import manual
from support.manual import FENCED
from support.project import PACKAGE, ROOT

EXAMPLES = sorted((ROOT / "examples").glob("*.py"))
PAGES = [*ROOT.glob("README.md"), *sorted((ROOT / "docs").glob("*.md"))]


def over(paths):
    return pytest.mark.parametrize("path", paths, ids=[path.name for path in paths])


@pytest.fixture
def folder(tmp_path, monkeypatch):
    manual.prepare(tmp_path)
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("WANDB_MODE", "offline")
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


@over([page for page in PAGES if manual.blocks(page)])
def test_the_python_and_shell_samples_of_a_page_run_in_order(path, folder, monkeypatch):
    if path.name == "embedding.md":  # which promises to need no extra
        for name in ("tokenizers", "jinja2", "huggingface_hub", "tqdm", "yaml", "gguf", "pyarrow"):
            monkeypatch.setitem(sys.modules, name, None)
    manual.follow(path)


@pytest.mark.parametrize(
    "command",
    [
        "pymlxc eval --model model --data absent.jsonl",
        "pymlxc eval --model model --data valid.jsonl --no-such-flag",
        "mpirun -n 2 pymlxc train --no-such-flag",
        "unlisted-tool --model model",
    ],
)
def test_a_wrong_or_unlisted_command_fails_its_page(command, folder):
    (folder / "page.md").write_text(f"```sh\n{command}\n```\n")
    with pytest.raises((AssertionError, SystemExit)):
        manual.follow(folder / "page.md")


def test_a_page_may_show_the_files_that_its_commands_read(folder, capsys):
    rows = 'cat > rows.jsonl <<EOF\n{"text": "one"}\n\n{"text": "$WORD"}\nEOF'
    script = f"WORD=two\n{rows}\npymlxc data --model model \\\n  --data rows.jsonl  # both"
    (folder / "page.md").write_text(f"```yaml\n# a.yaml\nb: 1\n```\n```sh\n{script}\n```\n")
    manual.follow(folder / "page.md")
    assert "t«wo" in capsys.readouterr().out and "b: 1" in (folder / "a.yaml").read_text()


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


def test_the_tables_of_settings_are_current():
    rewrite = runpy.run_path(str(ROOT / "docs/write_settings.py"))["with_tables"]
    for path in (ROOT / "docs").glob("*.md"):
        page = path.read_text(encoding="utf-8")
        assert page == rewrite(page), "run `make docs`"
