"""An adapter names its model, so `--adapter` alone is enough."""

import json
import shutil
from pathlib import Path

import pytest

import pymlxc as mlx
from pymlxc.cli.main import main
from pymlxc.common.records import read_json
from support import tiny
from support.arrays import output_of
from support.chats import echo_chats, write_jsonl

COMMIT = "0123456789" * 4


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.make_model("model")
    Path("elsewhere/below").mkdir(parents=True)


def save(model="model", format="go-mlx", **lora):
    mlx.new_lora(mlx.load_model(model), mlx.LoRAConfig(**lora)).save("adapter", format)
    return Path("adapter").absolute()


@pytest.mark.parametrize("format", ["go-mlx", "mlx-lm", "peft", "pymlxc"])
def test_each_format_names_the_model_for_any_working_directory(format, tmp_path, monkeypatch):
    adapter = save(format=format)
    monkeypatch.chdir("elsewhere/below")
    assert mlx.adapter_base(adapter) == str(tmp_path / "model")
    assert mlx.load_model(adapter_path=adapter).info().adapter.format == format


def test_commands_take_the_model_from_the_adapter(capsys):
    save()
    write_jsonl(Path("rows.jsonl"), echo_chats(2))
    losses = []
    for model in ("--model model", ""):
        assert main(f"eval {model} --adapter adapter --data rows.jsonl --json".split()) == 0
        out, err = capsys.readouterr()
        losses.append(json.loads(out)["loss"])
        assert ("which the adapter names" in err) == (not model)
    assert losses[0] == losses[1]
    for line in ("fuse --out fused", "train --data rows.jsonl --out more --steps 1"):
        assert main([*line.split(), "--adapter", "adapter"]) == 0
    assert main(["generate", "--prompt", "Hi"]) == 2
    assert "required: --model" in capsys.readouterr().err


def test_a_model_from_the_hub_goes_by_its_name_and_commit(tmp_path, monkeypatch):
    snapshot = tmp_path / f"cache/models--me--tiny--v2/snapshots/{COMMIT}"
    shutil.copytree("model", snapshot)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    assert mlx.adapter_base(save(snapshot)) == f"me/tiny--v2@{COMMIT}"
    mlx.convert_lora_adapter("adapter", "peft", "peft")
    config = read_json("peft/adapter_config.json")
    assert (config["base_model_name_or_path"], config["revision"]) == ("me/tiny--v2", COMMIT)
    assert mlx.adapter_base("peft") == f"me/tiny--v2@{COMMIT}"
    tiny.edit_json(
        Path("peft/adapter_config.json"), ["revision"], base_model_name_or_path=f"/gone{snapshot}"
    )
    assert mlx.adapter_base("peft") == f"me/tiny--v2@{COMMIT}"


def test_a_path_in_the_hubs_cache_is_named_before_the_hub_was_ever_used(tmp_path):
    snapshot = tmp_path / f"models--me--tiny/snapshots/{COMMIT}"
    script = f"from pymlxc.packs.references import *; print(model_reference({str(snapshot)!r}))"
    assert output_of(script, HF_HUB_CACHE=str(tmp_path)) == f"me/tiny@{COMMIT}"


def test_a_relative_path_of_another_program_is_sought_beside_the_adapter(tmp_path, monkeypatch):
    adapter = save(format="mlx-lm")
    tiny.edit_json(adapter / "adapter_config.json", model="model")
    monkeypatch.chdir("elsewhere")
    assert mlx.adapter_base(adapter) == str(tmp_path / "model")
    Path("model").mkdir()
    with pytest.raises(ValueError, match=r"could be .*elsewhere/model or "):
        mlx.adapter_base(adapter)


def test_a_base_that_is_gone_or_unknown_is_explained():
    save()
    Path("model").rename("moved")
    with pytest.raises(
        FileNotFoundError, match=r"made for the model /.*/model, which is not there"
    ):
        mlx.adapter_base("adapter")
    model = mlx.load_model("moved", adapter_path="adapter")
    mlx.training_model(model).adapter.merge()
    mlx.new_lora(model).save("second")
    with pytest.raises(ValueError, match="does not name its base model; give it with --model"):
        mlx.adapter_base("second")


@pytest.mark.parametrize("stated", ["peft", "go-mlx", None])
def test_an_edited_format_key_is_named(stated):
    tiny.edit_json(save(format="pymlxc", method="dora") / "adapter_config.json", format=stated)
    with pytest.raises(ValueError, match=f"its format key is {stated!r}; set that back"):
        mlx.load_model("model", adapter_path="adapter")
