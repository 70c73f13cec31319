"""Follows a page of the manual as a reader would, with tiny stand-ins for its models and files."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import textwrap
from pathlib import Path
from string import Template
from unittest import mock

from pymlxc.cli.main import build_parser, main
from support import chats, gguf_files, packs, tiny

FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
# A block whose first line is a comment with a file's name is that file.
FILE_NAME = re.compile(r"# ([\w./-]+\.\w+)\n")
# One command: it ends with its line, or with its here-document.
COMMAND = re.compile(r"^ *([^#\s].*?<< *'?(\w+)'?.*\n(?s:.*?)^\2|[^#\s].*)$", re.MULTILINE)
ASSIGNMENT = re.compile(r"(\w+)=(.*)", re.DOTALL)
# These only make files, so the real shell runs them.
FILE_TOOLS = ("cat", "echo", "printf", "head", "tail", "mkdir", "cp", "mv", "ls")
# Each of these is lowered to 2, so that a run takes a moment.
COUNTS = ("--steps", "--iters", "--warmup", "--eval-every", "--save-every", "--max-tokens")

# Any other command that is not `pymlxc` fails the test. A `pymlxc` in one of these is only parsed.
NOT_RUN = {
    r"\b(pip|apt|brew) install\b|^git clone |-m venv |/activate$": "installs software",
    r"^cd ": "moves to an empty folder, where the page already is",
    r"\bmake [a-z]": "sets up an environment; CI runs these targets",
    r"^python (benchmarks|examples)/": "takes minutes with real weights; the examples have a test",
    r"^pymlxc check\b": "takes seconds, and tests/cli/test_check.py runs it",
    r"MLX_HOSTFILE=|^mlx\.launch |^mpirun ": "needs several machines",
    r"--device[ =]gpu": "needs a GPU",
    r"^(llama-\w+|ollama|mlx_lm\.\w+|tensorboard|wandb) ": "is another program",
    r"^curl ": "needs a server or the network",
}


def _model(architecture="llama", seed=0):
    return lambda path: tiny.make_model(path, architecture, seed=seed)


def _adapter(seed):
    return lambda path: packs.save_adapter(path, packs.random_pairs(Path("model"), seed=seed))


def _rows(rows):
    return lambda path: chats.write_jsonl(path, rows)


def _gguf(path):
    shutil.move(gguf_files.export(tiny.make_model(path.with_suffix("")), "q4_k_m"), path)


def _wikisql(path):
    for split in ("train", "valid", "test"):
        chats.write_jsonl(path / f"{split}.jsonl", chats.echo_chats(8, start=len(split) * 8))


_SUMS = [{"prompt": f"{n} + 1 =", "answer": n + 1} for n in range(4)]
_PAIRS = [{"prompt": f"{n} + 1 =", "chosen": n + 1, "rejected": n} for n in range(20)]
_LABELLED = [{"prompt": f"{n} + 1 =", "completion": 2, "label": n % 2 == 1} for n in range(8)]
_BREVITY = "def brevity(context):\n    return -0.01 * len(context.rollout.token_ids)\n"

# What a sample may name without having made it. Each is made when a sample first reads it, and a
# folder with a Hub's name is found before the Hub is asked.
STAND_INS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": _model(),
    "HuggingFaceTB/SmolLM2-135M": _model(),
    "Qwen/Qwen3-30B-A3B": _model("qwen3_moe"),
    "base": _model(),
    "big": _model(seed=1),
    "small": _model(),
    "sql": _model(seed=1),
    "chat": _model(seed=2),
    "smol-Q4_K_M.gguf": _gguf,
    "adapter": _adapter(1),
    "sql-adapter": _adapter(1),
    "chat-adapter": _adapter(2),
    "test.jsonl": _rows(chats.echo_chats(4, start=16)),
    "chats.jsonl": _rows(chats.echo_chats(12)),
    "sums.jsonl": _rows(_SUMS),
    "pairs.jsonl": _rows(_PAIRS),
    "labelled.jsonl": _rows(_LABELLED),
    "rewards.py": lambda path: path.write_text(_BREVITY),
    "wikisql": lambda path: (path.mkdir(), _wikisql(path)),
}


def prepare(folder):
    """What every sample may count on: ./model, ./train.jsonl and ./valid.jsonl."""
    tiny.make_model(folder / "model")
    chats.write_jsonl(folder / "train.jsonl", chats.echo_chats(12))
    chats.write_jsonl(folder / "valid.jsonl", chats.echo_chats(4, start=12))


def blocks(page):
    """Each fenced block's language, text and first line's number from 0."""
    text = page.read_text(encoding="utf-8")
    return [
        (block[1], textwrap.dedent(block[2]), text.count("\n", 0, block.start(2)))
        for block in FENCED.finditer(text)
    ]


def follow(page):
    """Run the page's samples in order, in the current folder."""
    names, variables = {"__name__": "__main__"}, {}
    for language, text, line in blocks(page):
        assert language not in ("bash", "shell", "console"), "write ```sh, which is run"
        if named := FILE_NAME.match(text):
            Path(named[1]).write_text(text, encoding="utf-8")
        if language == "python":
            provide_models(text)
            exec(compile("\n" * line + text, str(page), "exec"), names)
        elif language == "sh":
            for command, _ in COMMAND.findall(text.replace("\\\n", " ")):
                _run(command, variables)


def provide_models(source):
    """Make the stand-in of each Hub model that Python source names."""
    for name in re.findall(r'"(\w+/[\w.-]+)"', source):
        _provide(name)


def _provide(word):
    for name, make in STAND_INS.items():
        if re.fullmatch(rf"{re.escape(name)}([/:].*)?", word) and not Path(name).exists():
            make(Path(name))


def _run(command, variables):
    if command.startswith(tuple(f"{tool} " for tool in FILE_TOOLS)) and "| pymlxc" not in command:
        subprocess.run(command, shell=True, check=True, env={**os.environ, **variables})
        return
    if script := re.fullmatch(r"python (\w+\.py)", command):
        runpy.run_path(script[1], run_name="__main__")
        return
    words = shlex.split(Template(command).safe_substitute(variables), comments=True)
    if len(words) == 1 and (assigned := ASSIGNMENT.fullmatch(words[0])):
        variables[assigned[1]] = assigned[2]
        return
    start = next((i for i, word in enumerate(words[:-1]) if word == "pymlxc"), None)
    if any(re.search(pattern, command) for pattern in NOT_RUN):
        assert start is None or build_parser().parse_args(words[start + 1 :]).run
        return
    assert start is not None, f"list this in NOT_RUN, with the reason: {command}"
    settings = dict(found.groups() for found in map(ASSIGNMENT.fullmatch, words[:start]) if found)
    with mock.patch.dict(os.environ, settings):
        assert main(list(_scaled_down(words[start + 1 :]))) == 0, command


def _scaled_down(words):
    """The arguments before any pipe, with small counts, and with their stand-ins made."""
    for flag, word in zip(["", *words], words, strict=False):
        if word in ("|", ">"):
            return
        if flag.startswith("--") and flag != "--out":
            _provide(word)
        yield str(min(int(word), 2)) if flag in COUNTS and word.isdigit() else word
