"""Making, reading and freeing arrays."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import given

from pymlxc import core as mx
from pymlxc.core import DType
from support.arrays import close, gradient, normal
from support.strategies import seeded, shapes, views

NUMPY_DTYPES = [dtype for dtype in DType if dtype is not DType.BFLOAT16]


@pytest.mark.parametrize("dtype", NUMPY_DTYPES, ids=str)
def test_numpy_data_keeps_its_dtype_and_values(dtype):
    values = np.arange(6).reshape(2, 3).astype(str(dtype))
    array = mx.from_numpy(values)
    assert (array.dtype, array.shape, array.size, array.ndim) == (dtype, (2, 3), 6, 2)
    assert (array.num_bytes(), array.bytes()) == (values.nbytes, values.tobytes())
    np.testing.assert_array_equal(np.asarray(array), values, strict=True)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(True, "bool"), (3, "int32"), (2**40, "int64"), (0.5, "float32"), (1j, "complex64")],
)
def test_python_numbers_get_default_dtypes(value, dtype):
    for array in (mx.from_value(value), mx.array([value]), mx.Array(value)):
        assert (str(array.dtype), array.item()) == (dtype, value)


def test_bfloat16_rounds_to_even_and_reads_as_float32():
    array = mx.array([1 + 2**-8, 1 + 3 * 2**-8, np.nan, -np.inf], DType.BFLOAT16)
    expected = np.array([1, 1 + 2**-6, np.nan, -np.inf], np.float32)
    np.testing.assert_array_equal(array.numpy(), expected, strict=True)


@pytest.mark.parametrize("dtype", [DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32], ids=str)
def test_accessors_convert_instead_of_reinterpreting(dtype):
    array = mx.from_values([1.5, -2.5, 3.0, 0.0], 2, 2, dtype=dtype)
    assert array.floats() == list(array.iter()) == [1.5, -2.5, 3.0, 0.0]
    assert array.ints() == array.data_int32() == [1, -2, 3, 0]
    assert (array[0, 0].float(), array[0, 1].int(), array[1, 1].bool()) == (1.5, -2, False)
    assert (array.dims(), array.dim(-1), array.num_dims()) == ([2, 2], 2, 2)


def test_python_protocols():
    array = mx.array([[1, 2], [3, 4]])
    assert (len(array), [row.tolist() for row in array]) == (2, [[1, 2], [3, 4]])
    assert (float(array[0, 1]), int(array[1, 0]), "abc"[array[0, 0]]) == (2.0, 3, "b")
    assert (4 in array, 5 in array, f"{array.mean():.2f}") == (True, False, "2.50")
    assert repr(array[0]) == array[0].string() == "Array([1, 2], shape=(2,), dtype=int32)"
    assert repr(mx.zeros((2**13, 2**13))) == "Array(shape=(8192, 8192), dtype=float32)"
    with pytest.raises(ValueError, match="not a single value"):
        bool(array)
    with pytest.raises(TypeError, match="no length"):
        len(array.sum())


def test_a_transpose_reads_in_its_own_order():
    transposed = mx.from_values([1, 2, 3, 4, 5, 6], 2, 3).T
    assert transposed.ints() == [1, 4, 2, 5, 3, 6]
    assert not transposed.is_row_contiguous()
    assert mx.contiguous(transposed).is_row_contiguous()


@seeded(80)
@given(shapes.flatmap(views))
def test_strided_views_cross_in_both_directions(pair):
    ours, expected = pair
    assert ours.tolist() == expected.tolist()
    assert ours.bytes() == mx.from_numpy(expected).bytes() == expected.tobytes()
    assert mx.from_numpy(expected.astype(">f4")).tolist() == expected.tolist()
    close(np.from_dlpack(ours), expected, 0)


def test_data_is_copied_both_ways():
    source = np.ones(3, np.float32)
    array = mx.from_numpy(source)
    source[0] = array.numpy()[1] = 7
    assert array.tolist() == [1, 1, 1]
    with pytest.raises(BufferError, match="only as a copy"):
        array.__dlpack__(copy=False)


@pytest.mark.parametrize("dtype", DType, ids=str)
def test_pickles_and_copies_keep_everything(dtype):
    array = mx.array([[1, 0, 3]], dtype)
    for twin in (pickle.loads(pickle.dumps(array)), copy.copy(array), copy.deepcopy(array)):
        assert (twin.dtype, twin.tolist()) == (dtype, array.tolist())
    assert mx.from_bytes(array.bytes(), (3,), dtype).tolist() == array.tolist()[0]


def test_an_array_made_of_arrays_keeps_their_gradients():
    x = mx.array(3.0)
    close(gradient(lambda x: mx.array([[x, 1.0], [x * x, x]]), x), [8.0])
    close(gradient(lambda x: mx.from_values([x, x], 2, 1) * [x], x), [12.0])


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: mx.from_values([1, 2, 3], 2, 2), ValueError, "3 values"),
        (lambda: mx.from_values([1]), ValueError, "needs a shape"),
        (lambda: mx.from_bytes(b"abc", (1,), "float32"), ValueError, "3 bytes"),
        (lambda: mx.array(["a"]), TypeError, "holds numbers"),
        (lambda: mx.array([[1], [2, 3]]), ValueError, "inhomogeneous"),
        (lambda: mx.array([300], DType.UINT8), OverflowError, "300 does not fit"),
        (lambda: mx.from_numpy([1]), TypeError, "NumPy array"),
        (lambda: mx.zeros((2, -1)), ValueError, "shape"),
        (lambda: mx.zeros(2, "float8"), ValueError, "unknown dtype"),
        (lambda: mx.exp(np.ones(2)), TypeError, "expected an Array, got ndarray"),
        (lambda: mx.eval([mx.ones(1)]), TypeError, "expected an Array, got list"),
        (lambda: mx.arange(0, 5, 0), ValueError, "steps of 0"),
        (lambda: mx.arange(0, 5, 0.5, DType.INT32), ValueError, "steps of 0.5"),
        (lambda: mx.arange(2**40, 2**40 + 2), OverflowError, "does not fit in int32"),
    ],
)
def test_bad_input_is_named(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_free_counts_bytes_once_and_later_use_raises():
    array = mx.ones(4)
    twin, derived = array.clone(), array + 1
    assert (mx.free(array, None, array), mx.free(array)) == (16, 0)
    assert (array.valid(), repr(array)) == (False, "Array(<freed>)")
    for use in (mx.exp, mx.eval, mx.sum, len, np.asarray, lambda a: a + twin, lambda a: a[0]):
        with pytest.raises(ValueError, match="has been freed"):
            use(array)
    assert (twin.tolist(), derived.tolist()) == ([1] * 4, [2] * 4)


def test_set_rebinds_one_name_only():
    array = mx.ones(2)
    twin = array.clone()
    array.set(mx.array([5]))
    assert (array.tolist(), twin.tolist()) == ([5], [1, 1])
    array.set_float64(0.1)
    assert (array.dtype, array.float()) == (DType.FLOAT64, 0.1)


@pytest.mark.parametrize(
    "evaluate", [mx.eval, mx.eval_async, mx.materialize, mx.materialize_async, mx.detach]
)
def test_evaluation_lets_go_of_the_graph(evaluate):
    mx.synchronize()
    before = mx.get_active_memory()
    total = mx.from_numpy(np.ones(2**20, np.float32)).sum()
    assert mx.get_active_memory() >= before + 2**22
    evaluate(total, None)
    mx.synchronize()
    assert mx.get_active_memory() < before + 2**20
    assert total.float() == 2**20


def test_creation_matches_numpy():
    close(mx.zeros((2, 0)), np.zeros((2, 0)))
    close([mx.ones(3), mx.full((2, 2), [1, 2])], [np.ones(3), np.full((2, 2), [1, 2])])
    close(mx.linspace(-1, 2, 7), np.linspace(-1, 2, 7))
    close(
        [mx.eye(3), mx.eye(2, 4, 1), mx.eye(2, k=-9)], [np.eye(3), np.eye(2, 4, 1), 0 * np.eye(2)]
    )
    like = mx.array(normal(2), DType.FLOAT16)
    assert (mx.zeros_like(like).tolist(), mx.ones_like(like).dtype) == ([0, 0], DType.FLOAT16)


@pytest.mark.parametrize("span", [(5,), (2, 11, 3), (5, -4, -2), (3, 1), (0, 100, 0.001), (1.5, 4)])
def test_arange_matches_numpy(span):
    close(mx.arange(*span), np.arange(*span))


def test_arange_is_exact_in_narrow_and_wide_dtypes():
    assert mx.arange(0, 1025, 1, DType.BFLOAT16)[-1].float() == 1024
    assert mx.arange(2**60 + 1, 2**60 + 3, 1, DType.INT64).tolist() == [2**60 + 1, 2**60 + 2]


def test_dtype_names():
    assert DType.parse("BF16") is DType.unmarshal_json('"bfloat16"') is mx.DTYPE_BFLOAT16
    assert DType.parse(np.int8).string() == "int8"
    with pytest.raises(ValueError, match="unknown dtype"):
        DType.unmarshal_json('"float128"')


def test_vectors_own_their_items():
    first = mx.array(1)
    vector = mx.new_vector_array_from_value(first)
    vector.append(mx.array(2))
    mx.free(first)
    assert [vector.get(i).int() for i in range(vector.size())] == [1, 2]
    vector.set_value(mx.array(3))
    assert ([a.int() for a in vector], len(mx.new_vector_array())) == ([3], 0)
    assert list(mx.new_vector_string_from_slice("ab")) == ["a", "b"]
    assert mx.new_vector_string_from_value("a").get(0) == "a"
    with pytest.raises(IndexError):
        mx.new_vector_string().get(0)
    vector.free()
    with pytest.raises(ValueError, match="freed"):
        vector.size()
