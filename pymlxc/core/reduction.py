"""Reductions and scans. An axis of None means all of them."""

import builtins
import math
import operator
from collections.abc import Callable

from pymlxc.core import device, host, shaping, trace
from pymlxc.core.arrays import Array, Axes, Operand, live, ops
from pymlxc.core.dtype import HALVES, DType
from pymlxc.core.elementwise import is_close
from pymlxc.core.native import IS_MLX_0_31, lib
from pymlxc.core.shaping import over_axes, unless_empty

# MLX accumulates in the array's own dtype, so that a bfloat16 sum of ones can stop at 256.
_ACCUMULATORS = {
    **dict.fromkeys(HALVES, DType.FLOAT32),
    **dict.fromkeys((DType.INT8, DType.INT16), DType.INT32),
    **dict.fromkeys((DType.UINT8, DType.UINT16), DType.UINT32),
}
# On a CPU it also adds one element after another: 20 million times 0.1 comes out 5% too large.
_LONGEST_RUN = 2**14


def _widely(compute: Callable[[Array], Array], a: Array) -> Array:
    """`compute(a)` in at least 32 bits. A 16-bit float is rounded once, at the end."""
    dtype = live(a).dtype
    if dtype.itemsize >= 4 or dtype is DType.BOOL:
        return compute(a)
    result = compute(a.astype(_ACCUMULATORS[dtype]))
    return result.astype(dtype) if dtype in HALVES else result


def _inexact(a: Array) -> Array:
    return a.astype(DType.FLOAT32) if live(a).dtype.is_integer else a


def long_count(a: Array, axis: Axes) -> int:
    """How many elements make up each result, or 0 if MLX can be left to add them."""
    if a.size <= _LONGEST_RUN or a.dtype is not DType.FLOAT32 or not device.on_cpu():
        return 0
    if trace.Transform.SHAPELESS in trace.running():
        return 0
    count = math.prod(a.shape[i] for i in shaping.normal_axes(axis, a.ndim))
    return count if count > _LONGEST_RUN else 0


def _sum_in_runs(a: Array, axis: int) -> Array:
    """The sum along an axis, which is kept."""
    runs, rest = divmod(a.shape[axis], _LONGEST_RUN)
    if runs < 2:
        return over_axes("sum", a, axis, True)
    tail, body = shaping.split(a, [rest], axis)
    body = body.reshape(*a.shape[:axis], runs, _LONGEST_RUN, *a.shape[axis + 1 :])
    partial = over_axes("sum", body, axis + 1, False)
    return _sum_in_runs(partial, axis) + _sum_in_runs(tail, axis)


def _sum(a: Array, axis: Axes, keep_dims: bool) -> Array:
    if long_count(a, axis):
        for each in sorted(shaping.normal_axes(axis, a.ndim), reverse=True):
            a = _sum_in_runs(a, each)
    return over_axes("sum", a, axis, keep_dims)


def _mean(a: Array, axis: Axes, keep_dims: bool) -> Array:
    if count := long_count(a, axis):
        return _sum(a, axis, keep_dims) / count
    return over_axes("mean", a, axis, keep_dims)


def _var(a: Array, axis: Axes, keep_dims: bool, ddof: int) -> Array:
    if count := long_count(a, axis):
        squares = ops.mlx_square(a - _mean(a, axis, True))
        return _sum(squares, axis, keep_dims) / builtins.max(count - ddof, 0)
    return over_axes("var", a, axis, keep_dims, ddof)


def _std(a: Array, axis: Axes, keep_dims: bool, ddof: int) -> Array:
    if long_count(a, axis):
        return ops.mlx_sqrt(_var(a, axis, keep_dims, ddof))
    return over_axes("std", a, axis, keep_dims, ddof)


def sum(a: Array, axis: Axes = None, keep_dims: bool = False) -> Array:
    """The sum over one axis, several, or by default all. `keep_dims` keeps them, with length 1.

    Example:
        >>> mlx.sum(mlx.array([[1, 2], [3, 4]]), axis=1, keep_dims=True).tolist()
        [[3], [7]]
    """
    if live(a).dtype is DType.FLOAT32 and a.size <= _LONGEST_RUN:
        return over_axes("sum", a, axis, keep_dims)
    return _widely(lambda wide: _sum(wide, axis, keep_dims), a)


def mean(a: Array, axis: Axes = None, keep_dims: bool = False) -> Array:
    """The arithmetic mean."""
    return _widely(lambda wide: _mean(wide, axis, keep_dims), _inexact(a))


def prod(a: Array, axis: Axes = None, keep_dims: bool = False) -> Array:
    """The product."""
    if not live(a).size:  # Its gradient is a scan; see `_scan`.
        return sum(a, axis, keep_dims) + 1
    return _widely(lambda wide: over_axes("prod", wide, axis, keep_dims), a)


def max(a: Array, axis: Axes = None, keep_dims: bool = False) -> Array:
    """The largest value; NaN wins."""
    return over_axes("max", a, axis, keep_dims)


def min(a: Array, axis: Axes = None, keep_dims: bool = False) -> Array:
    """The smallest value; NaN wins."""
    return over_axes("min", a, axis, keep_dims)


def logsumexp(a: Array, axis: Axes = None, keep_dims: bool = False) -> Array:
    """`log(sum(exp(a)))`, without overflow."""
    if not live(a).size:  # MLX refuses even a batch of no rows.
        return ops.mlx_log(sum(a, axis, keep_dims))
    # MLX 0.31 drops only the last axis when the others have length 1.
    kept = _widely(lambda wide: over_axes("logsumexp", wide, axis, True), a)
    return kept if keep_dims else over_axes("squeeze", kept, axis)


def var(a: Array, axis: Axes = None, keep_dims: bool = False, ddof: int = 0) -> Array:
    """The variance, with `n - ddof` as the divisor."""
    return _widely(lambda wide: _var(wide, axis, keep_dims, ddof), _inexact(a))


def std(a: Array, axis: Axes = None, keep_dims: bool = False, ddof: int = 0) -> Array:
    """The square root of `var`."""
    return _widely(lambda wide: _std(wide, axis, keep_dims, ddof), _inexact(a))


def any(a: Array, keep_dims: bool = False, *, axis: Axes = None) -> Array:
    """Whether any value is non-zero. As in Go, the second argument is not the axis."""
    return over_axes("any", a, axis, _flag(keep_dims))


def all(a: Array, keep_dims: bool = False, *, axis: Axes = None) -> Array:
    """Whether every value is non-zero. The arguments are those of `any`."""
    return over_axes("all", a, axis, _flag(keep_dims))


def _flag(keep_dims: bool) -> bool:
    if not isinstance(keep_dims, bool):
        raise TypeError(f"keep_dims must be a bool; for an axis, pass axis={keep_dims!r}")
    return keep_dims


def any_axis(a: Array, axis: int, keep_dims: bool = False) -> Array:
    """`any` along one axis."""
    return any(a, keep_dims, axis=axis)


def max_axis(a: Array, axis: int, keep_dims: bool = False) -> Array:
    """`max` along one axis."""
    return max(a, axis, keep_dims)


def sum_all(a: Array) -> Array:
    """The sum of all elements."""
    return sum(a)


def mean_all(a: Array) -> Array:
    """The mean of all elements."""
    return mean(a)


def all_close(
    a: Operand, b: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Array:
    """Whether `is_close` holds everywhere."""
    return all(is_close(a, b, rtol, atol, equal_nan))


def array_equal(a: Operand, b: Operand, equal_nan: bool = False) -> Array:
    """Whether the shapes and all values are equal."""
    return ops.mlx_array_equal(*host.operands(a, b), equal_nan)


def _position(name: str, a: Array, axis: int | None, keep_dims: bool) -> Array:
    if axis is None:
        shaping.checked_shape([live(a).size])
    return over_axes(name, a, axis if axis is None else operator.index(axis), keep_dims)


def argmax(a: Array, axis: int | None = None, keep_dims: bool = False) -> Array:
    """The uint32 position of the first largest value."""
    return _position("argmax", a, axis, keep_dims)


def argmin(a: Array, axis: int | None = None, keep_dims: bool = False) -> Array:
    """The uint32 position of the first smallest value."""
    return _position("argmin", a, axis, keep_dims)


def softmax(a: Array, axis: Axes = -1) -> Array:
    """`exp(a)` normalised to sum to 1, accumulated in float32.

    Example:
        >>> mlx.softmax(mlx.array([[1.0, 1.0], [0.0, -float("inf")]])).tolist()
        [[0.5, 0.5], [1.0, 0.0]]
    """
    if axis == -1:  # Only the last axis has a fused kernel, which widens as it goes.
        return over_axes("softmax", a, axis, True)
    return _widely(lambda wide: over_axes("softmax", wide, axis, True), a)


def log_softmax(a: Array, axis: int = -1) -> Array:
    """`log(softmax(a))`, without underflow."""
    return _widely(lambda wide: wide - logsumexp(wide, axis, True), a)


def _scan(
    function: Callable[..., Array], a: Array, axis: int, reverse: bool, inclusive: bool
) -> Array:
    # MLX 0.31 divides by the axis's length, and by its stride, which may be 0 if the length is 1.
    if IS_MLX_0_31 and live(a).dim(axis) == 1:
        doubled = _scan(function, shaping.concatenate([a, a], axis), axis, reverse, inclusive)
        return shaping.split(doubled, 2, axis)[1 if reverse else 0]
    return unless_empty(function(a, shaping.normal_axis(axis, live(a).ndim), reverse, inclusive))


def cumsum(a: Array, axis: int = -1, reverse: bool = False, inclusive: bool = True) -> Array:
    """The running sum."""
    return _widely(lambda wide: _scan(lib.mlx_cumsum, wide, axis, reverse, inclusive), a)


def cumprod(a: Array, axis: int = -1, reverse: bool = False, inclusive: bool = True) -> Array:
    """The running product."""
    return _widely(lambda wide: _scan(lib.mlx_cumprod, wide, axis, reverse, inclusive), a)


def cummax(a: Array, axis: int = -1, reverse: bool = False, inclusive: bool = True) -> Array:
    """The running maximum."""
    return _scan(lib.mlx_cummax, a, axis, reverse, inclusive)


def cummin(a: Array, axis: int = -1, reverse: bool = False, inclusive: bool = True) -> Array:
    """The running minimum."""
    return _scan(lib.mlx_cummin, a, axis, reverse, inclusive)


def logcumsumexp(a: Array, axis: int = -1, reverse: bool = False, inclusive: bool = True) -> Array:
    """The running `logsumexp`."""
    options = axis, reverse, inclusive
    return _widely(lambda wide: _scan(lib.mlx_logcumsumexp, wide, *options), _inexact(a))
