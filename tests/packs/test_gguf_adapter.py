"""`gguf --adapter`: the file is the one that a float32 fuse would give, made in one step."""

import threading

import gguf
import numpy as np
import pytest

import pymlxc as mlx
from pymlxc.common import Cancelled
from support import adapted, gguf_files, packs, tiny

pytestmark = pytest.mark.usefixtures("small_chunks")
KEY = "model.layers.0.self_attn.v_proj"


def export(model, out, adapter="", format="f16", **keywords):
    return mlx.quantize_model_pack_to_gguf(
        model_path=model, adapter_path=adapter, output_path=out, format=format, **keywords
    )


def content(file):
    reader = gguf.GGUFReader(file)
    keys = {name: field.contents() for name, field in reader.fields.items()}
    del keys["general.name"]
    return keys, {t.name: (t.tensor_type, t.data.tobytes()) for t in reader.tensors}


@pytest.mark.parametrize("case", adapted.CASES)
def test_one_step_equals_fusing_in_float32_and_runs_as_the_adapter(tmp_path, case):
    base, adapter = adapted.make(tmp_path, case)
    file = export("", tmp_path / "one", adapter).weight_path
    wide = {"dtype": "float32", "dequantize": True, "output_path": tmp_path / "fused"}
    mlx.fuse_lora_into_model_pack(model_path=base, adapter_path=adapter, **wide)
    assert content(file) == content(export(tmp_path / "fused", tmp_path / "two").weight_path)
    expected = gguf_files.logits(base, adapter_path=adapter)
    error = np.linalg.norm(gguf_files.logits(file) - expected)
    before = gguf_files.logits(base)
    assert error < 0.05 * np.linalg.norm(expected[:, : before.shape[1]] - before)


def test_a_reordered_tensor_is_written_and_measured_in_slices(
    model, adapter, tmp_path, monkeypatch
):
    whole = export(model, tmp_path / "whole", adapter, "q4_0")
    monkeypatch.setattr("pymlxc.packs.gguf.export._SLICE_VALUES", 700)
    sliced = export(model, tmp_path / "sliced", adapter, "q4_0")
    assert content(sliced.weight_path) == content(whole.weight_path)
    assert sliced.update_kept == pytest.approx(whole.update_kept)


def test_a_bfloat16_weight_is_rounded_once(model, tmp_path, out):
    weights = packs.load_pack(model) | {f"{KEY}.weight": np.ones((32, 64), np.float32)}
    tiny.save_weights(model / "model.safetensors", weights, "bfloat16")
    pair = np.ones((1, 64)), np.full((32, 1), 2**-9)  # bfloat16 has no 1 + 2**-9, float16 has
    result = export(model, out, packs.save_adapter(tmp_path / "a", {KEY: pair}, alpha=1))
    tensors = {t.name: t.data for t in gguf.GGUFReader(result.weight_path).tensors}
    assert (tensors["blk.0.attn_v.weight"] == 1 + 2**-9).all() and result.update_kept == 1
    provenance = packs.read_json(out / "quantize_provenance.json")
    assert provenance["adapter"]["hash"] == mlx.inspect_lora_adapter(tmp_path / "a").hash


def test_an_update_that_rounds_back_to_its_quantised_base_is_reported(model, tmp_path, recwarn):
    faint = packs.save_adapter(tmp_path / "faint", packs.random_pairs(model, deviation=0.01))
    base = gguf_files.export(model, "q4_0")
    with pytest.warns(UserWarning, match="survived rounding.*--format q8_0 or f16"):
        assert export(base, tmp_path / "same", faint, "q4_0").update_kept < 0.2
    assert export(base, tmp_path / "wide", faint).update_kept > 0.95
    # Off the grid, rounding adds noise but keeps the direction.
    assert export(model, tmp_path / "dense", faint, "q8_0").update_kept > 0.9
    assert not recwarn.list


@pytest.mark.parametrize("fault", ["overflow", "cancel", "misfit", "own folder"])
def test_a_failure_leaves_nothing(model, tmp_path, out, fault):
    pair = np.ones((1, 64)), np.full((48 if fault == "misfit" else 32, 1), 1e5)
    adapter, cancel = packs.save_adapter(tmp_path / "a", {KEY: pair}), threading.Event()
    if fault == "cancel":
        cancel.set()
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises((ValueError, Cancelled), match=r"too large|ancel|another shape|the inputs"):
        export(model, adapter if fault == "own folder" else out, adapter, cancel=cancel)
    assert sorted(tmp_path.rglob("*")) == before


def test_memory_follows_the_largest_tensor_not_the_model(tmp_path, out):
    model = tiny.make_model(tmp_path / "deep", num_hidden_layers=24)
    adapter = packs.save_adapter(tmp_path / "a", packs.random_pairs(model, ["up_proj"], rank=1))
    largest = max(values.nbytes for values in packs.load_pack(model).values())
    mlx.gc()
    mlx.reset_peak_memory()
    before = mlx.get_active_memory()
    export(model, out, adapter)
    assert largest <= mlx.get_peak_memory() - before < 4 * largest
