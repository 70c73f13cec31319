import json

import numpy as np
import pytest

from pymlxc.packs.layout import canonical_name
from pymlxc.packs.weights import PackWeights
from support import packs, tiny

INDEX = "model.safetensors.index.json"
FIRST_SHARD = "model-00001-of-00003.safetensors"


def rename_in_index(model, name):
    text = (model / INDEX).read_text()
    (model / INDEX).write_text(text.replace(json.dumps(FIRST_SHARD), json.dumps(name)))


def test_shards_read_as_the_single_file_did_and_stray_files_are_ignored(model):
    expected = packs.load_pack(model)
    packs.shard(model)
    tiny.save_weights(model / "consolidated.safetensors", {"output": np.zeros(2)})
    weights = PackWeights(model)
    assert len(weights.files) == 3 and weights.specs.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(weights.read(name).numpy(), values)


def test_a_stale_index_an_adapter_and_macos_leftovers_do_not_hide_the_model(model, pairs):
    packs.save_adapter(model, pairs)
    (model / "._model.safetensors").write_bytes(b"\0\5\26\7")
    assert PackWeights(model).files == [model / "model.safetensors"]
    (model / INDEX).write_text(json.dumps({"weight_map": {"a": FIRST_SHARD}}))
    assert PackWeights(model).files == [model / "model.safetensors"]


@pytest.mark.parametrize("route", ["parent", "absolute", "link", "linked folder"])
def test_an_index_cannot_lead_out_of_the_folder(model, tmp_path, route):
    outside = (packs.shard(model) / FIRST_SHARD).rename(tmp_path / FIRST_SHARD)
    (model / FIRST_SHARD).symlink_to(outside)
    (model / "up").symlink_to(tmp_path)
    names = {"parent": f"../{FIRST_SHARD}", "absolute": str(outside), "link": FIRST_SHARD}
    rename_in_index(model, names.get(route, f"up/{FIRST_SHARD}"))
    with pytest.raises(ValueError, match="leads out of the model's folder"):
        PackWeights(model)


def test_the_hub_caches_own_links_are_followed_and_no_others(tmp_path):
    repository = tmp_path / "models--owner--name"
    model = packs.shard(tiny.make_model(repository / "snapshots" / "abc", tokenizer=False))
    (repository / "blobs").mkdir()
    (model / FIRST_SHARD).rename(repository / "blobs" / "1")
    (model / FIRST_SHARD).symlink_to("../../blobs/1")
    assert len(PackWeights(model).files) == 3
    (repository / "blobs" / "1").rename(tmp_path / "1")
    (model / FIRST_SHARD).unlink()
    (model / FIRST_SHARD).symlink_to("../../blobs/../../1")
    with pytest.raises(ValueError, match="leads out"):
        PackWeights(model)


def test_a_missing_or_repeated_shard_is_named(model):
    packs.shard(model)
    (model / "copy.safetensors").write_bytes((model / FIRST_SHARD).read_bytes())
    rename_in_index(model, "gone.safetensors")
    with pytest.raises(FileNotFoundError, match=r"missing files: gone\.safetensors"):
        PackWeights(model)
    (model / INDEX).unlink()
    with pytest.raises(ValueError, match="both hold"):
        PackWeights(model)


def test_an_adapter_given_as_a_model_says_so(adapter):
    with pytest.raises(FileNotFoundError, match="only an adapter"):
        PackWeights(adapter)


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ("model.language_model.layers.0.mlp.up_proj", "model.layers.0.mlp.up_proj"),
        ("language_model.model.norm.weight", "model.norm.weight"),
        ("language_model.lm_head.weight", "lm_head.weight"),
        ("layers.3.self_attn.q_proj", "model.layers.3.self_attn.q_proj"),
        ("model.vision_tower.layers.0.weight", "model.vision_tower.layers.0.weight"),
    ],
)
def test_canonical_names(stored, expected):
    assert canonical_name(stored) == expected
