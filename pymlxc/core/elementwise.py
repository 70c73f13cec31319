"""Elementwise functions of several arrays, which broadcast. A number does not widen the dtype."""

from collections.abc import Callable, Sequence

from pymlxc.core import host, trace
from pymlxc.core.arrays import Array, Operand, list_ops, live, ops
from pymlxc.core.dtype import DType, code


def _binary(function: Callable[..., Array], a: Operand, b: Operand) -> Array:
    if type(a) is Array is type(b):
        return function(a, b)
    return function(*host.operands(a, b))


def mapped_together(a: Array, b: Array) -> tuple[Array, Array]:
    """Under vmap, both arrays with a batch axis if either has one. Some MLX rules need that."""
    if not trace.is_mapping():
        return a, b
    never = ops.mlx_stop_gradient(less(a, a).sum() + less(b, b).sum())
    return a - never.astype(a.dtype), b - never.astype(b.dtype)


def _bitwise(function: Callable[..., Array], a: Operand, b: Operand) -> Array:
    return function(*mapped_together(*host.operands(a, b)))


# The four commonest ops skip `_binary` for two Arrays, which saves a tenth of their time.
def add(a: Operand, b: Operand) -> Array:
    """`a + b`."""
    return ops.mlx_add(a, b) if type(a) is Array is type(b) else _binary(ops.mlx_add, a, b)


def subtract(a: Operand, b: Operand) -> Array:
    """`a - b`."""
    return (
        ops.mlx_subtract(a, b) if type(a) is Array is type(b) else _binary(ops.mlx_subtract, a, b)
    )


def mul(a: Operand, b: Operand) -> Array:
    """`a * b`."""
    return (
        ops.mlx_multiply(a, b) if type(a) is Array is type(b) else _binary(ops.mlx_multiply, a, b)
    )


def divide(a: Operand, b: Operand) -> Array:
    """`a / b`. Integers give floats."""
    return ops.mlx_divide(a, b) if type(a) is Array is type(b) else _binary(ops.mlx_divide, a, b)


def maximum(a: Operand, b: Operand) -> Array:
    """The larger of each pair; NaN wins."""
    return _binary(ops.mlx_maximum, a, b)


def minimum(a: Operand, b: Operand) -> Array:
    """The smaller of each pair; NaN wins."""
    return _binary(ops.mlx_minimum, a, b)


def logaddexp(a: Operand, b: Operand) -> Array:
    """`log(exp(a) + exp(b))`, without overflow."""
    return _binary(ops.mlx_logaddexp, a, b)


def arctan2(a: Operand, b: Operand) -> Array:
    """The angle of the point (b, a)."""
    return _binary(ops.mlx_arctan2, a, b)


def equal(a: Operand, b: Operand) -> Array:
    """`a == b`."""
    return _binary(ops.mlx_equal, a, b)


def not_equal(a: Operand, b: Operand) -> Array:
    """`a != b`."""
    if trace.is_mapping():  # MLX's own rule misplaces the batch axis.
        return ops.mlx_logical_not(equal(a, b))
    return _binary(ops.mlx_not_equal, a, b)


def less(a: Operand, b: Operand) -> Array:
    """`a < b`."""
    return _binary(ops.mlx_less, a, b)


def less_equal(a: Operand, b: Operand) -> Array:
    """`a <= b`."""
    return _binary(ops.mlx_less_equal, a, b)


def greater(a: Operand, b: Operand) -> Array:
    """`a > b`."""
    return _binary(ops.mlx_greater, a, b)


def greater_equal(a: Operand, b: Operand) -> Array:
    """`a >= b`."""
    return _binary(ops.mlx_greater_equal, a, b)


def logical_and(a: Operand, b: Operand) -> Array:
    """True where both are non-zero."""
    return _binary(ops.mlx_logical_and, a, b)


def logical_or(a: Operand, b: Operand) -> Array:
    """True where either is non-zero."""
    return _binary(ops.mlx_logical_or, a, b)


def bitwise_and(a: Operand, b: Operand) -> Array:
    """`a & b`."""
    return _bitwise(ops.mlx_bitwise_and, a, b)


def bitwise_or(a: Operand, b: Operand) -> Array:
    """`a | b`."""
    return _bitwise(ops.mlx_bitwise_or, a, b)


def bitwise_xor(a: Operand, b: Operand) -> Array:
    """`a ^ b`."""
    return _bitwise(ops.mlx_bitwise_xor, a, b)


def left_shift(a: Operand, b: Operand) -> Array:
    """`a << b`."""
    return _bitwise(ops.mlx_left_shift, a, b)


def right_shift(a: Operand, b: Operand) -> Array:
    """`a >> b`."""
    return _bitwise(ops.mlx_right_shift, a, b)


def add_scalar(a: Array, s: float) -> Array:
    """`a + s`. Unlike Go's, it keeps a 16-bit dtype."""
    return add(a, float(s))


def mul_scalar(a: Array, s: float) -> Array:
    """`a * s`. Unlike Go's, it keeps a 16-bit dtype."""
    return mul(a, float(s))


def _is_whole(a: Array) -> bool:
    return a.dtype.is_integer or a.dtype is DType.BOOL


def _divide_whole(a: Array, b: Array) -> tuple[Array, Array]:
    """Integer quotient and remainder. Dividing by 0, or the lowest integer by -1, would trap."""
    if a.dtype is DType.BOOL and b.dtype is DType.BOOL:
        a = astype(a, DType.INT32)
    dtype = add(a, b).dtype
    a, b = astype(a, dtype), astype(b, dtype)
    by_zero = equal(b, 0)
    by_minus_one = logical_and(less(b, 0), equal(add(b, 1), 0))
    divisor = where(logical_or(by_zero, by_minus_one), 1, b)
    rest = ops.mlx_remainder(a, divisor)
    # MLX versions differ in how they round, so adjust by what the quotient leaves over.
    quotient = ops.mlx_floor_divide(a, divisor)
    quotient = subtract(quotient, not_equal(subtract(a, mul(quotient, divisor)), rest))
    return where(by_zero, 0, where(by_minus_one, subtract(0, a), quotient)), rest


def floor_divide(a: Operand, b: Operand) -> Array:
    """`a // b`, rounded down. An integer divided by 0 gives 0, as in NumPy."""
    a, b = host.operands(a, b)
    if _is_whole(a) and _is_whole(b):
        return _divide_whole(a, b)[0]
    # Rounding `a / b` down alone would make 1 // 0.1 ten, although 1 % 0.1 is nearly 0.1.
    rest, ratio = ops.mlx_remainder(a, b), a / b
    whole = where(ops.mlx_isinf(rest), -1, ops.mlx_round((a - rest) / b, 0))
    whole = where(equal(whole, 0), ratio * 0, whole)  # A zero has the sign of the ratio.
    return ops.mlx_stop_gradient(where(equal(b, 0), ratio, whole))


def remainder(a: Operand, b: Operand) -> Array:
    """`a % b`, with the sign of `b`. An integer modulo 0 gives 0, as in NumPy."""
    a, b = host.operands(a, b)
    if _is_whole(a) and _is_whole(b):
        return _divide_whole(a, b)[1]
    return ops.mlx_remainder(a, b)


def divmod(a: Operand, b: Operand) -> tuple[Array, Array]:
    """`a // b` and `a % b`."""
    return floor_divide(a, b), remainder(a, b)


def power(a: Operand, b: Operand) -> Array:
    """`a ** b`. An integer to a negative integer power is rounded towards zero."""
    a, b = host.operands(a, b)
    if not (_is_whole(a) and b.dtype.is_integer):
        return ops.mlx_power(a, b)
    # Some MLX versions never return from a negative exponent. Only 1 and -1 survive one.
    negative = less(b, 0)
    raised = ops.mlx_power(a, where(negative, bitwise_and(b, 1), b))
    is_unit = equal(ops.mlx_abs(a), 1)
    return ops.mlx_stop_gradient(where(logical_and(negative, ~is_unit), 0, raised))


def where(condition: Array, a: Operand, b: Operand) -> Array:
    """`a` where `condition` is true, and `b` elsewhere."""
    return ops.mlx_where(condition, *host.operands(a, b))


def clip(a: Array, low: Operand | None = None, high: Operand | None = None) -> Array:
    """Limit the values to [low, high]. None leaves that side open."""
    a = live(a) if low is None else maximum(live(a), low)
    return a.clone() if high is None else minimum(a, high)


def is_close(
    a: Operand, b: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Array:
    """True where `abs(a - b) <= atol + rtol * abs(b)`."""
    a, b = host.operands(a, b)
    if _is_whole(a) and _is_whole(b):  # A narrow or unsigned difference would wrap round.
        a, b = astype(a, DType.INT64), astype(b, DType.INT64)
    return ops.mlx_isclose(a, b, rtol, atol, equal_nan)


def astype(a: Array, dtype: DType) -> Array:
    """The values converted to `dtype`. Integers and booleans carry no gradient."""
    dtype = DType.parse(dtype)
    if not dtype.is_inexact and trace.is_traced(a):
        a = ops.mlx_stop_gradient(a)  # MLX would pass it through, rounded to an integer.
    return ops.mlx_astype(a, dtype._value_)


def view(a: Array, dtype: DType) -> Array:
    """The same bytes read as `dtype`. The last axis grows or shrinks to fit."""
    if DType.parse(dtype) is DType.BOOL:  # MLX takes a bool's byte to be 0 or 1.
        return not_equal(view(a, DType.UINT8), 0)
    return ops.mlx_view(a, code(dtype))


def depends(inputs: Sequence[Array], dependencies: Sequence[Array]) -> list[Array]:
    """`inputs`, computed only after `dependencies`. Ordering work so can bound its memory."""
    if isinstance(inputs, Array) or isinstance(dependencies, Array):
        raise TypeError("expected a list of Arrays, got Array")
    arrays = list(inputs)
    return list_ops.mlx_depends(arrays, map(ops.mlx_stop_gradient, dependencies)) if arrays else []
