"""Several Linear layers on one input, which a backend may train as one layer with one adapter."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from pymlxc import core as mx
from pymlxc.core import Array, kernels
from pymlxc.nn.linear import Linear
from pymlxc.nn.lora import LoRALinear, adapted, kept_share
from pymlxc.nn.stack import Stack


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
    """Layers that are computed together wherever a backend can."""

    def __init__(self, layers: Sequence[Linear]) -> None:
        self.layers = layers
        self.widths = [layer.out_features for layer in layers]
        self._ends = list(itertools.accumulate(self.widths))
        multiple = kernels.choices().stack_multiple
        self._stack = Stack(layers) if multiple and Stack.fits(layers, multiple) else None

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

    def stacked(self, x: Array, activation: str = "") -> Array | None:
        """The outputs side by side, or `gated_halves` of them, if they can be one product now."""
        return self._stack.forward(x, activation) if self._stack else None
