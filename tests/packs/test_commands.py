import json
import re
import sys

import numpy as np
import pytest

from pymlxc.cli.main import main
from pymlxc.packs.adapters.files import read_adapter
from support import packs

COMMANDS = {
    "fuse": "fuse --model model --adapter adapter --dtype bfloat16 --label run=a=b",
    "convert": "convert --adapter adapter --to mlx-lm --model model",
    "quantize": "quantize --model model --bits 8",
    "merge": "merge --model model --model model --method ties --base model --density 0.2",
    "gguf": "gguf --model model --format Q4_0",
}


@pytest.fixture
def run(adapter, monkeypatch, capsys):
    monkeypatch.chdir(adapter.parent)

    def run(line):
        return main(line.split()), *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("fuse", {"fused_weights": 4}),
        ("convert", {"format": "mlx-lm", "rank": 4}),
        ("quantize", {"quantized_weights": 16}),
        ("merge", {"method": "ties", "merged_tensors": 21}),
        ("gguf", {"format": "q4_0"}),
    ],
)
def test_json_goes_to_stdout_and_progress_to_stderr(run, out, command, expected):
    code, stdout, stderr = run(f"{COMMANDS[command]} --out out --json")
    assert (
        code == 0 and (expected | {"output_path": str(out)}).items() <= json.loads(stdout).items()
    )
    assert command == "convert" or re.search(r": ([\d.]+)/\1 MB", stderr)


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("--model model", "--model absent"), "no model folder at absent"),
        (("--model model", "--model adapter"), "only an adapter"),
        (("--out out", "--out model/config.json/out"), "Not a directory"),
        (("--out out", "--out model"), "choose another folder"),
    ],
)
def test_bad_input_gives_one_line_and_writes_nothing(run, tmp_path, command, change, message):
    before = sorted(tmp_path.rglob("*"))
    code, stdout, stderr = run(f"{COMMANDS[command]} --out out".replace(*change))
    assert (code, stdout, stderr.count("\n")) == (2, "", 1) and message in stderr
    assert sorted(tmp_path.rglob("*")) == before


def test_adapters_merge_with_signed_weights(run, out, pairs):
    assert run("merge --adapter adapter --adapter adapter --weight 1 --weight -3 --out out")[0] == 0
    merged = packs.updates(read_adapter(out))
    for key, (a, b) in pairs.items():
        np.testing.assert_allclose(merged[key], -4 * b @ a, atol=1e-6)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("merge --model model --model model --weight 1", "one --weight for each"),
        ("merge --model model --model model --method slerp --weight 1 --weight 2", "--t"),
        ("merge --adapter adapter --method ties", "for models"),
        ("merge --model model --model model --t 0.2", "--method slerp"),
        ("merge --adapter adapter --density 0.2", "--method ties or dare"),
        ("merge --adapter adapter --allow-tensor-mismatch", "mismatch is for models"),
        ("merge --adapter adapter --weight 0", "every --weight is zero"),
        ("fuse --model model --adapter model", "not an adapter"),
        ("fuse --model model --adapter adapter --label run", "KEY=VALUE"),
        ("generate --model model --prompt hi --adapter=", "got an empty one"),
        ("gguf --model model --format q4km", "q4_k_m"),
    ],
)
def test_flags_that_cannot_apply_are_refused(run, line, message):
    code, _, stderr = run(f"{line} --out out")
    assert code == 2 and message in stderr


def test_a_missing_extra_is_named_and_fusing_needs_none(run, monkeypatch):
    for name in ("gguf", "tokenizers", "jinja2", "tqdm"):
        monkeypatch.setitem(sys.modules, name, None)
    code, _, stderr = run("gguf --model model --out out")
    assert code == 2 and 'pip install "pymlxc[gguf]"' in stderr
    assert run(f"{COMMANDS['fuse']} --out out")[0] == 0
