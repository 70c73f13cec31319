"""Reductions, scans and sorting. An axis of None means all of them."""

import operator
from collections.abc import Callable

from pymlxc.core import host, shaping
from pymlxc.core.arrays import Array, Axes, Operand, live, ops
from pymlxc.core.elementwise import is_close
from pymlxc.core.native import ints, lib


def _reduce(function: Callable[..., Array], a: Array, axis: Axes, *options: object) -> Array:
    return function(live(a), *ints(shaping.normal_axes(axis, a.ndim)), *options)


def _along(function: Callable[..., Array], a: Array, axis: int, *options: object) -> Array:
    return function(live(a), shaping.normal_axis(axis, a.ndim), *options)


def sum(a: Array, axis: Axes = None, keep_dims: bool = False) -> Array:
    """The sum."""
    return _reduce(lib.mlx_sum_axes, a, axis, keep_dims)


def mean(a: Array, axis: Axes = None, keep_dims: bool = False) -> Array:
    """The arithmetic mean."""
    return _reduce(lib.mlx_mean_axes, a, axis, keep_dims)


def prod(a: Array, axis: Axes = None, keep_dims: bool = False) -> Array:
    """The product."""
    return _reduce(lib.mlx_prod_axes, a, axis, keep_dims)


def max(a: Array, axis: Axes = None, keep_dims: bool = False) -> Array:
    """The largest value; NaN wins."""
    return _reduce(lib.mlx_max_axes, a, axis, keep_dims)


def min(a: Array, axis: Axes = None, keep_dims: bool = False) -> Array:
    """The smallest value; NaN wins."""
    return _reduce(lib.mlx_min_axes, a, axis, keep_dims)


def logsumexp(a: Array, axis: Axes = None, keep_dims: bool = False) -> Array:
    """`log(sum(exp(a)))`, without overflow."""
    return _reduce(lib.mlx_logsumexp_axes, a, axis, keep_dims)


def median(a: Array, axis: Axes = None, keep_dims: bool = False) -> Array:
    """The middle value, or the mean of the middle two."""
    return _reduce(lib.mlx_median, a, axis, keep_dims)


def var(a: Array, axis: Axes = None, keep_dims: bool = False, ddof: int = 0) -> Array:
    """The variance, with `n - ddof` as the divisor."""
    return _reduce(lib.mlx_var_axes, a, axis, keep_dims, ddof)


def std(a: Array, axis: Axes = None, keep_dims: bool = False, ddof: int = 0) -> Array:
    """The square root of `var`."""
    variance = var(a, axis, keep_dims, ddof)
    return ops.mlx_sqrt(variance)


def any(a: Array, keep_dims: bool = False, *, axis: Axes = None) -> Array:
    """Whether any value is non-zero. As in Go, the second argument is not the axis."""
    return _reduce(lib.mlx_any_axes, a, axis, _flag(keep_dims))


def all(a: Array, keep_dims: bool = False, *, axis: Axes = None) -> Array:
    """Whether every value is non-zero. The arguments are those of `any`."""
    return _reduce(lib.mlx_all_axes, a, axis, _flag(keep_dims))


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


def _position(function: Callable[..., Array], a: Array, axis: int | None, keep_dims: bool) -> Array:
    if axis is not None:
        return _along(function, a, axis, keep_dims)
    position = _along(function, shaping.reshape(a, -1), 0, False)
    return shaping.reshape(position, [1] * a.ndim) if keep_dims else position


def argmax(a: Array, axis: int | None = None, keep_dims: bool = False) -> Array:
    """The uint32 position of the first largest value."""
    return _position(lib.mlx_argmax_axis, a, axis, keep_dims)


def argmin(a: Array, axis: int | None = None, keep_dims: bool = False) -> Array:
    """The uint32 position of the first smallest value."""
    return _position(lib.mlx_argmin_axis, a, axis, keep_dims)


def softmax(a: Array, axis: int = -1) -> Array:
    """`exp(a)` normalised to sum to 1, accumulated in float32."""
    return _along(lib.mlx_softmax_axis, a, axis, True)


def log_softmax(a: Array, axis: int = -1) -> Array:
    """`log(softmax(a))`, without underflow."""
    return a - logsumexp(a, axis, True)


def cumsum(a: Array, axis: int = -1, reverse: bool = False, inclusive: bool = True) -> Array:
    """The running sum."""
    return _along(lib.mlx_cumsum, a, axis, reverse, inclusive)


def cumprod(a: Array, axis: int = -1, reverse: bool = False, inclusive: bool = True) -> Array:
    """The running product."""
    return _along(lib.mlx_cumprod, a, axis, reverse, inclusive)


def cummax(a: Array, axis: int = -1, reverse: bool = False, inclusive: bool = True) -> Array:
    """The running maximum."""
    return _along(lib.mlx_cummax, a, axis, reverse, inclusive)


def cummin(a: Array, axis: int = -1, reverse: bool = False, inclusive: bool = True) -> Array:
    """The running minimum."""
    return _along(lib.mlx_cummin, a, axis, reverse, inclusive)


def logcumsumexp(a: Array, axis: int = -1, reverse: bool = False, inclusive: bool = True) -> Array:
    """The running `logsumexp`."""
    return _along(lib.mlx_logcumsumexp, a, axis, reverse, inclusive)


def sort(a: Array, axis: int = -1) -> Array:
    """The values in ascending order."""
    return _along(lib.mlx_sort_axis, a, axis)


def argsort(a: Array, axis: int = -1) -> Array:
    """The uint32 positions that would sort the values."""
    return _along(lib.mlx_argsort_axis, a, axis)


def _select(function: Callable[..., Array], a: Array, k: int, axis: int) -> Array:
    return function(live(a), operator.index(k), shaping.normal_axis(axis, a.ndim))


def partition(a: Array, kth: int, axis: int = -1) -> Array:
    """The values reordered so that the `kth` is in its sorted place, with the smaller before it."""
    return _select(lib.mlx_partition_axis, a, kth, axis)


def argpartition(a: Array, kth: int, axis: int = -1) -> Array:
    """The uint32 positions that would `partition` the values."""
    return _select(lib.mlx_argpartition_axis, a, kth, axis)


def top_k(a: Array, k: int, axis: int = -1) -> Array:
    """The `k` largest values, in no particular order."""
    return _select(lib.mlx_topk_axis, a, k, axis)
