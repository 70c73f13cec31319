"""Weight-decomposed low-rank adaptation of one Linear layer (Liu and others, 2024)."""

import dataclasses
from collections.abc import Callable

from pymlxc import core as mx
from pymlxc.core import Array, DType, trace
from pymlxc.core.arrays import identity
from pymlxc.nn.lora import LoRALinear


class DoRALinear(LoRALinear):
    """LoRA whose weight's rows are then scaled to the lengths in `magnitude` [out]."""

    def __init__(self, lora: LoRALinear, magnitude: Array | None = None) -> None:
        """Without `magnitude`, the rows keep the base's lengths."""
        super().__init__(**{f.name: getattr(lora, f.name) for f in dataclasses.fields(lora)})
        self._kept: dict[str, tuple[list[Array], Array]] = {}
        squares = self._base_squares()
        self.magnitude = mx.sqrt(squares) if magnitude is None else magnitude

    def forward(self, input: Array) -> Array:
        sources = self.base.weight, self.a, self.b, self.magnitude
        gains = self._cached("gains", self._gains, *sources)
        output = super().forward(input) * gains
        if self.base.bias is not None:
            output = output + self.base.bias * (1 - gains)
        return output.astype(input.dtype)

    def parameters(self) -> dict[str, Array]:
        return super().parameters() | {"magnitude": self.magnitude}

    def merged(self, weight: Array) -> Array:
        return super().merged(weight) * self._gains()[:, None]

    def trainable_params(self) -> list[Array]:
        """`[a, b, magnitude]`."""
        return [self.a, self.b, self.magnitude]

    def set_params(
        self, a_weights: Array, b_weights: Array, magnitude: Array | None = None
    ) -> None:
        super().set_params(a_weights, b_weights)
        self.magnitude = self.magnitude if magnitude is None else magnitude
        self._kept.pop("gains", None)

    def param_count(self) -> int:
        return super().param_count() + self.magnitude.size

    def _gains(self) -> Array:
        """`magnitude` over the rows' lengths, which the paper takes as constants.

        |W + BA|^2 = |W|^2 + 2 <W, BA> + |BA|^2 needs no dense copy of the weight.
        """
        a, b = (mx.stop_gradient(matrix).astype(DType.FLOAT32) for matrix in (self.a, self.b))
        b, product = b * self.scale, dataclasses.replace(self.base, bias=None).base_forward(a)
        squares = self._base_squares() + mx.sum(b * (2 * product.T + b @ (a @ a.T)), -1)
        return self.magnitude.astype(DType.FLOAT32) / mx.sqrt(mx.maximum(squares, 1e-24))

    def _base_squares(self) -> Array:
        base = self.base
        return self._cached("base", lambda: mx.sum(mx.square(base.dense_weight()), -1), base.weight)

    def _cached(self, name: str, compute: Callable[[], Array], *sources: Array) -> Array:
        """`compute()`, kept for as long as its sources stay, as they do while generating."""
        earlier, value = self._kept.get(name, ([], None))
        if value is None or list(map(identity, earlier)) != list(map(identity, sources)):
            value = compute()
            if not trace.is_tracing():
                mx.eval(value)
                self._kept[name] = [source.clone() for source in sources], value
        return value
