"""Join the input projection of a Qwen3-Next layer, which llama.cpp's converter splits in two.

The file has all of q, k and v in one tensor, and z in another. transformers has one tensor, with
the q, k, v and z of each key head together. An adapter fits both forms only if we hold that one.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pymlxc.common.extras import require
from pymlxc.common.records import errors_about
from pymlxc.packs.gguf_model.blocks import values_of
from pymlxc.packs.gguf_model.file import GGUFFile, Tensor, open_gguf
from pymlxc.packs.gguf_model.names import DELTA_INPUTS

_QKV, _Z, _JOINED = (f".{DELTA_INPUTS[f'in_proj_{part}']}.weight" for part in ("qkv", "z", "qkvz"))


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


def open_joined(path: Path) -> GGUFFile:
    """As `open_gguf`, with each such pair as the one tensor that earlier converters wrote."""
    model = open_gguf(path)
    if model.architecture != "qwen3next":
        return model
    tensors = dict(model.tensors)
    for layer in [name.removesuffix(_QKV) for name in tensors if name.endswith(_QKV)]:
        if layer + _Z in tensors and layer + _JOINED not in tensors:
            with errors_about(path):
                heads = model.section(model.architecture).integer("ssm.group_count")
                halves = tensors.pop(layer + _QKV), tensors.pop(layer + _Z)
                tensors[layer + _JOINED] = _joined(layer, *halves, heads)
    return model._replace(tensors=tensors)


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
