"""Undo what llama.cpp's converter does to a tensor. Rows move as bytes, so none is rounded."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pymlxc import core as mx
from pymlxc.core.tensorfile import TensorSpec
from pymlxc.packs.families.family import Family
from pymlxc.packs.hybrid_layouts import is_convolution, is_offset_norm

_Bytes = NDArray[np.uint8]


def reshaped(name: str, spec: TensorSpec, bands: int) -> TensorSpec:
    """One of the `bands` of a stack's rows, or with the axes of length 1 that a file leaves out."""
    if bands > 1 and len(spec.shape) == 3:
        return replace(spec, shape=(spec.shape[0], spec.shape[1] // bands, spec.shape[2]))
    if is_convolution(name) or (
        name.endswith("shared_expert_gate.weight") and len(spec.shape) == 1
    ):
        return replace(spec, shape=(*spec.shape[:-1], 1, spec.shape[-1]))
    return spec


def reordered(name: str, rows: _Bytes, family: Family, config: Mapping[str, Any]) -> _Bytes:
    """A weight, its scales, its biases or a bias, as [outputs, bytes], in transformers' order."""
    module, form = name.rpartition(".")[0], family.gguf
    if form and form.rotates_neighbours and module.endswith(("q_proj", "k_proj")):
        # llama.cpp rotates a head's neighbouring rows together, and transformers its two halves.
        return _swapped(rows, config["head_dim"] // 2, 2, rows.shape[1])
    if not (form and form.tiles_value_heads and ".linear_attn." in name) or module.endswith("norm"):
        return rows
    keys, values = config["linear_num_key_heads"], config["linear_num_value_heads"]
    if module.endswith("out_proj"):
        if name.endswith(".scales") and config["linear_value_head_dim"] % 32:
            raise ValueError("its heads are narrower than its blocks")
        return _swapped(rows, values // keys, keys, rows.shape[1] // values)
    start = max(len(rows) - values * config["linear_value_head_dim"], 0)  # q and k come first
    rows[start:] = _swapped(rows[start:], values // keys, keys, rows[start:].size // values)
    return rows


def restored(name: str, array: mx.Array, family: Family) -> mx.Array:
    """A file has norms with the family's offset added, and each decay's rate for its logarithm."""
    if family.norm_offset and is_offset_norm(name):
        return array - family.norm_offset
    return mx.log(-array) if name.endswith(".A_log") else array


def _swapped(rows: _Bytes, outer: int, inner: int, size: int) -> _Bytes:
    if not outer * inner * size or rows.size % (outer * inner * size):
        raise ValueError("its shape does not fit the model's heads")
    return rows.reshape(-1, outer, inner, size).swapaxes(1, 2).reshape(rows.shape)
