from dataclasses import replace

import pytest

from pymlxc.packs.config import parse_config
from pymlxc.packs.families import FAMILIES
from pymlxc.packs.families.family import Family, GGUFForm
from pymlxc.packs.gguf.architecture import check_exportable
from pymlxc.packs.layers import attention_layers
from support.tiny import make_config


def test_a_family_needs_only_its_entry_in_the_registry(monkeypatch):
    def layers(text):
        first, *others = attention_layers(text)
        return [replace(first, mixer="convolution"), *others]

    defaults = {"head_dim": 6}
    form = GGUFForm("hybrid", assumes=("head_dim",))
    family = Family(defaults, frozenset(), aliases=("hybrid_text",), read_layers=layers, gguf=form)
    monkeypatch.setitem(FAMILIES, "hybrid", family)
    config = parse_config(make_config(model_type="hybrid_text"))
    assert (config.architecture, config.family) == ("hybrid", family)
    found = [(layer.mixer, layer.head_dim) for layer in config.layers]
    assert found == [("convolution", 6), ("attention", 6)]
    with pytest.raises(ValueError, match="cannot run hybrid with this setting of head_dim"):
        check_exportable(config)


@pytest.mark.parametrize(("name", "kind"), [("gemma4", "mlp"), ("gemma4_moe", "mlp_and_experts")])
def test_every_layer_names_its_blocks(name, kind):
    layers = parse_config(make_config(name)).layers
    assert {(layer.mixer, layer.feed_forward) for layer in layers} == {("attention", kind)}
