"""Several Linear layers on one input, which a backend may train as one layer with one adapter."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from pymlxc import core as mx
from pymlxc.core import Array, kernels
from pymlxc.core.arrays import identity
from pymlxc.nn.linear import Linear
from pymlxc.nn.lora import LoRALinear, adapted, kept_share, working_dtype


class Factors(NamedTuple):
    """A base, and any adapter's A, B, scale and the share that its dropout keeps."""

    base: Linear
    a: Array | None = None
    b: Array | None = None
    scale: float = 1.0
    keep: float = 1.0


def plain_factors(layer: Linear) -> Factors | None:
    """The layer as a kernel takes it, unless a subclass or its update makes it more than LoRA."""
    lora = layer.lora
    if type(layer) is not Linear:
        return None
    if lora is None:
        return Factors(layer)
    if type(lora) is LoRALinear and lora.base is layer:
        return Factors(layer, lora.a, lora.b, lora.scale, kept_share(lora))
    return None


class Projections:
    """Stacked layers' weights become views of one matrix, so that none is held twice."""

    def __init__(self, layers: Sequence[Linear]) -> None:
        self.layers = layers
        self.widths = [layer.out_features for layer in layers]
        self._ends = list(itertools.accumulate(self.widths))
        self._weight: Array | None = None
        self._multiple = kernels.choices().stack_multiple
        if self._multiple and all(map(self._can_stack, layers)):
            self._weight = mx.concatenate([layer.weight for layer in layers])
            views = mx.split(self._weight, self._ends[:-1])
            mx.eval(*views)
            for layer, view in zip(layers, views, strict=True):
                layer.weight = view
        self._identities = self._identify()

    def forward(self, x: Array) -> list[Array]:
        """`[layer.forward(x) for layer in layers]`."""
        stacked = self.stacked(x)
        if stacked is not None:
            return mx.split(stacked, self._ends[:-1], axis=-1)
        return self._together(x) or [layer.forward(x) for layer in self.layers]

    def _together(self, x: Array) -> list[Array] | None:
        """The outputs from one op, if the updates are plain LoRA with the same settings."""
        found = [each for each in map(plain_factors, self.layers) if each]
        if len(found) < len(self.layers):
            return None
        layers = [(each.base, each.a, each.b) for each in found]
        settings = {(each.scale, each.keep) for each in found if each.a is not None}
        return None if len(settings) > 1 else adapted(x, layers, *min(settings, default=(1.0, 1.0)))

    def stacked(self, x: Array) -> Array | None:
        """The outputs side by side, if they can be computed as one now."""
        weight = self._weight
        if weight is None or weight.dtype is not x.dtype or not kernels.training():
            return None
        if not (kernels.choices().stack_multiple and kernels.suit(x)) or x.dim(-1) % self._multiple:
            return None
        # Merging an adapter replaces weights, and a caller may change a layer too.
        if self._identify() != self._identities:
            self._weight = None  # or full fine-tuning would keep the first weights alive
        if self._weight is None or not all(map(self._can_stack, self.layers)):
            return None
        params, blocks, scales, rank = [], [], set(), 0
        for layer, width, end in zip(self.layers, self.widths, self._ends, strict=True):
            if layer.lora is None:
                continue
            if not (hasattr(layer.lora, "low_rank") and (factors := layer.lora.low_rank())):
                return None
            a, b, scale = factors
            params += [a.astype(x.dtype), b.astype(x.dtype)]
            # The update's outputs, and its share of the ranks of all.
            blocks.append((slice(end - width, end), slice(rank, rank + a.dim(0))))
            scales.add(scale)
            rank += a.dim(0)
        if not params:
            return x @ weight.T
        if len(scales) > 1 or working_dtype(x.dtype) is not x.dtype:
            return None
        output = _adapted(x.reshape(-1, x.dim(-1)), weight, params, blocks, scale)
        return output.reshape(*x.shape[:-1], -1)

    def _can_stack(self, layer: Linear) -> bool:
        is_plain = layer.scales is None and layer.bias is None
        fits = layer.out_features % self._multiple == 0
        return is_plain and fits and layer.weight.dtype is self.layers[0].weight.dtype

    def _identify(self) -> list[int]:
        return [identity(layer.weight) for layer in self.layers]


def _adapted(
    x: Array, weight: Array, params: list[Array], blocks: list[tuple[slice, slice]], scale: float
) -> Array:
    """LoRA with the As stacked and the Bs as the `blocks` of one matrix.

    Automatic differentiation would spend kernels on scaling and on adding up x's gradients. Here
    the products do both.
    """

    def forward(inputs: list[Array]) -> list[Array]:
        x, a = inputs[0], mx.concatenate(inputs[1::2])
        b = mx.zeros((weight.dim(0), a.dim(0)), x.dtype)
        for block, own in zip(blocks, inputs[2::2], strict=True):
            b[block] = own
        low = x @ a.T
        return [mx.addmm(x @ weight.T, low, b.T, scale), low, a, b]

    def backward(inputs: list[Array], seeds: list[Array], outputs: list[Array]) -> list[Array]:
        x, seed, (_, low, a, b) = inputs[0], seeds[0], outputs
        d_low = seed @ b
        # With beta 0, the first argument only lends its shape.
        d_a, d_b = mx.addmm(a, d_low.T, x, scale, 0.0), mx.addmm(b, seed.T, low, scale, 0.0)
        grads = [grad for block in blocks for grad in (d_a[block[1]], d_b[block])]
        return [mx.addmm(seed @ weight, d_low, a, scale), *grads]

    return mx.custom_vjp(forward, backward)([x, *params])[0]
