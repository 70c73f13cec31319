"""Elementwise functions of one array."""

import math

from pymlxc.core.arrays import Array, live, ops
from pymlxc.core.dtype import DType


def abs(a: Array) -> Array:
    """The absolute value."""
    return ops.mlx_abs(a)


def negative(a: Array) -> Array:
    """`-a`."""
    return ops.mlx_negative(a)


def sign(a: Array) -> Array:
    """-1, 0 or 1, and NaN for NaN."""
    signs = ops.mlx_sign(a)
    if not a.dtype.is_floating:
        return signs
    return ops.mlx_where(ops.mlx_isnan(a), ops.mlx_stop_gradient(a), signs)


def reciprocal(a: Array) -> Array:
    """`1 / a`."""
    return ops.mlx_reciprocal(a)


def square(a: Array) -> Array:
    """`a * a`."""
    return ops.mlx_square(a)


def sqrt(a: Array) -> Array:
    """The square root."""
    return ops.mlx_sqrt(a)


def rsqrt(a: Array) -> Array:
    """`1 / sqrt(a)`."""
    return ops.mlx_rsqrt(a)


def exp(a: Array) -> Array:
    """`e ** a`."""
    return ops.mlx_exp(a)


def expm1(a: Array) -> Array:
    """`exp(a) - 1`, exact near 0."""
    return ops.mlx_expm1(a)


def log(a: Array) -> Array:
    """The natural logarithm."""
    return ops.mlx_log(a)


def log2(a: Array) -> Array:
    """The logarithm to base 2."""
    return ops.mlx_log2(a)


def log10(a: Array) -> Array:
    """The logarithm to base 10."""
    return ops.mlx_log10(a)


def log1p(a: Array) -> Array:
    """`log(1 + a)`, exact near 0."""
    return ops.mlx_log1p(a)


def sigmoid(a: Array) -> Array:
    """`1 / (1 + exp(-a))`."""
    return ops.mlx_sigmoid(a)


def _real(a: Array) -> Array:
    """MLX 0.31 finds out on its worker thread that an op has no complex form, and aborts."""
    if live(a).dtype is DType.COMPLEX64:
        raise TypeError("this function takes real numbers, got complex64")
    return a


def erf(a: Array) -> Array:
    """The error function."""
    return ops.mlx_erf(_real(a))


def erfinv(a: Array) -> Array:
    """The inverse of `erf`."""
    return ops.mlx_erfinv(_real(a))


def sin(a: Array) -> Array:
    """The sine of radians."""
    return ops.mlx_sin(a)


def cos(a: Array) -> Array:
    """The cosine of radians."""
    return ops.mlx_cos(a)


def tan(a: Array) -> Array:
    """The tangent of radians."""
    return ops.mlx_tan(a)


def sinh(a: Array) -> Array:
    """The hyperbolic sine."""
    return ops.mlx_sinh(a)


def cosh(a: Array) -> Array:
    """The hyperbolic cosine."""
    return ops.mlx_cosh(a)


def tanh(a: Array) -> Array:
    """The hyperbolic tangent."""
    return ops.mlx_tanh(a)


def arcsin(a: Array) -> Array:
    """The inverse of `sin`."""
    return ops.mlx_arcsin(a)


def arccos(a: Array) -> Array:
    """The inverse of `cos`."""
    return ops.mlx_arccos(a)


def arctan(a: Array) -> Array:
    """The inverse of `tan`."""
    return ops.mlx_arctan(a)


def arcsinh(a: Array) -> Array:
    """The inverse of `sinh`."""
    return ops.mlx_arcsinh(a)


def arccosh(a: Array) -> Array:
    """The inverse of `cosh`."""
    return ops.mlx_arccosh(a)


def arctanh(a: Array) -> Array:
    """The inverse of `tanh`."""
    return ops.mlx_arctanh(a)


def degrees(a: Array) -> Array:
    """Radians as degrees."""
    return ops.mlx_degrees(a)


def radians(a: Array) -> Array:
    """Degrees as radians."""
    return ops.mlx_radians(a)


def floor(a: Array) -> Array:
    """Round down."""
    return ops.mlx_floor(a)


def ceil(a: Array) -> Array:
    """Round up."""
    return ops.mlx_ceil(a)


def real(a: Array) -> Array:
    """The real part."""
    return ops.mlx_real(a)


def imag(a: Array) -> Array:
    """The imaginary part."""
    return ops.mlx_imag(a)


def conjugate(a: Array) -> Array:
    """The complex conjugate."""
    return ops.mlx_conjugate(a)


def is_nan(a: Array) -> Array:
    """True at NaN."""
    return ops.mlx_isnan(a)


def is_inf(a: Array) -> Array:
    """True at either infinity."""
    return ops.mlx_isinf(a)


def is_posinf(a: Array) -> Array:
    """True at positive infinity."""
    return ops.mlx_isposinf(a)


def is_neginf(a: Array) -> Array:
    """True at negative infinity."""
    return ops.mlx_isneginf(a)


def is_finite(a: Array) -> Array:
    """False at NaN and the infinities."""
    return ops.mlx_isfinite(a)


def logical_not(a: Array) -> Array:
    """True at zero."""
    return ops.mlx_logical_not(a)


def bitwise_invert(a: Array) -> Array:
    """`~a` for integers."""
    return ops.mlx_bitwise_invert(a)


def copy(a: Array) -> Array:
    """A new array with the same values."""
    return ops.mlx_copy(a)


def stop_gradient(a: Array) -> Array:
    """The same values, as a constant to every derivative."""
    return ops.mlx_stop_gradient(a)


def round(a: Array, decimals: int = 0) -> Array:
    """Round to the nearest, ties to even."""
    return ops.mlx_round(a, decimals)


def nan_to_num(
    a: Array, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Array:
    """Replace NaN, and each infinity with the given value or the dtype's extreme."""
    limits = (math.nan if limit is None else limit for limit in (posinf, neginf))
    return ops.mlx_nan_to_num(a, nan, *limits)


def relu(a: Array) -> Array:
    """`max(a, 0)`."""
    return ops.mlx_maximum(a, ops.mlx_zeros_like(a))


def silu(a: Array) -> Array:
    """`a * sigmoid(a)`."""
    return sigmoid(a) * a


def gelu(a: Array) -> Array:
    """`a` times the standard normal distribution function of `a`."""
    return (erf(a * math.sqrt(0.5)) + 1) * a * 0.5


def gelu_tanh(a: Array) -> Array:
    """The tanh approximation of `gelu`."""
    inner = (square(a) * 0.044715 + 1) * a * math.sqrt(2 / math.pi)
    return (tanh(inner) + 1) * a * 0.5
