"""Arrays made from a rule rather than from data."""

import math
from collections.abc import Sequence

from pymlxc.core import host
from pymlxc.core.arrays import Array, Operand, live, ops
from pymlxc.core.dtype import DType, code
from pymlxc.core.native import ints
from pymlxc.core.shaping import checked_shape


def full(shape: int | Sequence[int], value: Operand, dtype: DType | None = None) -> Array:
    """An array filled with `value`, whose own dtype is the default."""
    filler = host.array(value, dtype)
    return ops.mlx_full(*ints(checked_shape(shape)), live(filler), code(filler.dtype))


def zeros(shape: int | Sequence[int], dtype: DType = DType.FLOAT32) -> Array:
    """An array of zeros."""
    return full(shape, 0, dtype)


def ones(shape: int | Sequence[int], dtype: DType = DType.FLOAT32) -> Array:
    """An array of ones."""
    return full(shape, 1, dtype)


def zeros_like(a: Array) -> Array:
    """Zeros in the shape and dtype of `a`."""
    return ops.mlx_zeros_like(a)


def ones_like(a: Array) -> Array:
    """Ones in the shape and dtype of `a`."""
    return ops.mlx_ones_like(a)


def arange(
    start: float, stop: float | None = None, step: float = 1, dtype: DType | None = None
) -> Array:
    """Values from `start` up to but not including `stop`: int32 for ints, or else float32."""
    if stop is None:
        start, stop = 0, start
    if not step or not all(map(math.isfinite, (start, stop, step))):
        raise ValueError(f"cannot count from {start} to {stop} in steps of {step}")
    if dtype is None:
        whole = all(hasattr(number, "__index__") for number in (start, stop, step))
        dtype = DType.INT32 if whole else DType.FLOAT32
    return ops.mlx_arange(start, stop, step, code(dtype))


def linspace(start: float, stop: float, num: int = 50, dtype: DType = DType.FLOAT32) -> Array:
    """`num` evenly spaced values from `start` to `stop`, both included."""
    return ops.mlx_linspace(start, stop, *checked_shape([num]), code(dtype))


def eye(n: int, m: int | None = None, k: int = 0, dtype: DType = DType.FLOAT32) -> Array:
    """An `n` by `m` matrix with ones on diagonal `k`."""
    rows, columns = checked_shape((n, n if m is None else m))
    diagonal = arange(rows).reshape(rows, 1) == arange(columns) - max(-rows, min(k, columns))
    return diagonal.astype(dtype)
