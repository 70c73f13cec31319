"""Arrays made from a rule rather than from data."""

import math
from collections.abc import Sequence

from pymlxc.core import host, trace
from pymlxc.core.arrays import Array, Operand, ops
from pymlxc.core.dtype import DType, code
from pymlxc.core.native import ints
from pymlxc.core.shaping import broadcast_to, checked_shape


def full(shape: int | Sequence[int], value: Operand, dtype: DType | None = None) -> Array:
    """An array filled with `value`, whose own dtype is the default."""
    filler = host.array(value, dtype)
    if trace.is_traced(filler):  # MLX's own rule multiplies the gradient by the value.
        return broadcast_to(filler, checked_shape(shape))
    return ops.mlx_full(*ints(checked_shape(shape)), filler, code(filler.dtype))


def zeros(shape: int | Sequence[int], dtype: DType = DType.FLOAT32) -> Array:
    """An array of zeros."""
    return ops.mlx_zeros(*ints(checked_shape(shape)), code(dtype))


def ones(shape: int | Sequence[int], dtype: DType = DType.FLOAT32) -> Array:
    """An array of ones."""
    return ops.mlx_ones(*ints(checked_shape(shape)), code(dtype))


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
        is_whole = all(hasattr(number, "__index__") for number in (start, stop, step))
        dtype = DType.INT32 if is_whole else DType.FLOAT32
    dtype = DType.parse(dtype)
    if dtype.is_integer:
        return _whole_range(start, stop, step, dtype)
    # MLX adds the step again and again in `dtype`, so in bfloat16 it never gets past 256.
    steps = _whole_range(0, math.ceil((stop - start) / step), 1, DType.INT32)
    wide = dtype if dtype is DType.FLOAT64 else DType.FLOAT32
    return (steps.astype(wide) * step + start).astype(dtype)


def _whole_range(start: float, stop: float, step: float, dtype: DType) -> Array:
    if start != int(start) or step != int(step):
        raise ValueError(f"cannot count from {start} in steps of {step} in {dtype}")
    start, step = int(start), int(step)
    (count,) = checked_shape([max(0, int(-((start - stop) // step)))])
    if count:
        host.check_fits(dtype, start, start + (count - 1) * step)
    if step == 1 and dtype is DType.INT32:
        return ops.mlx_arange(start, start + count, 1, code(dtype))
    steps = ops.mlx_arange(0, count, 1, code(DType.INT32)).astype(DType.UINT64)
    return (steps * (step % 2**64) + start % 2**64).astype(dtype)  # It wraps to the right bits.


def linspace(start: float, stop: float, num: int = 50, dtype: DType = DType.FLOAT32) -> Array:
    """`num` evenly spaced values from `start` to `stop`, both included."""
    return ops.mlx_linspace(start, stop, *checked_shape([num]), code(dtype))


def eye(n: int, m: int | None = None, k: int = 0, dtype: DType = DType.FLOAT32) -> Array:
    """An `n` by `m` matrix with ones on diagonal `k`."""
    rows, columns = checked_shape((n, n if m is None else m))
    if not rows * columns:
        return zeros((rows, columns), dtype)
    diagonal = arange(rows).reshape(rows, 1) == arange(columns) - max(-rows, min(k, columns))
    return diagonal.astype(dtype)
