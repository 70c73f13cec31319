"""`Array`."""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pymlxc.core.dtype import BY_CODE, DType
from pymlxc.core.native import Handle, lib, query

Scalar: TypeAlias = bool | int | float | complex | np.generic
ArrayElement: TypeAlias = Scalar
Axes: TypeAlias = int | Sequence[int] | None


def _operator(name: str, reflected: bool = False) -> Callable[[Array, Operand], Array]:
    def method(self: Array, other: Operand) -> Array:
        if not isinstance(other, _OPERAND_TYPES):
            return NotImplemented
        op: Callable[[Operand, Operand], Array] = getattr(elementwise, name)
        return op(other, self) if reflected else op(self, other)

    return method


class Array(Handle):
    """A lazy n-dimensional array. Ops build a graph; reading a value, or `eval`, computes it.

    Make one with `array`, `from_values`, `from_numpy` or a creation op such as `zeros`. Its memory
    goes with its last reference, and `free` lets go of it sooner.
    """

    __slots__ = ("__weakref__",)
    __array_priority__ = 100  # So that `ndarray + Array` comes to us.

    def __init__(self, data: object, dtype: DType | None = None) -> None:
        self.set(host.array(data, dtype))

    @property
    def shape(self) -> tuple[builtins.int, ...]:
        shape: tuple[builtins.int, ...] = lib.shape_of(self)
        return shape

    @property
    def dtype(self) -> DType:
        number: builtins.int = lib.mlx_array_dtype(self)
        return BY_CODE[number]

    @property
    def size(self) -> builtins.int:
        """The number of elements."""
        return math.prod(lib.shape_of(self))

    @property
    def ndim(self) -> builtins.int:
        number: builtins.int = lib.mlx_array_ndim(self)
        return number

    @property
    def T(self) -> Array:
        """The array with its axes reversed."""
        return shaping.transpose(self)

    def num_dims(self) -> builtins.int:
        return self.ndim

    def dims(self) -> list[builtins.int]:
        return list(self.shape)

    def dim(self, i: builtins.int) -> builtins.int:
        """The length of axis `i`, which may be negative."""
        shape = self.shape
        return shape[shaping.normal_axis(i, len(shape))]

    def num_bytes(self) -> builtins.int:
        return self.size * self.dtype.itemsize

    def valid(self) -> builtins.bool:
        """False once the array has been freed."""
        return builtins.bool(lib.is_live(self))

    def clone(self) -> Array:
        """A second name for the same data, which outlives a `free` or `set` of this one."""
        return ops.share(self)

    def set(self, other: Array) -> None:
        """Make this object stand for `other`'s value."""
        lib.assign(self, other)

    def set_float64(self, value: builtins.float) -> None:
        """Make this object stand for a float64 scalar."""
        self.set(host.array(builtins.float(value), DType.FLOAT64))

    def is_row_contiguous(self) -> builtins.bool:
        """Whether the elements lie in row-major order. Only evaluation settles that."""
        evaluation.eval(self)
        return builtins.bool(query("bool", lib._mlx_array_is_row_contiguous, self))

    # Reading. Each evaluates, follows strides and converts, whatever the dtype.

    def numpy(self) -> NDArray[Any]:
        """A NumPy copy. bfloat16 comes out as float32."""
        return host.to_numpy(self)

    def tolist(self) -> Any:
        """Nested lists of Python numbers."""
        return self.numpy().tolist()

    def item(self) -> Any:
        """The only element, as a Python number."""
        if self.size != 1:
            raise ValueError(f"an array of shape {self.shape} is not a single value")
        return self.numpy().item()

    def int(self) -> builtins.int:
        return builtins.int(self.item())

    def float(self) -> builtins.float:
        return builtins.float(self.item())

    def bool(self) -> builtins.bool:
        return builtins.bool(self.item())

    def floats(self) -> list[builtins.float]:
        """Every element in row-major order."""
        return list(map(builtins.float, self.numpy().ravel().tolist()))

    def ints(self) -> list[builtins.int]:
        """Every element in row-major order, rounded towards zero."""
        return list(map(builtins.int, self.numpy().ravel().tolist()))

    def data_int32(self) -> list[builtins.int]:
        return self.astype(DType.INT32).ints()

    def iter(self) -> Iterator[builtins.float]:
        """Every element in row-major order. `iter(array)` gives rows instead."""
        return builtins.iter(self.floats())

    def bytes(self) -> builtins.bytes:
        """The elements as stored, in row-major order."""
        return host.stored(self).tobytes()

    def string(self) -> str:
        return repr(self)

    # Ops that read better as methods.

    def astype(self, dtype: DType) -> Array:
        return elementwise.astype(self, dtype)

    def reshape(self, *shape: builtins.int | Sequence[builtins.int]) -> Array:
        return shaping.reshape(self, *shape)

    def transpose(self, *axes: builtins.int | Sequence[builtins.int]) -> Array:
        return shaping.transpose(self, *axes)

    def sum(self, axis: Axes = None, keep_dims: builtins.bool = False) -> Array:
        return reduction.sum(self, axis, keep_dims)

    def mean(self, axis: Axes = None, keep_dims: builtins.bool = False) -> Array:
        return reduction.mean(self, axis, keep_dims)

    def max(self, axis: Axes = None, keep_dims: builtins.bool = False) -> Array:
        return reduction.max(self, axis, keep_dims)

    def min(self, axis: Axes = None, keep_dims: builtins.bool = False) -> Array:
        return reduction.min(self, axis, keep_dims)

    # Python's protocols.

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __pow__, __rpow__ = _operator("power"), _operator("power", True)
    __and__, __rand__ = _operator("bitwise_and"), _operator("bitwise_and", True)
    __or__, __ror__ = _operator("bitwise_or"), _operator("bitwise_or", True)
    __xor__, __rxor__ = _operator("bitwise_xor"), _operator("bitwise_xor", True)
    __lshift__, __rlshift__ = _operator("left_shift"), _operator("left_shift", True)
    __rshift__, __rrshift__ = _operator("right_shift"), _operator("right_shift", True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __matmul__(self, other: Array | NDArray[Any]) -> Array:
        return products.matmul(*host.operands(self, other))

    def __rmatmul__(self, other: NDArray[Any]) -> Array:
        return products.matmul(*host.operands(other, self))

    def __neg__(self) -> Array:
        return unary.negative(self)

    def __pos__(self) -> Array:
        return self.clone()

    def __abs__(self) -> Array:
        return unary.abs(self)

    def __invert__(self) -> Array:
        return unary.logical_not(self) if self.dtype is DType.BOOL else unary.bitwise_invert(self)

    def __getitem__(self, key: object) -> Array:
        return subscript.get(self, key)

    def __setitem__(self, key: object, value: Operand) -> None:
        self.set(subscript.updated(self, key, value))

    def __len__(self) -> builtins.int:
        if not self.ndim:
            raise TypeError("a scalar array has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return (self[row] for row in range(len(self)))

    def __contains__(self, value: Operand) -> builtins.bool:
        return reduction.any(elementwise.equal(self, value)).bool()

    def __bool__(self) -> builtins.bool:
        return self.bool()

    def __int__(self) -> builtins.int:
        return self.int()

    def __float__(self) -> builtins.float:
        return self.float()

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> builtins.int:
        if self.ndim or not self.dtype.is_integer:
            raise TypeError("only an integer scalar array can stand for an int")
        return operator.index(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __repr__(self) -> str:
        return host.describe(self)

    def __array__(self, dtype: Any = None, copy: builtins.bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("an Array reaches NumPy only as a copy")
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(self, *, copy: builtins.bool | None = None, **options: object) -> object:
        return dlpack.export(self, copy, options.get("dl_device"))

    def __dlpack_device__(self) -> tuple[builtins.int, builtins.int]:
        return dlpack.HOST

    def __reduce__(self) -> tuple[Any, ...]:
        return host.from_bytes, (self.bytes(), self.shape, str(self.dtype))

    def __copy__(self) -> Array:
        return self.clone()

    def __deepcopy__(self, memo: object) -> Array:
        return self.clone()  # The data never changes, so sharing it is safe.


Operand: TypeAlias = Array | Scalar | NDArray[Any]
_OPERAND_TYPES = (Array, int, float, complex, np.generic, np.ndarray, list, tuple)
lib.set_array_type(Array)


class _ArrayFunctions(Protocol):
    def __getattr__(self, name: str) -> Callable[..., Array]: ...


class _ListFunctions(Protocol):
    def __getattr__(self, name: str) -> Callable[..., list[Array]]: ...


# `lib` again, typed for the wrappers that return an Array and for those that return a list of them.
ops: _ArrayFunctions = lib
list_ops: _ListFunctions = lib
# Returns its argument if that is an Array that has not been freed, and otherwise raises.
live: Callable[[object], Array] = lib.live
# A number that two Arrays share only if one is a clone of the other.
identity: Callable[[Array], int] = lib.serial_of


def shapes_of(arrays: Iterable[Array]) -> list[tuple[int, ...]]:
    """Their shapes, faster than by asking each."""
    return list(map(lib.shape_of, arrays))


def dtypes_among(arrays: Iterable[Array]) -> set[DType]:
    """Their dtypes, faster than by asking each."""
    return {BY_CODE[number] for number in set(map(lib.mlx_array_dtype, arrays))}


def free(*arrays: Array | None) -> int:
    """Let go of arrays now, and return their summed size in bytes.

    None and arrays that are already freed are skipped. Any later use of a freed array raises.
    """
    held = [a for a in arrays if a is not None and (not isinstance(a, Array) or a.valid())]
    distinct = {id(array): live(array) for array in held}.values()
    total = sum(array.num_bytes() for array in distinct)
    for array in distinct:
        lib.drop(array)
    return total


# The methods above forward to these modules, which in turn are written in terms of Array.
from pymlxc.core import (  # noqa: E402
    dlpack,
    elementwise,
    evaluation,
    host,
    products,
    reduction,
    shaping,
    subscript,
    unary,
)
