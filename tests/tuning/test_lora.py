"""An adapter whose layers its owner has put on, or taken off, by hand."""

import pytest

import pymlxc as mlx
from support import tiny


@pytest.fixture
def adapter(tmp_path):
    return mlx.new_lora(mlx.load_model(tiny.make_model(tmp_path)))


def switched_on(adapter):
    return [layer.base.lora is layer for layer in adapter.layers.values()]


def test_a_hand_built_adapter_comes_back_on_and_merges(adapter):
    model = adapter.model
    own = model.adapter = mlx.LoRAAdapter(dict(adapter.layers), adapter.config, model)
    with own.disabled():
        assert not any(switched_on(own))
    assert all(switched_on(own))
    own.merge()
    assert model.adapter is None and not own.layers


def test_disabling_restores_just_the_layers_that_were_on(adapter):
    next(iter(adapter.layers.values())).base.lora = None
    before = switched_on(adapter)
    with adapter.disabled():
        assert not any(switched_on(adapter))
    assert switched_on(adapter) == before and any(before)
