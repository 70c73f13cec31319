"""Data crossing between Python and MLX. Data is always copied."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pymlxc.common.errors import MLXError
from pymlxc.core import evaluation, shaping, trace
from pymlxc.core.arrays import Array, Operand, Scalar, live, ops
from pymlxc.core.dtype import DType, code
from pymlxc.core.native import ffi, ints, lib

_INT32 = np.iinfo(np.int32)
# Python's numbers have no width, and MLX's defaults are 32 bits.
_DEFAULT_DTYPES = {"i": DType.INT32, "f": DType.FLOAT32, "c": DType.COMPLEX64}
_LARGEST_PRINTED = 2**24
_BLOCK = 2**22


def _row_major(array: Array) -> tuple[Array, Any]:
    """An evaluated row-major twin, and a pointer to its data that is valid while it lives."""
    array = live(array).clone()  # Another thread may `set` or `free` the caller's meanwhile.
    if 0 in array.shape:
        return array, ffi.NULL
    if not array.is_row_contiguous():
        array = shaping.contiguous(array)
        evaluation.eval(array)
    data = lib.mlx_array_data_uint8(array)
    if not data:
        raise MLXError("an evaluated array has no data")
    return array, data


def stored(array: Array) -> NDArray[Any]:
    """A row-major copy of the elements as they are stored, so bfloat16 as uint16."""
    array, data = _row_major(array)
    result = np.empty(array.shape, array.dtype.storage)
    if result.size:
        ffi.memmove(result.reshape(-1).view(np.uint8), data, result.nbytes)
    return result


def stored_blocks(array: Array) -> Iterator[bytes]:
    """The bytes of `stored`, a block at a time, so that no second copy exists whole."""
    array, data = _row_major(array)
    size = array.num_bytes()
    for start in range(0, size, _BLOCK):
        yield ffi.buffer(data + start, min(_BLOCK, size - start))[:]


def to_numpy(array: Array) -> NDArray[Any]:
    """A NumPy copy. bfloat16 comes out as float32."""
    data = stored(array)
    if array.dtype is not DType.BFLOAT16:
        return data
    wide = data.astype(np.uint32)
    wide <<= 16
    return wide.view(np.float32)


def describe(array: Array) -> str:
    if not array.valid():
        return "Array(<freed>)"
    facts = f"shape={array.shape}, dtype={array.dtype}"
    # Printing must not start a large computation, as a debugger's view of locals would.
    if array.size > _LARGEST_PRINTED:
        return f"Array({facts})"
    try:
        values = np.array2string(to_numpy(array), separator=", ", prefix="Array(")
    except MLXError:  # The placeholders of compile and vmap have no values.
        return f"Array({facts})"
    return f"Array({values}, {facts})"


def _from_stored(data: NDArray[Any], dtype: DType) -> Array:
    shape = shaping.checked_shape(data.shape)
    flat = np.ascontiguousarray(data, dtype.storage).reshape(-1).view(np.uint8)
    return ops.mlx_array_new_data(ffi.from_buffer(flat), *ints(shape), code(dtype))


def _bfloat16_bits(values: NDArray[Any]) -> NDArray[np.uint16]:
    """Round to the nearest bfloat16, ties to even."""
    wide = values.astype(np.float32).reshape(-1)
    bits = wide.view(np.uint32)
    rounded = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
    return np.where(np.isnan(wide), 0x7FC0, rounded).astype(np.uint16).reshape(values.shape)


def from_bytes(data: bytes, shape: Sequence[int], dtype: DType | str) -> Array:
    """An array of row-major elements as `Array.bytes` gives them."""
    dtype, shape = DType.parse(dtype), shaping.checked_shape(shape)
    if len(data) != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{len(data)} bytes do not make a {dtype} array of shape {shape}")
    return _from_stored(np.frombuffer(data, dtype.storage).reshape(shape), dtype)


def from_numpy(data: NDArray[Any]) -> Array:
    """Copy a NumPy array of any strides and byte order, keeping its dtype."""
    if not isinstance(data, np.ndarray | np.generic):
        raise TypeError(f"expected a NumPy array, got {type(data).__name__}")
    return array(data)


def array(data: object, dtype: DType | None = None) -> Array:
    """Make an array from a number, nested sequences or anything that NumPy can read.

    Args:
        data: The values, which are copied. Python's floats become float32 and its ints int32
            (int64 if they need it). NumPy data keeps its dtype.
        dtype: A dtype to convert to.

    Example:
        >>> a = mlx.array([[1, 2, 3], [4, 5, 6]], mlx.DTYPE_FLOAT32)
        >>> a.shape, a[1].tolist()
        ((2, 3), [4.0, 5.0, 6.0])
    """
    if isinstance(data, Array):
        return data.clone() if dtype is None else data.astype(dtype)
    if isinstance(data, (list, tuple)) and _holds_arrays(data):
        # NumPy would read their values, which loses their gradients.
        return shaping.stack(array(item, dtype) for item in data)
    values = np.asarray(data)
    if values.dtype.name == "bfloat16":  # From ml_dtypes.
        return array(_from_stored(values.view(np.uint16), DType.BFLOAT16), dtype)
    if values.dtype.kind not in "biufc":
        raise TypeError(f"an array holds numbers of at most 64 bits, not {values.dtype.name} data")
    is_python = not hasattr(data, "dtype")
    target = _inferred(values, is_python) if dtype is None else DType.parse(dtype)
    if is_python and target.is_integer and values.size and values.dtype.kind in "iu":
        check_fits(target, int(values.min()), int(values.max()))
    with np.errstate(over="ignore"):
        return _from_stored(_bfloat16_bits(values) if target is DType.BFLOAT16 else values, target)


def check_fits(dtype: DType, *numbers: int) -> None:
    limits = np.iinfo(dtype.storage)
    for number in numbers:
        if not limits.min <= number <= limits.max:
            raise OverflowError(f"{number} does not fit in {dtype}")


def _holds_arrays(items: Sequence[Any]) -> bool:
    kinds = set(map(type, items))
    if any(issubclass(kind, Array) for kind in kinds):
        return True
    return kinds <= {list, tuple} and any(map(_holds_arrays, items))


def _inferred(values: NDArray[Any], is_python: bool) -> DType:
    kind = values.dtype.kind
    if not is_python or values.dtype.itemsize < 8 or kind not in _DEFAULT_DTYPES:
        return DType.parse(values.dtype)
    if kind == "i" and values.size and (values.min() < _INT32.min or values.max() > _INT32.max):
        return DType.INT64
    return _DEFAULT_DTYPES[kind]


def from_value(value: Scalar, dtype: DType | None = None) -> Array:
    """A scalar array: bool, int32, float32 or complex64, or a NumPy scalar's own type."""
    if not isinstance(value, int | float | complex | np.generic):
        raise TypeError(f"expected a number, got {type(value).__name__}")
    return array(value, dtype)


def from_values(
    values: Iterable[Scalar] | NDArray[Any], *shape: int, dtype: DType | None = None
) -> Array:
    """An array of `shape` from a flat list of values, row by row.

    Args:
        values: Exactly as many numbers as the shape holds.
        *shape: The length of each axis.
        dtype: A dtype to convert to. Without it, the rules of `array` apply.

    Example:
        >>> mlx.from_values([1, 2, 3, 4], 2, 2).tolist()
        [[1, 2], [3, 4]]
    """
    dims = shaping.checked_shape(shaping.spread(shape))
    if not dims:
        raise ValueError("from_values needs a shape; use array() to infer one, or from_value()")
    if isinstance(values, bytes | bytearray):
        values = np.frombuffer(values, np.uint8)
    flat = array(values if hasattr(values, "dtype") else list(values), dtype)
    if flat.size != math.prod(dims) or not flat.size:
        raise ValueError(f"{flat.size} values do not make an array of shape {dims}")
    if trace.is_traced(flat):
        return flat.reshape(dims)
    # Reshaped on the host, so that the result counts as known when it is used as an index.
    return _from_stored(stored(flat).reshape(dims), flat.dtype)


def operand(value: object, like: DType) -> Array:
    """`value` as an Array to combine with one of dtype `like`. A number does not widen that."""
    if isinstance(value, Array):
        return value
    if isinstance(value, np.generic):
        value = value.item()
    if not isinstance(value, (int, float)):
        if not isinstance(value, complex | np.ndarray | list | tuple):
            raise TypeError(f"expected an Array or a number, got {type(value).__name__}")
        return array(value)
    if like is DType.FLOAT32:
        return ops.mlx_array_new_float32(value)
    if like.is_floating:
        return array(float(value), like)
    return array(value, like if like.is_integer and isinstance(value, int) else None)


def operands(a: Operand, b: Operand) -> tuple[Array, Array]:
    """Both sides of a binary op as Arrays."""
    if isinstance(b, Array):
        return operand(a, b.dtype), b
    a = operand(a, DType.BOOL)
    return a, operand(b, a.dtype)
