"""Layers with frozen weights, dense or quantised. Each returns its input's dtype."""

import dataclasses
from typing import cast

from pymlxc import core as mx
from pymlxc.core import Array, DType, indexing, kernels
from pymlxc.core.arrays import live
from pymlxc.core.products import project
from pymlxc.core.quantized import checked_layout
from pymlxc.nn.site import Site, Update


@dataclasses.dataclass(eq=False, repr=False)
class Linear(Site):
    """`x @ weight.T + bias`, with weight [out, in]. `scales` marks it as quantised."""

    weight: Array
    scales: Array | None = None
    biases: Array | None = None
    bias: Array | None = None
    group_size: int = 0
    bits: int = 0
    lora: Update | None = None

    def forward(self, input: Array) -> Array:
        """[..., in] -> [..., out], through the LoRA layer if one is attached."""
        if self.lora is None:
            return self.base_forward(input)
        if hasattr(self.lora, "apply"):
            return self.lora.apply(self, input)
        return cast(Linear, self.lora).forward(input)  # A user's own layer may have nothing else.

    def base_forward(self, input: Array) -> Array:
        """`forward` without any LoRA layer."""
        if self.scales is None:
            output = project(input, self.weight)
        else:
            layout = self.group_size, self.bits, self.mode
            output = mx.quantized_matmul(input, *self._quantized(), True, *layout)
        return output if self.bias is None else output + self.bias.astype(output.dtype)


def new_linear(weight: Array, bias: Array | None = None) -> Linear:
    """A dense layer with weight [out, in]."""
    return Linear(weight, bias=bias)


def new_quantized_linear(
    weight: Array, scales: Array, biases: Array, bias: Array | None, group_size: int, bits: int
) -> Linear:
    """A layer of the three arrays that `quantize` returns."""
    return Linear(weight, scales, biases, bias, group_size, bits)


@dataclasses.dataclass(eq=False, repr=False)
class SwitchLinear(Site):
    """A stack of experts' Linear layers, with weight [experts, out, in]."""

    weight: Array
    weight_t: Array | None = None  # The weight with its last two axes swapped, if already made.
    scales: Array | None = None
    biases: Array | None = None
    bias: Array | None = None
    group_size: int = 0
    bits: int = 0
    lora: Update | None = None

    def forward(self, input: Array, expert_indices: Array, sorted: bool = False) -> Array:
        """Rows [..., 1, in] through the experts `expert_indices` [...] -> [..., 1, out].

        `sorted` promises one row for each index, and that the indices never fall.
        """
        if self.lora is None:
            return self.base_forward(input, expert_indices, sorted)
        return self.lora.apply(self, input, expert_indices, sorted)

    def base_forward(self, input: Array, expert_indices: Array, sorted: bool = False) -> Array:
        """`forward` without any update."""
        if self.scales is not None:
            checked_layout(*self._quantized(), self.group_size, self.bits, self.mode)
        parts = (
            self.weight,
            self.scales,
            self.biases,
            self.bits,
            self.group_size,
            self.mode,
            self.weight_t,
        )
        output = _experts(live(input), live(expert_indices), *parts, sorted)
        if self.bias is not None:
            output = output + mx.expand_dims(mx.take(self.bias, expert_indices, 0), -2)
        return output.astype(input.dtype)

    def merge(self, dtype: DType = DType.FLOAT32) -> None:
        super().merge(dtype)
        self.weight_t = None


@kernels.op("experts")
def _experts(
    x: Array,
    chosen: Array,
    w: Array,
    scales: Array | None,
    biases: Array | None,
    bits: int,
    group_size: int,
    mode: str,
    swapped: Array | None,
    sorted: bool,
    /,
) -> Array:
    if scales is not None:
        return mx.gather_qmm(
            x, w, scales, biases, None, chosen, True, group_size, bits, mode, sorted
        )
    swapped = mx.swapaxes(w, -1, -2) if swapped is None else swapped
    return mx.gather_mm(x, swapped.astype(x.dtype), None, chosen, sorted)


def new_switch_linear(weight: Array, bias: Array | None = None) -> SwitchLinear:
    """Dense experts with weight [experts, out, in] and bias [experts, out]."""
    return SwitchLinear(weight, bias=bias)


def new_quantized_switch_linear(
    weight: Array, scales: Array, biases: Array, bias: Array | None, group_size: int, bits: int
) -> SwitchLinear:
    """Experts of the three arrays that `quantize` returns."""
    return SwitchLinear(weight, None, scales, biases, bias, group_size, bits)


@dataclasses.dataclass(eq=False, repr=False)
class Embedding(Site):
    """A table [vocabulary, features] of token vectors."""

    weight: Array
    scales: Array | None = None
    biases: Array | None = None
    group_size: int = 0
    bits: int = 0
    lora: Update | None = None

    def forward(self, token_ids: Array, dtype: DType | None = None) -> Array:
        """ids [...] -> [..., features]. An id outside the table raises IndexError."""
        return self._updated(indexing.ids_in_range(token_ids, self.out_features, "token id"), dtype)

    def lookup(self, token_ids: Array, dtype: DType | None = None) -> Array:
        """`forward` that clamps the ids instead of waiting for their values."""
        return self._updated(indexing.clamped(token_ids, self.out_features), dtype)

    def base_forward(self, token_ids: Array, dtype: DType | None = None) -> Array:
        """`lookup` without any update."""
        return self._rows(indexing.clamped(token_ids, self.out_features), dtype)

    def _updated(self, ids: Array, dtype: DType | None) -> Array:
        return self._rows(ids, dtype) if self.lora is None else self.lora.apply(self, ids, dtype)

    @kernels.op("table_rows")
    def _rows(self, ids: Array, dtype: DType | None, /) -> Array:
        if self.scales is None:
            rows = indexing.take_rows(self.weight, ids)
            return rows if dtype is None else rows.astype(dtype)
        # Only the rows in use are dequantised.
        parts = (part for part in self._quantized() if part is not None)
        codes, scales, *biases = (mx.take(part, mx.flatten(ids), 0) for part in parts)
        layout = self.group_size, self.bits, dtype, self.mode
        rows = mx.dequantize(codes, scales, biases[0] if biases else None, *layout)
        return rows.reshape(*ids.shape, self.in_features)

    def as_linear(self) -> Linear:
        """The output head that is tied to this table. It shares the arrays and the update."""
        layout = self.group_size, self.bits
        return Linear(self.weight, self.scales, self.biases, None, *layout, self.lora)


@dataclasses.dataclass(eq=False, repr=False)
class RMSNormModule:
    """`rms_norm` with its weight."""

    weight: Array

    def forward(self, input: Array, eps: float) -> Array:
        return mx.rms_norm(input, self.weight, eps)


def repeat_kv(input: Array, factor: int) -> Array:
    """Repeat each head of [B, Hkv, L, D] `factor` times, for grouped-query attention."""
    return input if factor <= 1 else mx.repeat(input, factor, axis=1)
