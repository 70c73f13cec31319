"""An adapter that is applied to a model which already holds it."""

import json
import shutil
import warnings

import pytest

import pymlxc as mlx
from pymlxc.cli.main import main
from support import adapted, chats, gguf_files, packs, tiny

pytestmark = pytest.mark.filterwarnings("error")
TWICE = "already fused into"


def fuse(model, adapter, out):
    mlx.fuse_lora_into_model_pack(model_path=model, adapter_path=adapter, output_path=out)
    return out


@pytest.fixture
def fused(model, adapter, tmp_path):
    return fuse(model, adapter, tmp_path / "fused")


@pytest.fixture
def other(model, tmp_path):
    return packs.save_adapter(tmp_path / "other", packs.random_pairs(model, seed=2))


def quantised(fused, out):
    return mlx.quantize_model_pack(model_path=fused, output_path=out).output_path


def gguf_alone(fused, out):
    return shutil.move(gguf_files.export(fused), out.with_name("moved.gguf"))


def merged(fused, out):
    sources = [mlx.ModelMergeSource(fused.parent / "model"), mlx.ModelMergeSource(fused)]
    return mlx.merge_model_packs(sources=sources, output_path=out).output_path


def fused_again(fused, out):
    return fuse(fused, packs.save_adapter(out / "a", packs.random_pairs(fused, seed=3)), out / "m")


def as_go_mlx_wrote_it(fused, out):
    shutil.copy(fused.parent / "model" / "config.json", fused)
    return quantised(fused, out)


@pytest.mark.parametrize(
    "change",
    [
        *(shutil.move, quantised, gguf_alone, merged, fused_again, as_go_mlx_wrote_it),
        lambda fused, out: quantised(gguf_alone(fused, out), out),
    ],
)
def test_it_is_noticed_whatever_became_of_the_model(fused, adapter, other, out, change):
    later = change(fused, out)
    with pytest.warns(UserWarning, match=f"'adapter' is {TWICE}"):
        mlx.load_model(later, adapter_path=adapter)
    mlx.load_model(later, adapter_path=other)


@pytest.mark.parametrize(
    ("case", "format"),
    [("dora", "mlx-lm"), ("untying", "peft"), ("experts", "peft"), ("own chat format", "peft")],
)
def test_it_is_noticed_after_the_adapter_is_converted(tmp_path, out, case, format):
    base, adapter = adapted.make(tmp_path, case)
    file = mlx.quantize_model_pack_to_gguf(model_path=base, adapter_path=adapter, output_path=out)
    mlx.convert_lora_adapter(adapter, tmp_path / "converted", format, base)
    with pytest.warns(UserWarning, match=rf"'converted' is {TWICE} .* \(as 'adapter'\)"):
        mlx.load_model(file.weight_path, adapter_path=tmp_path / "converted")


def test_a_cast_is_the_same_adapter_but_another_scale_or_an_empty_one_is_not(fused, pairs, out):
    model = mlx.load_model(fused)
    with pytest.warns(UserWarning, match=TWICE):
        model.load_lora(packs.save_adapter(out / "cast", pairs, "mlx-lm", dtype="bfloat16"))
    model.swap_lora(packs.save_adapter(out / "undoing", pairs, alpha=-8))
    empty = packs.save_adapter(out / "empty", {key: (a, 0 * b) for key, (a, b) in pairs.items()})
    mlx.load_model(fuse(fused, empty, out / "fused"), adapter_path=empty)


def test_it_is_noticed_after_a_merge_in_memory(model, adapter):
    loaded = mlx.load_model(model, adapter_path=adapter).merge_lora()
    with pytest.warns(UserWarning, match=TWICE):
        loaded.load_lora(adapter)


@pytest.mark.parametrize(
    "command",
    [
        "eval --data rows.jsonl",
        "generate --prompt a --max-tokens 1",
        "train --data rows.jsonl --steps 1 --out out",
        "fuse --out out --check rows.jsonl",
        "gguf --out out",
    ],
)
def test_each_command_says_so_once(fused, monkeypatch, capsys, command):
    monkeypatch.chdir(fused.parent)
    warnings.simplefilter("always")
    chats.write_jsonl(fused.parent / "rows.jsonl", chats.echo_chats(2))
    assert main([*command.split(), "--model", "fused", "--adapter", "adapter", "--quiet"]) == 0
    assert capsys.readouterr().err.count(TWICE) == 1


@pytest.mark.parametrize("record", [7, {"version": 2, "adapters": []}, {"version": 1}])
def test_a_record_that_cannot_be_read_is_reported_and_the_model_loads(adapter, tmp_path, record):
    model = tiny.make_model(tmp_path / "odd")
    config = packs.read_json(model / "config.json") | {"pymlxc_fused_adapters": record}
    (model / "config.json").write_text(json.dumps(config))
    with pytest.warns(UserWarning, match="damaged or from a newer pymlxc"):
        mlx.load_model(model, adapter_path=adapter)
