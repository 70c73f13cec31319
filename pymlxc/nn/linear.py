"""Layers with frozen weights, dense or quantised. Each returns its input's dtype."""

from __future__ import annotations

import dataclasses

import numpy as np

from pymlxc import core as mx
from pymlxc.core import Array, DType, indexing, kernels
from pymlxc.core.arrays import live
from pymlxc.core.products import project
from pymlxc.core.quantized import checked_layout, suits_kernel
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
        return self.lora.forward(input)  # A user's own layer may have nothing else.

    def base_forward(self, input: Array) -> Array:
        """`forward` without any LoRA layer."""
        if self.scales is None:
            output = project(input, self.weight)
        else:
            layout = self.group_size, self.bits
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

    def forward(self, input: Array, expert_indices: Array) -> Array:
        """Rows [..., 1, in] through the experts `expert_indices` [...] -> [..., 1, out]."""
        if self.lora is None:
            return self.base_forward(input, expert_indices)
        return self.lora.apply(self, input, expert_indices)

    def base_forward(self, input: Array, expert_indices: Array) -> Array:
        """`forward` without any update."""
        if live(expert_indices).size and self._suits_kernel(input):
            chosen = np.broadcast_shapes(expert_indices.shape, input.shape[:-2])
            rows = mx.broadcast_to(input, (*chosen, 1, self.in_features))
            experts = indexing.in_range(expert_indices, self.weight.dim(0), negative=False)
            parts, bits = (
                (self.weight, self.scales, self.biases),
                0 if self.scales is None else self.bits,
            )
            output = kernels.linear(rows, *parts, True, bits, mx.broadcast_to(experts, chosen))
        elif self.scales is None:
            swapped = mx.swapaxes(self.weight, -1, -2) if self.weight_t is None else self.weight_t
            output = mx.gather_mm(input, swapped.astype(input.dtype), None, expert_indices)
        else:
            layout = self.group_size, self.bits
            output = mx.gather_qmm(input, *self._quantized(), None, expert_indices, True, *layout)
        if self.bias is not None:
            output = output + mx.expand_dims(mx.take(self.bias, expert_indices, 0), -2)
        return output.astype(input.dtype)

    def merge(self, dtype: DType = DType.FLOAT32) -> None:
        super().merge(dtype)
        self.weight_t = None

    def _suits_kernel(self, input: Array) -> bool:
        if live(input).shape[-2:] != (1, self.in_features) or self.weight.ndim != 3:
            return False
        if self.scales is None:
            return kernels.usable(input, frozen=(self.weight,))
        checked_layout(*self._quantized(), self.group_size, self.bits)
        return suits_kernel(input, *self._quantized()[1:], self.bits)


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
        return self._rows(indexing.ids_in_range(token_ids, self.out_features, "token id"), dtype)

    def lookup(self, token_ids: Array, dtype: DType | None = None) -> Array:
        """`forward` that clamps the ids instead of waiting for their values."""
        return self._rows(indexing.clamped(token_ids, self.out_features), dtype)

    def _rows(self, ids: Array, dtype: DType | None) -> Array:
        update = self.lora
        return self.base_forward(ids, dtype) if update is None else update.apply(self, ids, dtype)

    def base_forward(self, ids: Array, dtype: DType | None = None) -> Array:
        """`forward` without any update, for ids that are known to be in range."""
        if self.scales is None:
            rows = indexing.take_rows(self.weight, ids)
            return rows if dtype is None else rows.astype(dtype)
        # Only the rows in use are dequantised.
        codes, scales, biases = (mx.take(part, mx.flatten(ids), 0) for part in self._quantized())
        rows = mx.dequantize(codes, scales, biases, self.group_size, self.bits, dtype)
        return rows.reshape(*ids.shape, self.in_features)

    def as_linear(self) -> Linear:
        """The output head that is tied to this table. It shares the arrays."""
        return Linear(self.weight, self.scales, self.biases, None, self.group_size, self.bits)


@dataclasses.dataclass(eq=False, repr=False)
class RMSNormModule:
    """`rms_norm` with its weight."""

    weight: Array

    def forward(self, input: Array, eps: float) -> Array:
        return mx.rms_norm(input, self.weight, eps)


def repeat_kv(input: Array, factor: int) -> Array:
    """Repeat each head of [B, Hkv, L, D] `factor` times, for grouped-query attention."""
    return input if factor <= 1 else mx.repeat(input, factor, axis=1)
