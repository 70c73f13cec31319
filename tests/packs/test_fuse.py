import errno
import os
import resource
import shutil
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from pymlxc import core as mx
from pymlxc.common import Cancelled
from pymlxc.common.records import from_json
from pymlxc.packs import (
    FuseLoRAOptions,
    LoRAFuseProvenance,
    fuse_lora_into_model_pack,
    quantize_model_pack,
)
from support import packs, tiny

pytestmark = [pytest.mark.usefixtures("small_chunks"), pytest.mark.filterwarnings("error")]
KEY = "model.layers.0.self_attn.q_proj"


def fuse(model, adapter, out, **keywords):
    return fuse_lora_into_model_pack(FuseLoRAOptions(model, adapter, out), **keywords)


@pytest.mark.parametrize("format", ["go-mlx", "mlx-lm", "peft"])
def test_the_update_is_added_and_nothing_else_changes(tmp_path, model, out, format):
    pairs = packs.random_pairs(model, packs.PROJECTIONS)
    result = fuse(model, packs.save_adapter(tmp_path / "a", pairs, format), out)
    expected = packs.load_pack(model)
    for key, (a, b) in pairs.items():
        expected[f"{key}.weight"] += 2 * b @ a
    fused = packs.load_pack(out)
    assert fused.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(fused[name], expected[name], atol=1e-6, rtol=0)
    assert result.fused_weights == 14 and result.survival > 0.999999 and result.pack.valid()


def test_shards_metadata_and_provenance(model, adapter, pairs, out):
    packs.shard(model)
    for name in ("chat_template.jinja", "merges.txt", "adapter_provenance.json", "README.md"):
        (model / name).write_text("old")
    result = fuse(model, adapter, out, labels={"run": "é"})
    assert set(os.listdir(model)) - set(os.listdir(out)) == {"README.md"}
    indexes = [packs.read_json(f / "model.safetensors.index.json") for f in (model, out)]
    assert indexes[0]["weight_map"] == indexes[1]["weight_map"]
    total = sum(values.nbytes for values in packs.load_pack(out).values())
    assert indexes[1]["metadata"]["total_size"] == total

    provenance = from_json(LoRAFuseProvenance, packs.read_json(out / "adapter_provenance.json"))
    assert provenance.version == 1 and provenance.labels == {"run": "é"}
    assert provenance.source_model.root == str(model) and provenance.adapter == result.adapter
    assert provenance.fused_weight_keys == sorted(f"{key}.weight" for key in pairs)
    assert [str(out / name) for name in provenance.output_weights] == result.weight_files
    assert result.weight_path == str(out / "model-00001-of-00003.safetensors")


def test_the_fused_pack_says_which_token_ends_a_turn(model, adapter, out):
    packs.write_piece_tokenizer(model, add_space=True)
    (model / "generation_config.json").write_text('{"eos_token_id": 2, "top_k": 5}')
    fuse(model, adapter, out)
    assert packs.read_json(out / "generation_config.json") == {"eos_token_id": [2, 3], "top_k": 5}


def test_a_model_without_a_tokenizer_fuses(tmp_path, adapter, out):
    assert (
        fuse(tiny.make_model(tmp_path / "bare", tokenizer=False), adapter, out).fused_weights == 4
    )


def test_a_link_does_not_carry_an_outside_file_into_the_pack(tmp_path, model, adapter, out):
    (tmp_path / "private").write_text("not for sharing")
    (model / "notes.txt").symlink_to(tmp_path / "private")
    with pytest.warns(UserWarning, match="not copied"):
        fuse(model, adapter, out)
    assert not (out / "notes.txt").exists()


@pytest.fixture
def ones(tmp_path):
    """A bfloat16 model whose first q_proj is all 1.0, and a maker of constant updates to it."""
    model = tiny.make_model(tmp_path / "ones", dtype="bfloat16")
    weights = packs.load_pack(model) | {f"{KEY}.weight": np.ones((64, 64), np.float32)}
    tiny.save_weights(model / "model.safetensors", weights, "bfloat16")

    def adding(value):
        pair = np.ones((1, 64)), np.full((64, 1), value)
        return model, packs.save_adapter(tmp_path / "constant", {KEY: pair}, alpha=1)

    return adding


def test_an_update_lost_to_bfloat16_is_reported(ones, out):
    with pytest.warns(UserWarning, match="only 0% .* float32"):
        result = fuse(*ones(0.001), out)
    assert result.survival == 0 and result.layer_survival == {f"{KEY}.weight": 0}
    assert set(packs.stored_dtypes(out).values()) == {"BF16"}


def test_float32_output_keeps_it(ones, out):
    assert fuse(*ones(0.001), out, dtype="float32").survival > 0.9999
    assert (packs.load_pack(out)[f"{KEY}.weight"] == np.float32(1.001)).all()
    assert set(packs.stored_dtypes(out).values()) == {"F32"}
    assert packs.read_json(out / "config.json")["torch_dtype"] == "float32"


def test_the_sum_is_rounded_once(ones, out):
    # Rounded to bfloat16 first, this update would be 2**-8: a tie, which goes back to 1.0.
    update = 2**-8 + 2**-18
    result = fuse(*ones(update), out)
    assert (packs.load_pack(out)[f"{KEY}.weight"] == 1 + 2**-7).all()
    assert result.survival == pytest.approx(1 - ((2**-7 - update) / update) ** 2)


def test_an_overflow_of_float16_is_refused(ones, out):
    with pytest.raises(ValueError, match=f"{KEY}.weight .* too large for float16"):
        fuse(*ones(1e5), out, dtype=mx.DTYPE_FLOAT16)
    assert not out.exists()


@pytest.fixture
def faint(tmp_path):
    """A 4-bit base with weights of deviation 0.02, and an update of deviation 0.0002."""
    dense = tiny.make_model(tmp_path / "dense")
    weights = {
        name: 0.16 * w if "proj" in name else w for name, w in packs.load_pack(dense).items()
    }
    tiny.save_weights(dense / "model.safetensors", weights, "bfloat16")
    quantize_model_pack(model_path=dense, output_path=tmp_path / "4bit")
    pairs = packs.random_pairs(dense, deviation=0.00005**0.5)
    a, b = pairs[KEY]
    adapter = packs.save_adapter(tmp_path / "faint", pairs)
    base = packs.dequantized(packs.load_pack(tmp_path / "4bit"), KEY)
    return SimpleNamespace(paths=(tmp_path / "4bit", adapter), base=base, update=2 * b @ a)


def kept(faint, weight):
    return 1 - np.square(weight - faint.base - faint.update).sum() / np.square(faint.update).sum()


def test_changed_layers_of_a_quantised_base_are_written_dense(faint, out):
    result = fuse(*faint.paths, out)
    fused, table = packs.load_pack(out), packs.read_json(out / "config.json")["quantization"]
    share = kept(faint, fused[f"{KEY}.weight"])
    assert share > 0.95 and result.layer_survival[f"{KEY}.weight"] == pytest.approx(share, 1e-4)
    assert table[KEY] is False and f"{KEY}.scales" not in fused and table["bits"] == 4
    untouched = "model.layers.0.mlp.up_proj.weight"
    np.testing.assert_array_equal(fused[untouched], packs.load_pack(faint.paths[0])[untouched])


def test_requantising_measures_and_reports_its_loss(faint, out):
    with pytest.warns(UserWarning, match="do not requantise"):
        result = fuse(*faint.paths, out, requantize=True)
    share = max(kept(faint, packs.dequantized(packs.load_pack(out), KEY)), 0)
    assert share < 0.2 and result.layer_survival[f"{KEY}.weight"] == pytest.approx(share, abs=1e-4)


def test_dequantising_gives_an_ordinary_model(faint, out):
    fuse(*faint.paths, out, dequantize=True, dtype="float32")
    assert set(packs.stored_dtypes(out).values()) == {"F32"}
    assert not any("quant" in key for key in packs.read_json(out / "config.json"))
    assert kept(faint, packs.load_pack(out)[f"{KEY}.weight"]) > 0.9999


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("", "required"),
        ("out.SafeTensors", "must be a folder"),
        ("out.gguf", "must be a folder"),
        ("model", "one of the inputs"),
        ("link", "one of the inputs"),
        ("used", "already holds weights"),
    ],
)
def test_the_output_rules(tmp_path, model, adapter, name, message):
    (tmp_path / "link").symlink_to(model)
    shutil.copytree(model, tmp_path / "used")
    with pytest.raises((ValueError, FileExistsError), match=message):
        fuse(model, adapter, name and tmp_path / name)


def test_a_scheme_that_we_cannot_decode_is_refused(model, adapter, out):
    tiny.edit_json(model / "config.json", quantization_config={"quant_method": "gptq", "bits": 4})
    with pytest.raises(ValueError, match="gptq"):
        fuse(model, adapter, out)


def test_cancelling_leaves_nothing(tmp_path, model, adapter, out):
    cancel = threading.Event()
    cancel.set()
    with pytest.raises(Cancelled):
        fuse(model, adapter, out, cancel=cancel)
    assert sorted(os.listdir(tmp_path)) == ["adapter", "model"]


def test_too_little_space_is_refused_before_the_work(model, adapter, out, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(OSError, match="bytes needed, 1,000 free") as caught:
        fuse(model, adapter, out)
    assert caught.value.errno == errno.ENOSPC


@pytest.mark.parametrize("command", ["fuse", "gguf"])
def test_a_disk_that_fills_midway_gives_one_line_and_leaves_nothing(model, adapter, out, command):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    flags = ["--model", model, "--out", out, "--quiet"]
    flags += ["--adapter", adapter] if command == "fuse" else []
    done = subprocess.run(
        [sys.executable, "-B", "-m", "pymlxc", command, *flags],
        preexec_fn=limit_file_size,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (2, f"pymlxc: error: {out}: File too large\n")
    assert sorted(os.listdir(out.parent)) == ["adapter", "model"]


@pytest.mark.parametrize("operation", ["fuse", "quantize"])
def test_memory_follows_the_largest_tensor_not_the_model(tmp_path, out, operation):
    model = tiny.make_model(tmp_path / "deep", num_hidden_layers=40, tokenizer=False)
    adapter = packs.save_adapter(tmp_path / "a", packs.random_pairs(model, ["q_proj"], rank=1))
    largest = max(values.nbytes for values in packs.load_pack(model).values())
    mx.gc()  # Or earlier tests' arrays may go in the middle of the measurement.
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    if operation == "fuse":
        fuse(model, adapter, out)
    else:
        quantize_model_pack(model_path=model, output_path=out, bits=8, group_size=32)
    assert largest <= mx.get_peak_memory() - before < 4 * largest


@pytest.mark.parametrize("requantize", [False, True])
@pytest.mark.filterwarnings("ignore:only .* survived")
def test_float32_output_widens_the_scales_of_a_quantised_base(tmp_path, adapter, out, requantize):
    dense, base = tiny.make_model(tmp_path / "dense", dtype="bfloat16"), tmp_path / "base"
    quantize_model_pack(model_path=dense, output_path=base)
    fuse_lora_into_model_pack(
        model_path=base,
        adapter_path=adapter,
        output_path=out,
        dtype="float32",
        requantize=requantize,
    )
    assert set(packs.stored_dtypes(out).values()) == {"F32", "U32"}
    before, after = (packs.dequantized(packs.load_pack(pack), "lm_head") for pack in (base, out))
    np.testing.assert_array_equal(after, before)


def test_a_bare_path_is_not_taken_for_options(model):
    with pytest.raises(TypeError, match="as keywords"):
        fuse_lora_into_model_pack(model)


def test_dequantised_experts_get_back_the_names_that_transformers_reads(tmp_path, out):
    dense, base = tiny.make_model(tmp_path / "dense", "gemma4_moe"), tmp_path / "base"
    quantize_model_pack(model_path=dense, output_path=base, bits=8)
    adapter = packs.save_adapter(tmp_path / "adapter", packs.random_pairs(dense, deviation=0.01))
    fuse_lora_into_model_pack(
        model_path=base, adapter_path=adapter, output_path=out, dequantize=True
    )
    original, fused = packs.load_pack(dense), packs.load_pack(out)
    assert fused.keys() == original.keys()
    for name, values in original.items():
        np.testing.assert_allclose(fused[name], values, atol=0.01)


def test_a_damaged_generation_config_is_named_where_it_lies(model, adapter, out):
    (model / "generation_config.json").write_text("{")
    with pytest.raises(ValueError, match=r"model.generation_config\.json"):
        fuse_lora_into_model_pack(model_path=model, adapter_path=adapter, output_path=out)
