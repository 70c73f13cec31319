"""ggml's blocks as MLX's arrays, with exactly their values.

Where 32 values are `scale * code + bias`, they become a group of MLX's affine form. The gguf
package still does the decoding: a block whose scales have been set to 1 decodes to its codes.
MXFP4 is MLX's too, with its codes in another order.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pymlxc.common.extras import require
from pymlxc.core import DType
from pymlxc.core.tensorfile import TensorSpec
from pymlxc.packs.gguf_model.file import Tensor
from pymlxc.packs.schemes import MXFP4, QuantizationConfig

GROUP_SIZE = 32
_Bytes = NDArray[np.uint8]
_PLAIN = {"F32": DType.FLOAT32, "F16": DType.FLOAT16, "BF16": DType.BFLOAT16}


class _Affine(NamedTuple):
    """How a type's blocks become codes. Codes of 5 bits take 8, which the CPU kernels read."""

    bits: int
    head: bytes  # over the start of a block, to make its scales 1 and its biases 0
    lowest: int = 0  # what the code 0 then decodes to
    masks: tuple[tuple[slice, int], ...] = ()  # clear the scales that lie elsewhere in it


def _halves(*values: float) -> bytes:
    return np.array(values, "<f2").tobytes()


_K_HEAD = _halves(1, 0) + bytes([1] * 4 + [0] * 4 + [1] * 4)
AFFINE = {
    "Q4_0": _Affine(4, _halves(1), -8),
    "Q4_1": _Affine(4, _halves(1, 0)),
    "Q5_0": _Affine(8, _halves(1), -16),
    "Q5_1": _Affine(8, _halves(1, 0)),
    "Q8_0": _Affine(8, _halves(1), -128),
    "Q4_K": _Affine(4, _K_HEAD),
    "Q5_K": _Affine(8, _K_HEAD),
    "IQ4_NL": _Affine(8, _halves(1), -128),
    "IQ4_XS": _Affine(8, _halves(1) + b"\xaa\xaa\x11\x11\x11\x11", -128),
    "IQ3_S": _Affine(8, _halves(1), -16, ((slice(106, None), 0),)),
    "IQ3_XXS": _Affine(8, _halves(4), -64, ((slice(69, None, 4), 0x0F),)),
    "IQ2_XXS": _Affine(8, _halves(8), -64, ((slice(9, None, 8), 0x0F),)),
    "IQ1_S": _Affine(8, _halves(8), -16, ((slice(35, None, 2), 0x8F),)),
}


def held_as(tensor: Tensor) -> QuantizationConfig | None:
    """A matrix's quantised form in MLX, or None if it is held dense."""
    if len(tensor.shape) < 2:
        return None
    if form := AFFINE.get(tensor.kind.name):
        return QuantizationConfig(GROUP_SIZE, form.bits)
    return MXFP4 if tensor.kind.name == "MXFP4" else None


def is_widened(tensor: Tensor) -> bool:
    """Whether it is quantised in a way that only float32 holds."""
    return tensor.kind.name not in _PLAIN and not held_as(tensor)


def specs(tensor: Tensor) -> list[TensorSpec]:
    """The arrays that hold it: the values, or the codes, the scales and any biases."""
    if not (form := held_as(tensor)):
        return [TensorSpec(_PLAIN.get(tensor.kind.name, DType.FLOAT32), tensor.shape)]
    *leading, width = tensor.shape
    codes = TensorSpec(DType.UINT32, (*leading, width * form.bits // 32))
    groups = *leading, width // GROUP_SIZE
    if form == MXFP4:
        return [codes, TensorSpec(DType.UINT8, groups)]
    # The scales within a longer block are products, which have more digits than float16.
    is_short = _block_size(tensor)[0] == GROUP_SIZE
    factors = TensorSpec(DType.FLOAT16 if is_short else DType.FLOAT32, groups)
    return [codes, factors, factors]


def decoded(tensor: Tensor) -> list[_Bytes]:
    """The bytes of each of its `specs`, as [rows, bytes of a row]."""
    count = int(np.prod(tensor.shape[:-1]))
    parts = [np.empty((count, spec.num_bytes // count), np.uint8) for spec in specs(tensor)]
    convert, first = _converter(tensor), 0
    for rows in tensor.rows():
        with np.errstate(all="ignore"):  # As in any file, values that are not finite stay so.
            values = convert(tensor, rows)
        for part, each in zip(parts, values, strict=True):
            part[first : first + len(rows)] = each.reshape(len(rows), -1).view(np.uint8)
        first += len(rows)
    return parts


def _converter(tensor: Tensor) -> Callable[[Tensor, _Bytes], list[NDArray[Any]]]:
    if form := held_as(tensor):
        return _mxfp4 if form == MXFP4 else _affine
    return lambda _, rows: [values_of(tensor, rows) if is_widened(tensor) else rows]


def _block_size(tensor: Tensor) -> tuple[int, int]:
    values, size = require("gguf", "gguf").GGML_QUANT_SIZES[tensor.kind]
    return values, size


def values_of(tensor: Tensor, rows: _Bytes) -> NDArray[np.float32]:
    """What some of its stored rows stand for."""
    try:
        return np.asarray(require("gguf", "gguf").dequantize(rows, tensor.kind))
    except NotImplementedError:
        raise ValueError(f"the gguf package cannot decode the type {tensor.kind.name}") from None


def _mxfp4(tensor: Tensor, rows: _Bytes) -> list[NDArray[Any]]:
    """A block is an exponent, and 16 bytes that each hold a code of its first and second half."""
    scales, pairs = np.hsplit(rows.reshape(-1, _block_size(tensor)[1]), [1])
    return [_packed(np.hstack([pairs & 15, pairs >> 4])), scales.copy()]


def _packed(codes: _Bytes) -> _Bytes:
    """Two neighbouring codes of 4 bits in each byte."""
    return (codes[:, ::2] | codes[:, 1::2] << 4).astype(np.uint8, copy=False)


def _affine(tensor: Tensor, rows: _Bytes) -> list[NDArray[Any]]:
    form, (values, size) = AFFINE[tensor.kind.name], _block_size(tensor)
    blocks = rows.reshape(-1, size)
    unscaled = blocks.copy()
    unscaled[:, : len(form.head)] = list(form.head)
    for place, kept in form.masks:
        unscaled[:, place] &= kept
    levels = values_of(tensor, unscaled.reshape(rows.shape)).reshape(-1, GROUP_SIZE)
    codes = (levels - form.lowest).astype(np.uint8)
    if form.bits == 4:
        codes = _packed(codes)

    first, second = np.hsplit(blocks[:, :4].copy().view("<f2"), 2)
    if values == GROUP_SIZE:
        return [
            codes,
            first.copy(),
            first * np.float16(form.lowest) if form.lowest else second.copy(),
        ]
    if form.head == _K_HEAD:
        steps, floors = require("gguf", "gguf").quants.Q4_K.get_scale_min(blocks[:, 4:16])
        return [codes, first.astype(np.float32) * steps, -second.astype(np.float32) * floors]
    # These types have no level 0, so any one value of a group tells its scale.
    scales = values_of(tensor, rows).reshape(levels.shape)[:, 0] / levels[:, 0]
    return [codes, scales, scales * form.lowest]
