"""A LoRA config means what its caller last said, and is never passed over in silence."""

from dataclasses import replace

import numpy as np
import pytest

import pymlxc as mlx
from pymlxc import inference
from pymlxc.packs.families import FAMILIES
from support import tiny

ROWS = [{"input_ids": [3, 4, 5, 6]}]
QV = ["q_proj", "v_proj"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("model"))


def ends(adapter):
    return sorted({name.rpartition(".")[2] for name in adapter.layers})


@pytest.mark.parametrize(
    ("made", "later", "scale", "targets"),
    [
        ({}, {"scale": 4.0, "target_layers": ["k_proj"]}, 4, ["k_proj"]),
        ({"alpha": 8, "target_keys": ["o_proj"]}, {"scale": 3, "target_layers": QV}, 3, QV),
        ({"scale": 3}, {"rank": 2}, 3, QV),
        ({"scale": 3}, {"alpha": 4, "target_keys": ["o_proj"]}, 0.5, ["o_proj"]),
        ({}, {"rank": 4}, 4, QV),
    ],
)
def test_a_field_that_is_assigned_later_is_honoured(folder, made, later, scale, targets):
    config = mlx.LoRAConfig(**made)
    for name, value in later.items():
        setattr(config, name, value)
    assert config.scale == scale
    for each in (config, *([] if "alpha" in made else [replace(mlx.LoRAConfig(**made), **later)])):
        adapter = mlx.new_lora(mlx.load_model(folder), each)
        assert ({layer.scale for layer in adapter.layers.values()}, ends(adapter)) == (
            {scale},
            targets,
        )


def test_the_family_chooses_only_the_targets_that_were_not_given(folder, monkeypatch):
    def targets(config):
        net = mlx.training_model(mlx.load_model(folder))
        family = replace(net.config.family, default_targets=("up_proj", "absent"))
        monkeypatch.setitem(FAMILIES, "llama", family)
        return ends(net.apply_lora(config))

    grown = mlx.LoRAConfig()
    grown.target_layers.append("k_proj")
    for unstated in (None, mlx.LoRAConfig(rank=2), inference.LoRAConfig(), mlx.SFTConfig().lora):
        assert targets(unstated) == ["up_proj"]
    assert targets(mlx.LoRAConfig(target_keys=QV)) == QV
    assert targets(grown) == ["k_proj", *QV]
    assert len(targets(mlx.LoRAConfig(target_keys=["all-linear"]))) == 7


def test_a_config_equal_to_the_default_is_not_passed_over_in_silence(folder):
    model = mlx.load_model(folder)
    model.train_sft(ROWS, lora=mlx.LoRAConfig(rank=4, target_keys=["o_proj"]))
    model.train_sft(ROWS)
    with pytest.warns(UserWarning, match=r"rank 4, not 8; targets \['o_proj'\]"):
        model.train_sft(ROWS, lora=mlx.LoRAConfig(8, 16, target_keys=QV))


def test_resume_path_takes_an_adapter_as_it_was_saved(folder, tmp_path):
    own = mlx.LoRAConfig(rank=2, alpha=3, target_keys=["o_proj"])
    first = mlx.load_model(folder).train_sft(
        ROWS, lora=own, save_path=tmp_path / "bare", checkpoint_dir=tmp_path / "run"
    )
    again = mlx.load_model(folder).train_sft(ROWS, resume_path=tmp_path / "bare")
    assert (again.adapter.config.rank, again.adapter.config.alpha) == (2, 3)
    assert again.losses[0] < first.losses[0]
    with pytest.warns(UserWarning, match="nothing is left to train"):
        mlx.load_model(folder).train_sft(ROWS, resume_path=tmp_path / "run")


def test_every_weight_file_of_an_adapter_is_read(folder, tmp_path):
    adapter = mlx.new_lora(mlx.load_model(folder))
    adapter.save(tmp_path)
    tensors = {name: mlx.array(np.array(a.numpy())) for name, a in adapter.parameters().items()}
    names = sorted(tensors)
    for file, part in (("adapter", names[:3]), ("more", names[3:])):
        mlx.save_safetensors(tmp_path / f"{file}.safetensors", {n: tensors[n] for n in part})
    assert mlx.load_model(folder).load_lora(tmp_path).sorted_names() == adapter.sorted_names()
    adapter.save(tmp_path / "older.safetensors")
    with pytest.warns(UserWarning, match="not older.safetensors"):
        mlx.load_model(folder).load_lora(tmp_path)


def test_an_adapter_that_is_built_by_hand_saves_steps_and_merges(tmp_path):
    base = mlx.new_linear(mlx.zeros((3, 2)))
    layer = mlx.new_lora_linear(base, 1, 4.0)

    class Own:
        def new_cache(self):
            return []

        def forward_masked(self, tokens, mask, caches):
            assert mask.shape == (2, 1, 2, 2) and mask.numpy()[1, 0, 1].tolist() == [0, -np.inf]
            return layer.forward(mlx.ones((*tokens.shape, 2)))

    layers = {"model.layers.0.self_attn.q_proj": layer}
    mlx.LoRAAdapter(layers).save(tmp_path)
    info = mlx.inspect_lora_adapter(tmp_path)
    assert (info.rank, info.alpha) == (1, 4)
    adapter, optimizer = mlx.LoRAAdapter(layers, model=Own()), mlx.new_adamw(0.1)
    losses = [adapter.step(mlx.Batch([[0, 1], [2]]), [[1, 1], [1]], optimizer) for _ in range(2)]
    assert losses[0].item() == pytest.approx(np.log(3)) and losses[1].item() < losses[0].item()
    change = layer.delta().numpy()
    adapter.merge()
    np.testing.assert_allclose(base.weight.numpy(), change)
    assert adapter.total_params() == mlx.LoRAAdapter().total_params() == 0


def test_inspection_hashes_a_lone_weight_file_without_parsing_it(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"rank": 16, "lora_layers": ["q_proj"]}')
    hashes = set()
    for content in (b"one stub", b"another"):
        (tmp_path / "adapter.safetensors").write_bytes(content)
        info = mlx.inspect_lora_adapter(tmp_path)
        assert info.rank == 16
        hashes.add(info.hash)
    assert len(hashes) == 2
