"""Layers that hold a weight, and the updates that change what they compute."""

from collections.abc import Callable
from typing import Any, Protocol
from weakref import WeakMethod

from pymlxc import core as mx
from pymlxc.core import Array, DType
from pymlxc.core.quantized import mode_of


class Update(Protocol):
    """What a site's slot holds."""

    @property
    def is_random(self) -> bool:
        """Whether equal inputs can give different outputs in training, as under dropout."""

    def apply(self, site: Any, /, *inputs: Any) -> Array:
        """The output in place of `site.base_forward(*inputs)`."""

    def parameters(self) -> dict[str, Array]:
        """The arrays to train, by the suffix that follows the site's name."""

    def merged(self, weight: Array, /) -> Array:
        """The dense float32 weight that needs no update, from the site's own."""


class Site:
    """A weight [..., out, in], which is packed codes if there are scales, and one update's slot."""

    weight: Array
    scales: Array | None
    biases: Array | None
    group_size: int
    bits: int
    lora: Update | None
    _after_merging: "WeakMethod[Callable[[], None]] | None" = None  # Set by a stack that holds it.

    @property
    def out_features(self) -> int:
        return self.weight.dim(-2)

    @property
    def in_features(self) -> int:
        if self.scales is None:
            return self.weight.dim(-1)
        return self.scales.dim(-1) * (self.group_size if self.group_size > 0 else 64)

    def parameters(self) -> dict[str, Array]:
        """The site's own arrays, by their suffixes in a checkpoint."""
        arrays = {n: getattr(self, n, None) for n in ("weight", "bias", "scales", "biases")}
        return {name: array for name, array in arrays.items() if array is not None}

    def dense_weight(self, dtype: DType = DType.FLOAT32) -> Array:
        """The weight [..., out, in], dequantised if need be."""
        if self.scales is None:
            return self.weight.astype(dtype)
        return mx.dequantize(*self._quantized(), self.group_size, self.bits, dtype, self.mode)

    def merge(self, dtype: DType = DType.FLOAT32) -> None:
        """Fold any update into the weight, which becomes dense in `dtype`, and empty the slot."""
        if self.lora is not None:
            merged = self.lora.merged(self.dense_weight()).astype(dtype)
            mx.eval(merged)
            self.weight, self.scales, self.biases, self.lora = merged, None, None, None
            self.group_size = self.bits = 0
            if self._after_merging and (tell := self._after_merging()):
                tell()

    @property
    def mode(self) -> str:
        """The kind of quantisation, as `quantize` names it."""
        if self.scales is None:
            return "affine"
        return mode_of(self.scales.dtype, self.group_size, self.bits)

    def _quantized(self) -> tuple[Array, Array, Array | None]:
        if self.scales is None or (self.biases is None and self.mode == "affine"):
            raise ValueError("a quantised layer needs both scales and biases")
        return self.weight, self.scales, self.biases
