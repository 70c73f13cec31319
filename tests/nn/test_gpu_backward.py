"""The backward passes that are written out for GPUs, against automatic differentiation."""

import pytest

from pymlxc import core as mx
from pymlxc import nn
from pymlxc.core import kernels
from pymlxc.nn.activation import gated
from pymlxc.nn.projection import project_together
from support.arrays import close, rand


@pytest.fixture
def both_ways(monkeypatch):
    """They are made of plain ops, so any device can run them."""
    monkeypatch.setattr(kernels, "enabled", False)
    used = []
    real = mx.custom_vjp
    monkeypatch.setattr(mx, "custom_vjp", lambda *pair: used.append(1) or real(*pair))

    def compare(fn, *inputs):
        seeds = [rand(*output.shape, seed=7 + i) for i, output in enumerate(fn(list(inputs)))]
        plain = mx.vjp(fn, inputs, seeds)
        assert not used
        monkeypatch.setattr(kernels, "training_on_gpu", lambda: True)
        written_out = mx.vjp(fn, inputs, seeds)
        assert used
        close([*written_out[0], *written_out[1]], [*plain[0], *plain[1]], 1e-4)

    return compare


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_gated_activations(both_ways, activation):
    both_ways(lambda xs: [gated(*xs, activation)], rand(5, 33, scale=4), rand(33, 5).T)


@pytest.mark.parametrize("adapted", [(), (1,), (0, 2)])
def test_projections_of_one_input(both_ways, adapted):
    layers = [nn.Linear(rand(width, 11, scale=0.3)) for width in (7, 11, 5)]
    params = []
    for index in adapted:
        layer = layers[index]
        layer.lora = nn.new_lora_linear(layer, 3, alpha=1.0 + 4 * index)
        params += [rand(3, 11, seed=index), rand(layer.out_features, 3)]

    def project(arrays):
        for place, index in enumerate(adapted):
            layers[index].lora.set_params(*arrays[1 + 2 * place : 3 + 2 * place])
        return project_together(arrays[0], layers)

    both_ways(project, rand(2, 9, 11), *params)
