"""Elementwise functions of one array."""

import math

from pymlxc.core.arrays import Array, handle, wrap
from pymlxc.core.native import lib


def abs(a: Array) -> Array:
    """The absolute value."""
    return wrap(lib.mlx_abs(handle(a)))


def negative(a: Array) -> Array:
    """`-a`."""
    return wrap(lib.mlx_negative(handle(a)))


def sign(a: Array) -> Array:
    """-1, 0 or 1."""
    return wrap(lib.mlx_sign(handle(a)))


def reciprocal(a: Array) -> Array:
    """`1 / a`."""
    return wrap(lib.mlx_reciprocal(handle(a)))


def square(a: Array) -> Array:
    """`a * a`."""
    return wrap(lib.mlx_square(handle(a)))


def sqrt(a: Array) -> Array:
    """The square root."""
    return wrap(lib.mlx_sqrt(handle(a)))


def rsqrt(a: Array) -> Array:
    """`1 / sqrt(a)`."""
    return wrap(lib.mlx_rsqrt(handle(a)))


def exp(a: Array) -> Array:
    """`e ** a`."""
    return wrap(lib.mlx_exp(handle(a)))


def expm1(a: Array) -> Array:
    """`exp(a) - 1`, exact near 0."""
    return wrap(lib.mlx_expm1(handle(a)))


def log(a: Array) -> Array:
    """The natural logarithm."""
    return wrap(lib.mlx_log(handle(a)))


def log2(a: Array) -> Array:
    """The logarithm to base 2."""
    return wrap(lib.mlx_log2(handle(a)))


def log10(a: Array) -> Array:
    """The logarithm to base 10."""
    return wrap(lib.mlx_log10(handle(a)))


def log1p(a: Array) -> Array:
    """`log(1 + a)`, exact near 0."""
    return wrap(lib.mlx_log1p(handle(a)))


def sigmoid(a: Array) -> Array:
    """`1 / (1 + exp(-a))`."""
    return wrap(lib.mlx_sigmoid(handle(a)))


def erf(a: Array) -> Array:
    """The error function."""
    return wrap(lib.mlx_erf(handle(a)))


def erfinv(a: Array) -> Array:
    """The inverse of `erf`."""
    return wrap(lib.mlx_erfinv(handle(a)))


def sin(a: Array) -> Array:
    """The sine of radians."""
    return wrap(lib.mlx_sin(handle(a)))


def cos(a: Array) -> Array:
    """The cosine of radians."""
    return wrap(lib.mlx_cos(handle(a)))


def tan(a: Array) -> Array:
    """The tangent of radians."""
    return wrap(lib.mlx_tan(handle(a)))


def sinh(a: Array) -> Array:
    """The hyperbolic sine."""
    return wrap(lib.mlx_sinh(handle(a)))


def cosh(a: Array) -> Array:
    """The hyperbolic cosine."""
    return wrap(lib.mlx_cosh(handle(a)))


def tanh(a: Array) -> Array:
    """The hyperbolic tangent."""
    return wrap(lib.mlx_tanh(handle(a)))


def arcsin(a: Array) -> Array:
    """The inverse of `sin`."""
    return wrap(lib.mlx_arcsin(handle(a)))


def arccos(a: Array) -> Array:
    """The inverse of `cos`."""
    return wrap(lib.mlx_arccos(handle(a)))


def arctan(a: Array) -> Array:
    """The inverse of `tan`."""
    return wrap(lib.mlx_arctan(handle(a)))


def arcsinh(a: Array) -> Array:
    """The inverse of `sinh`."""
    return wrap(lib.mlx_arcsinh(handle(a)))


def arccosh(a: Array) -> Array:
    """The inverse of `cosh`."""
    return wrap(lib.mlx_arccosh(handle(a)))


def arctanh(a: Array) -> Array:
    """The inverse of `tanh`."""
    return wrap(lib.mlx_arctanh(handle(a)))


def degrees(a: Array) -> Array:
    """Radians as degrees."""
    return wrap(lib.mlx_degrees(handle(a)))


def radians(a: Array) -> Array:
    """Degrees as radians."""
    return wrap(lib.mlx_radians(handle(a)))


def floor(a: Array) -> Array:
    """Round down."""
    return wrap(lib.mlx_floor(handle(a)))


def ceil(a: Array) -> Array:
    """Round up."""
    return wrap(lib.mlx_ceil(handle(a)))


def real(a: Array) -> Array:
    """The real part."""
    return wrap(lib.mlx_real(handle(a)))


def imag(a: Array) -> Array:
    """The imaginary part."""
    return wrap(lib.mlx_imag(handle(a)))


def conjugate(a: Array) -> Array:
    """The complex conjugate."""
    return wrap(lib.mlx_conjugate(handle(a)))


def is_nan(a: Array) -> Array:
    """True at NaN."""
    return wrap(lib.mlx_isnan(handle(a)))


def is_inf(a: Array) -> Array:
    """True at either infinity."""
    return wrap(lib.mlx_isinf(handle(a)))


def is_posinf(a: Array) -> Array:
    """True at positive infinity."""
    return wrap(lib.mlx_isposinf(handle(a)))


def is_neginf(a: Array) -> Array:
    """True at negative infinity."""
    return wrap(lib.mlx_isneginf(handle(a)))


def is_finite(a: Array) -> Array:
    """False at NaN and the infinities."""
    return wrap(lib.mlx_isfinite(handle(a)))


def logical_not(a: Array) -> Array:
    """True at zero."""
    return wrap(lib.mlx_logical_not(handle(a)))


def bitwise_invert(a: Array) -> Array:
    """`~a` for integers."""
    return wrap(lib.mlx_bitwise_invert(handle(a)))


def copy(a: Array) -> Array:
    """A new array with the same values."""
    return wrap(lib.mlx_copy(handle(a)))


def stop_gradient(a: Array) -> Array:
    """The same values, as a constant to every derivative."""
    return wrap(lib.mlx_stop_gradient(handle(a)))


def round(a: Array, decimals: int = 0) -> Array:
    """Round to the nearest, ties to even."""
    return wrap(lib.mlx_round(handle(a), decimals))


def nan_to_num(
    a: Array, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Array:
    """Replace NaN, and each infinity with the given value or the dtype's extreme."""
    limits = (math.nan if limit is None else limit for limit in (posinf, neginf))
    return wrap(lib.mlx_nan_to_num(handle(a), nan, *limits))


def relu(a: Array) -> Array:
    """`max(a, 0)`."""
    zeros = wrap(lib.mlx_zeros_like(handle(a)))
    return wrap(lib.mlx_maximum(handle(a), handle(zeros)))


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
