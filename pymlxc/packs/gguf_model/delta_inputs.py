"""A delta net's input projections, grouped as transformers groups them, so that adapters fit both.

llama.cpp's converter splits Qwen3-Next's one tensor, which has each key head's q, k, v and z
together, into all of q, k and v, and then z. It may stack Qwen3.5's four tensors in two pairs.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pymlxc.common.extras import require
from pymlxc.common.records import errors_about
from pymlxc.packs.gguf_model.blocks import values_of
from pymlxc.packs.gguf_model.file import GGUFFile, Tensor, open_gguf
from pymlxc.packs.gguf_model.names import DELTA_INPUTS

_QKV, _Z, _JOINED = (f".{DELTA_INPUTS[f'in_proj_{part}']}.weight" for part in ("qkv", "z", "qkvz"))
# Each stacked pair, with its halves and the key that gives the second's rows.
_STACKED = {
    ".attn_qkv_gate.weight": (_QKV, _Z, "ssm.inner_size"),
    ".ssm_beta_alpha.weight": (".ssm_beta.weight", ".ssm_alpha.weight", "ssm.time_step_rank"),
}


@dataclass(frozen=True)
class _Joined(Tensor):
    halves: tuple[Tensor, Tensor]
    key_heads: int

    def rows(self) -> Iterator[NDArray[np.uint8]]:
        qkv, z = map(self._bytes_of, self.halves)
        q, k = np.split(qkv[: -len(z)], 2)
        parts = [x.reshape(self.key_heads, -1, self.row_bytes) for x in (q, k, qkv[-len(z) :], z)]
        yield from np.concatenate(parts, axis=1)

    def _bytes_of(self, half: Tensor) -> NDArray[np.uint8]:
        rows = np.concatenate(list(half.rows()))
        return rows if half.kind == self.kind else values_of(half, rows).view(np.uint8)


def open_regrouped(path: Path) -> GGUFFile:
    """As `open_gguf`, with a tensor for each of transformers' projections."""
    model = open_gguf(path)
    keys, tensors = model.section(model.architecture), dict(model.tensors)
    with errors_about(path):
        for ending, (*halves, size) in _STACKED.items():
            for layer in _layers_with(tensors, [ending], halves):
                parts = _parted(layer + ending, tensors.pop(layer + ending), keys.integer(size))
                tensors |= {layer + half: part for half, part in zip(halves, parts, strict=True)}
        if model.architecture == "qwen3next":
            for layer in _layers_with(tensors, [_QKV, _Z], [_JOINED]):
                pair = tensors.pop(layer + _QKV), tensors.pop(layer + _Z)
                tensors[layer + _JOINED] = _joined(layer, *pair, keys.integer("ssm.group_count"))
    return model._replace(tensors=tensors)


def _layers_with(tensors: dict[str, Tensor], held: list[str], lacked: list[str]) -> list[str]:
    """A layer that has both forms is left as it is, to be refused for its spare tensors."""
    layers = [name.removesuffix(held[0]) for name in tensors if name.endswith(held[0])]
    return [
        layer
        for layer in layers
        if all(layer + each in tensors for each in held)
        and not any(layer + each in tensors for each in lacked)
    ]


def _parted(name: str, whole: Tensor, last_rows: int) -> tuple[Tensor, Tensor]:
    if len(whole.shape) != 2 or (first_rows := whole.shape[0] - last_rows) < 1:
        raise ValueError(f"the shape of {name} does not fit its heads")
    middle, width = whole.start + first_rows * whole.row_bytes, whole.shape[1]
    first = replace(whole, shape=(first_rows, width))
    return first, replace(whole, start=middle, shape=(last_rows, width))


def _joined(layer: str, qkv: Tensor, z: Tensor, heads: int) -> _Joined:
    """Halves of two types are both widened, since only float32 holds the values of both."""
    keys, values = qkv.shape[0] - z.shape[0], z.shape[0]
    is_pair = len(z.shape) == 2 and qkv.shape[1:] == z.shape[1:] and keys > 0
    if not is_pair or keys % (2 * heads) or values % heads:
        raise ValueError(f"the shapes of {layer + _QKV} and {layer + _Z} do not fit its heads")
    kind, row_bytes = z.kind, z.row_bytes
    if qkv.kind != z.kind:
        kind, row_bytes = require("gguf", "gguf").GGMLQuantizationType.F32, 4 * z.shape[1]
    shape = keys + 2 * values, z.shape[1]
    return _Joined(qkv.file, qkv.start, kind, shape, row_bytes, (qkv, z), heads)
