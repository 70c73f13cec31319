"""The backward passes that are written out for GPUs, against automatic differentiation."""

import pytest

from pymlxc import core as mx, nn
from pymlxc.core import kernels
from pymlxc.core.kernels import gpu, table
from pymlxc.nn.activation import gated
from pymlxc.nn.projection import Projections
from pymlxc.nn.routing import mix, route
from support.arrays import close, rand
from support.backends import stack_projections


@pytest.fixture
def both_ways(monkeypatch):
    """They are made of plain ops, so any device can run them."""
    monkeypatch.setattr(table, "enabled", True)
    used, real = [], mx.custom_vjp
    for module in (mx, gpu):
        monkeypatch.setattr(module, "custom_vjp", lambda *pair: used.append(1) or real(*pair))

    def compare(fn, *inputs):
        seeds = [rand(*output.shape, seed=7 + i) for i, output in enumerate(fn(list(inputs)))]
        monkeypatch.setattr(table, "enabled", False)
        plain = mx.vjp(fn, inputs, seeds)
        assert not used
        monkeypatch.setattr(table, "enabled", True)
        written_out = mx.vjp(fn, inputs, seeds)
        assert used
        close([*written_out[0], *written_out[1]], [*plain[0], *plain[1]], 1e-4)

    return compare


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_gated_activations(both_ways, monkeypatch, activation):
    monkeypatch.setattr(gpu, "in_use", lambda: True)
    both_ways(lambda xs: [gated(*xs, activation)], rand(5, 33, scale=4), rand(33, 5).T)


@pytest.mark.parametrize("mode", ["affine", "mxfp4"])
@pytest.mark.parametrize("tokens", [3, 40])
def test_tokens_through_quantised_experts(both_ways, monkeypatch, mode, tokens):
    monkeypatch.setattr(gpu, "in_use", lambda: True)
    codes, scales, *biases = mx.quantize(rand(5, 64, 64, scale=0.1), 32, 4, mode)
    stack = nn.SwitchLinear(codes, None, scales, *biases, group_size=32, bits=4)
    chosen, shares = route(rand(1, tokens, 5, seed=1), 2)
    both_ways(lambda xs: [mix(xs[0], chosen, shares, stack.forward)], rand(1, tokens, 64))


@pytest.mark.parametrize("adapted", [(1,), (0, 2), (0, 1, 2)])
def test_stacked_projections(both_ways, monkeypatch, adapted):
    stack_projections(monkeypatch)
    layers = [nn.Linear(rand(width, 24, scale=0.3)) for width in (16, 24, 8)]
    together, params = Projections(layers), []
    for index in adapted:
        layer, rank = layers[index], 3 + index
        layer.lora = nn.new_lora_linear(layer, rank, alpha=1.5 * rank)
        params += [rand(rank, 24, seed=index), rand(layer.out_features, rank)]

    def project(arrays):
        for place, index in enumerate(adapted):
            layers[index].lora.set_params(*arrays[1 + 2 * place : 3 + 2 * place])
        return together.forward(arrays[0])

    both_ways(project, rand(2, 9, 24), *params)


@pytest.mark.parametrize("change", ["weight", "bias", "scale"])
def test_projections_that_cannot_be_stacked_run_alone(monkeypatch, change):
    stack_projections(monkeypatch)
    monkeypatch.setattr(kernels, "training", lambda: True)
    layers = [nn.Linear(rand(8, 16, seed=seed)) for seed in range(2)]
    together, x = Projections(layers), rand(3, 16)
    for layer in layers:
        layer.lora = nn.new_lora_linear(layer, 2, alpha=2)
        layer.lora.b = rand(8, 2)
    assert together.stacked(x) is not None
    if change == "weight":
        layers[1].weight = rand(8, 16, seed=5)
    elif change == "bias":
        layers[1].bias = rand(8)
    else:
        layers[1].lora.scale = 3.0
    close(together.forward(x), [layer.forward(x) for layer in layers], 1e-5)
