"""A second kind of update, which rescales a weight's rows, needs no edit to the package."""

import dataclasses

import numpy as np
import pytest

from pymlxc import core as mx, nn
from pymlxc.nn import projection
from support.arrays import close, normal, rand
from support.backends import stack_projections


@dataclasses.dataclass
class RowScales:
    gains: mx.Array  # The weight's shape without its last axis.
    is_random = False

    def apply(self, site, *inputs):
        output = site.base_forward(*inputs)
        if isinstance(site, nn.Linear):
            return output * self.gains
        if isinstance(site, nn.Embedding):
            return output * mx.take(self.gains, inputs[0], 0)[..., None]
        return output * mx.expand_dims(mx.take(self.gains, inputs[1], 0), -2)

    def parameters(self):
        return {"gains": self.gains}

    def merged(self, weight):
        return weight * self.gains[..., None]


@pytest.mark.parametrize("rescaled", [False, True])
def test_stacked_projections_equal_those_apart(monkeypatch, rescaled):
    stack_projections(monkeypatch)
    layers = [nn.Linear(rand(width, 24, scale=0.3)) for width in (16, 8)]
    together, stacked = projection.Projections(layers), []

    def run(arrays, forward):
        x, a, b, gains = arrays
        layers[0].lora = nn.LoRALinear(layers[0], a, b, 1.5, 2, 3.0)
        layers[1].lora = RowScales(gains) if rescaled else None
        stacked.append(together.stacked(x) is not None)
        return forward(x)

    def both(forward):
        outputs, grads = mx.vjp(lambda arrays: run(arrays, forward), inputs, seeds)
        return [*outputs, *grads]

    inputs, seeds = [rand(5, 24), rand(2, 24), rand(16, 2), rand(8)], [rand(5, 16), rand(5, 8)]
    found = both(together.forward)
    assert stacked == [not rescaled]
    close(found, both(lambda x: [layer.forward(x) for layer in layers]), 1e-4)
    plain = normal(5, 24) @ normal(8, 24, scale=0.3).T
    close(found[1], plain * normal(8) if rescaled else plain, 1e-4)
    close(found[-1], (plain * normal(5, 8)).sum(0) * rescaled, 1e-4)


@pytest.mark.parametrize("bits", [0, 8])
@pytest.mark.parametrize("kind", [nn.Linear, nn.Embedding, nn.SwitchLinear])
def test_every_site_runs_an_update_and_merges_it(kind, bits):
    weight = rand(3, 8, 32) if kind is nn.SwitchLinear else rand(8, 32)
    site = kind(weight)
    if bits:
        codes, scales, biases = mx.quantize(weight, 32, bits)
        site = kind(codes, scales=scales, biases=biases, group_size=32, bits=bits)
    elif kind is nn.SwitchLinear:
        site.weight_t = mx.swapaxes(weight, -1, -2)
    assert list(site.parameters()) == (["weight", "scales", "biases"] if bits else ["weight"])
    site.lora = RowScales(rand(*weight.shape[:-1]))
    dense = site.dense_weight().numpy() * normal(*weight.shape[:-1])[..., None]
    ids, x = np.array([2, 0, 2]), normal(3, 1, 32)
    if kind is nn.Embedding:
        inputs, expected = [mx.array(ids)], dense[ids]
        close(site.lookup(*inputs), expected, 1e-4)
    elif kind is nn.Linear:
        inputs, expected = [mx.array(x)], x @ dense.T
    else:
        inputs, expected = [mx.array(x), mx.array(ids)], x @ dense[ids].swapaxes(1, 2)
    close(site.forward(*inputs), expected, 1e-4)

    site.merge(mx.DTYPE_FLOAT32)
    assert site.lora is None and getattr(site, "weight_t", None) is None
    assert list(site.parameters()) == ["weight"]
    close([site.weight, site.forward(*inputs)], [dense, expected], 1e-4)


def test_a_users_own_forward_is_never_bypassed():
    class Doubled(nn.LoRALinear):
        def forward(self, input):
            return super().forward(input) * 2

    class Bare:
        def forward(self, input):
            return layer.base_forward(input) * 2

    layer = nn.Linear(rand(8, 16))
    doubled = Doubled(layer, rand(2, 16), mx.zeros((8, 2)), 1.0, 2, 2.0)
    for layer.lora in (doubled, Bare()):
        close(layer.forward(rand(3, 16)), 2 * normal(3, 16) @ normal(8, 16).T, 1e-4)
