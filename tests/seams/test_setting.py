"""A new field reaches its check, its flag, the docs and a resume with no other edit."""

import argparse
import runpy
from dataclasses import dataclass, fields, is_dataclass, replace

import pytest

import pymlxc as mlx
from pymlxc.cli import flags
from pymlxc.common.checks import FRACTION
from pymlxc.common.settings import Setting, check_settings
from support import tiny
from support.project import ROOT


@dataclass(kw_only=True)
class Smoothed(mlx.SFTConfig):
    smoothing: float = Setting(0.25, FRACTION, flag="--smooth", cli_default=0.5, resume=True).means(
        "mixed in after `warmup_steps`"
    )


def test_it_has_a_flag_with_its_range_and_help(capsys):
    parser = argparse.ArgumentParser()
    flags.add_settings(parser.add_argument_group(), Smoothed)
    assert "mixed in after --warmup" in parser.format_help()
    for words, value in (([], 0.5), (["--smooth", "0.75"], 0.75)):
        args = parser.parse_args(["--out", "run", *words])
        assert Smoothed(**flags.values(args, Smoothed)).smoothing == value
    with pytest.raises(SystemExit):
        parser.parse_args(["--out", "run", "--smooth", "2"])
    assert "expected a number from 0 to 1" in capsys.readouterr().err


def test_it_has_a_row_in_the_docs():
    table = runpy.run_path(str(ROOT / "docs/write_settings.py"))["table"](Smoothed, mlx.SFTConfig)
    row = "| `smoothing` | `--smooth` (0.5) | 0.25 | Mixed in after `warmup_steps`. |"
    assert table.splitlines()[2:] == [row]


def test_it_is_checked_and_shapes_a_resume_from_before_it_existed(tmp_path):
    folder, rows = tiny.make_model(tmp_path / "model"), [{"input_ids": [3, 4, 5]}]

    def train(config, **keywords):
        model = mlx.load_model(folder)
        return model.train_sft(rows, config, checkpoint_dir=tmp_path / "run", **keywords)

    with pytest.raises(ValueError, match="smoothing must be from 0 to 1"):
        train(Smoothed(smoothing=2))
    train(mlx.SFTConfig(max_steps=1))
    with pytest.raises(ValueError, match=r"smoothing was 0\.25 and is now 0\.5"):
        train(Smoothed(smoothing=0.5), max_steps=2, resume=True)
    assert train(Smoothed(), max_steps=2, resume=True).steps == 2


CONFIGS = [
    getattr(mlx, name)
    for name in mlx.__all__
    if name.endswith(("Config", "Options")) and is_dataclass(getattr(mlx, name))
]
SWITCHES = [(kind, f.name) for kind in CONFIGS for f in fields(kind) if "bool" in str(f.type)]


@pytest.mark.parametrize(("kind", "name"), SWITCHES)
def test_a_switch_refuses_text(kind, name):
    with pytest.raises(TypeError, match=f"{name} must be True or False, got 'false'"):
        check_settings(kind(**{name: "false"}))


@pytest.mark.parametrize("kind", [mlx.SFTConfig, mlx.DistillConfig, mlx.GRPOConfig, mlx.EvalConfig])
def test_every_config_takes_the_batch_size_alike(kind):
    config = kind(batch_size=4)
    assert config.batch_size == 4 and replace(config, batch_size=2).batch_size == 2
    config.batch_size = 3
    assert getattr(config, "batch", config).batch_size == 3 and kind().batch_size == 1


def test_a_setting_without_its_help_is_refused():
    # Before Python 3.12, an error from `__set_name__` arrives inside a RuntimeError.
    with pytest.raises((TypeError, RuntimeError)) as caught:
        type("Config", (), {"size": Setting(1)})
    assert "size needs its help" in str(caught.value.__cause__ or caught.value)
