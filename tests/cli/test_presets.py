"""`--preset`, and a warm-up that is a share of the run."""

import json
import re
from pathlib import Path

import pytest

import pymlxc as mlx
from pymlxc.cli.main import main
from pymlxc.common.records import read_json
from pymlxc.train.methods.presets import PRESETS
from support import tiny
from support.chats import echo_chats, write_jsonl
from support.project import ROOT
from support.runs import logged

PRESET = PRESETS["recommended"]
INPUTS = "--model model --data rows.jsonl --out out"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.make_model("model")
    write_jsonl(Path("rows.jsonl"), echo_chats(8))


def rates(line):
    assert main(f"{line} {INPUTS} --quiet".split()) == 0
    return [entry["learning_rate"] for entry in logged(Path("out"))]


def test_the_command_and_the_library_train_alike_and_flags_win(capsys):
    peak = max(rates("train --preset recommended --rank 8 --steps 4"))
    config = read_json("out/adapter_config.json")
    assert (peak, config["rank"], config["alpha"]) == (PRESET["learning_rate"], 8, PRESET["alpha"])
    assert len(config["lora_layers"]) == 7 and capsys.readouterr().err == ""
    model = mlx.load_model("model")
    result = model.train_sft("rows.jsonl", preset="recommended", rank=8, max_steps=4)
    assert result.losses == [entry["loss"] for entry in logged(Path("out"))]
    with pytest.raises(TypeError, match="keywords alone"):
        model.train_sft("rows.jsonl", mlx.SFTConfig(), preset="recommended")


@pytest.mark.parametrize(
    ("line", "rate", "subject"),
    [
        ("train --method full", 2e-4, "the method full"),
        ("train --adapter adapter", 2e-4, "an existing adapter"),
        ("distill --teacher model", 2e-4, "distill"),
        ("distill --teacher model --lr 3e-4", 3e-4, "distill"),
    ],
)
def test_the_rate_is_not_applied_where_it_was_not_measured(line, rate, subject, capsys):
    mlx.new_lora(mlx.load_model("model")).save("adapter")
    assert max(rates(f"{line} --preset recommended --steps 2")) == rate
    err = capsys.readouterr().err
    assert f"and not for {subject}; here it sets" in err
    assert ("but not the learning rate" in err) == ("--lr" not in line)


@pytest.mark.parametrize("warmup", ["0.3", "30%", "21%", "3"])
def test_a_share_of_the_run_is_rounded_up(warmup):
    assert rates(f"train --epochs 5 --lr 3e-3 --warmup {warmup}")[:4] == pytest.approx(
        [1e-3, 2e-3, 3e-3, 3e-3]
    )


@pytest.mark.parametrize("warmup", ["1.0", "100%", "2.5", "-1", "nan", "%"])
def test_an_unclear_warm_up_is_refused(warmup, capsys):
    assert main(["train", f"--warmup={warmup}"]) == 2
    assert "a whole number of steps, or a share below 1" in capsys.readouterr().err


def test_a_resume_compares_the_steps_of_the_warm_up(capsys):
    rates("train --steps 4 --warmup 50%")
    assert main(f"train {INPUTS} --resume --steps 6 --warmup 50%".split()) == 2
    assert "warmup_steps was 2 and is now 3" in capsys.readouterr().err
    assert len(rates("train --resume --steps 6 --warmup 2")) == 6


def test_other_layers_are_not_taken_for_another_model(capsys):
    rates("train --steps 1")
    assert main(f"train {INPUTS} --resume --layers 1 --steps 2".split()) == 2
    assert capsys.readouterr().err.endswith("step-000001: the LoRA targets changed\n")
    assert json.loads(Path("out/adapter_config.json").read_text())["num_layers"] > 1


def test_the_manual_has_the_presets_values():
    page = (ROOT / "docs/configs.md").read_text()
    rows = dict(re.findall(r"^\| `(--[\w-]+)` \| [^|]+ \| `?([^|`]+)`? \|$", page, re.MULTILINE))
    assert mlx.load_recipe(rows, model="m", data="d", out="o").settings.items() >= PRESET.items()
