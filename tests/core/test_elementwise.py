"""Elementwise ops against NumPy."""

import math
import operator

import numpy as np
import pytest
from hypothesis import given, strategies as st
from hypothesis.extra import numpy as hnp

from pymlxc import core as mx
from pymlxc.core import DType
from support.arrays import close, normal
from support.strategies import seeded, views

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
erf = np.vectorize(math.erf, otypes=[float])


def named_alike(names):
    return {name: getattr(np, name) for name in names.split()}


UNARY = {
    **named_alike("abs negative sign reciprocal square sqrt exp expm1 log log2 log10 log1p copy"),
    **named_alike("sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh"),
    **named_alike("degrees radians floor ceil round real imag conjugate logical_not"),
    "rsqrt": lambda x: x**-0.5,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "relu": lambda x: np.maximum(x, 0),
    "erf": erf,
    "gelu": lambda x: x * (1 + erf(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "stop_gradient": np.copy,
}
BINARY = {
    **named_alike("add subtract divide maximum minimum logaddexp arctan2 floor_divide remainder"),
    **named_alike("equal not_equal less less_equal greater greater_equal logical_and logical_or"),
    "mul": np.multiply,
    "power": np.power,
    "is_close": np.isclose,
}
OPERATORS = "add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift lt le gt ge eq ne"
shape_pairs = hnp.mutually_broadcastable_shapes(num_shapes=2, max_dims=3, min_side=0, max_side=3)
view_pairs = shape_pairs.flatmap(lambda both: st.tuples(*map(views, both.input_shapes)))


@pytest.mark.parametrize("name", UNARY)
def test_unary_ops(name):
    values = np.append(normal(39, scale=2), np.float32([0.5, 2.5, -1.5])).reshape(6, 7)
    close(getattr(mx, name)(mx.array(values).T), UNARY[name](values.T), 1e-4)


@seeded(30)
@given(view_pairs)
def test_binary_ops_broadcast_strided_views(pairs):
    (a, x), (b, y) = pairs
    for name, reference in BINARY.items():
        close(getattr(mx, name)(a, b), reference(x, y), 1e-4)
    close(mx.where(a > 0, a, b), np.where(x > 0, x, y))


@pytest.mark.parametrize("name", OPERATORS.split())
def test_operators_take_arrays_numbers_and_numpy_on_either_side(name):
    op, x, y = getattr(operator, name), np.int32([7, -7, 3, 0]), np.int32([2, 2, 3, 5])
    for left, right in [(mx.array(x), mx.array(y)), (x, mx.array(y)), (mx.array(x), y.tolist())]:
        close(op(left, right), op(x, y))
    close([op(mx.array(x), 3), op(3, mx.array(y))], [op(x, 3), op(3, y)])


def test_sign_operators_and_named_bitwise_ops():
    x = np.int32([5, -3, 0])
    a = mx.array(x)
    close([-a, +a, abs(a), ~a, ~(a > 0), mx.bitwise_invert(a)], [-x, x, abs(x), ~x, x <= 0, ~x])
    for name in ("bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift"):
        close(getattr(mx, name)(a, 2), getattr(np, name)(x, 2))


@pytest.mark.parametrize("dtype", [DType.FLOAT16, DType.BFLOAT16], ids=str)
def test_numbers_do_not_widen_floats(dtype):
    a = mx.ones(2, dtype)
    results = [a * 0.5, 2 - a, a / np.float32(2), mx.add_scalar(a, 1), mx.mul_scalar(a, 3)]
    results += [mx.clip(a, 2, 3), mx.where(a > 5, a, 4.0)]
    assert {result.dtype for result in results} == {dtype}
    assert [result[0].float() for result in results] == [0.5, 1, 0.5, 2, 3, 2, 4]


def test_numbers_keep_an_integer_dtype_or_say_that_they_do_not_fit():
    a = mx.array([200], DType.UINT8)
    assert ((a + 1).dtype, (a * 0.5).tolist()) == (DType.UINT8, [100.0])
    with pytest.raises(OverflowError, match="300 does not fit in uint8"):
        a + 300


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
def test_integer_division_never_traps(dtype):
    limits = np.iinfo(dtype)
    edges = [limits.min, limits.min + 1, -7, -1, 0, 1, 2, 7, limits.max]
    x = np.array([edge for edge in edges if edge >= limits.min], dtype)
    a, b = mx.array(x[:, None]), mx.array(x)
    assert (a // b).tolist() == (x[:, None] // x).tolist()
    assert (a % b).tolist() == (x[:, None] % x).tolist()


def test_float_division_agrees_with_its_remainder():
    x, y = np.float32([1, -7, 1, 0]), np.float32([0.1, 2, 0, 0])
    close([mx.array(x) // y, mx.array(x) % y], [x // y, x % y])


def test_negative_integer_powers_round_towards_zero():
    powers = mx.array([2, 1, -1, -1, 0, 3]) ** mx.array([-1, -5, -3, -2, -1, 4])
    assert powers.tolist() == [0, 1, -1, 1, 0, 81]


def test_special_values():
    x = np.float32([np.nan, np.inf, -np.inf, 1])
    a = mx.array(x)
    for name in ("nan", "inf", "posinf", "neginf", "finite"):
        close(getattr(mx, f"is_{name}")(a), getattr(np, f"is{name}")(x))
    close([mx.nan_to_num(a), mx.nan_to_num(a, 2, 3, 4)], [np.nan_to_num(x), [2, 3, 4, 1]])
    close([mx.maximum(a, 0), mx.minimum(a, 0)], [np.maximum(x, 0), np.minimum(x, 0)])
    assert [mx.array_equal(a, a).bool(), mx.array_equal(a, a, True).bool()] == [False, True]
    assert [mx.all_close(a, a).bool(), mx.all_close(a, a, equal_nan=True).bool()] == [False, True]


def test_inverse_erf_rounding_clipping_and_complex_parts():
    x = np.float32([-0.9, 0.123, 0.5])
    a, z = mx.array(x), mx.array([3 + 4j])
    close([mx.erfinv(mx.array(erf(x), "float32")), mx.round(a, 2)], [x, x.round(2)])
    close([mx.clip(a, 0), mx.clip(a, None, 0.2), mx.clip(a)], [x.clip(0), x.clip(None, 0.2), x])
    close([mx.real(z), mx.imag(z), mx.conjugate(z), abs(z)], [[3], [4], [3 - 4j], [5]])
    with pytest.raises(TypeError, match="real numbers"):
        mx.erf(z)


def test_closeness_of_unsigned_integers_does_not_wrap():
    assert mx.is_close(mx.array([1], DType.UINT8), mx.array([2], DType.UINT8), 0, 2).bool()


def test_conversions_and_views():
    x = np.float32([1.5, -2.75])
    assert mx.astype(mx.array(x), DType.INT32).tolist() == [1, -2]
    assert mx.view(mx.array(x), DType.UINT8).tolist() == x.view(np.uint8).tolist()
    assert mx.view(mx.array([0, 2, 255], DType.UINT8), DType.BOOL).sum().int() == 2


def test_depends_keeps_values():
    a = mx.array([1.0, 2.0])
    close(mx.depends([a * 2], [mx.exp(a)]), [[2, 4]])
    assert mx.depends([], [a]) == mx.depends(iter(()), [a]) == []
