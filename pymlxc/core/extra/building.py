"""More ways to make and reshape arrays."""

import operator
from collections.abc import Callable, Sequence

from pymlxc.core import host, trace
from pymlxc.core.arrays import Array, Operand, list_ops, live, ops
from pymlxc.core.creation import full, zeros
from pymlxc.core.dtype import DType, code
from pymlxc.core.native import ints
from pymlxc.core.shaping import checked_shape, diagonal, normal_axis, reshape


def full_like(a: Array, vals: Operand, dtype: DType | None = None) -> Array:
    """`vals` in the shape of `a`, and by default in its dtype."""
    filler = host.array(vals, live(a).dtype if dtype is None else dtype)
    if trace.is_traced(filler):
        return full(live(a).shape, filler)
    return ops.mlx_full_like(a, filler, code(filler.dtype))


def identity(n: int, dtype: DType = DType.FLOAT32) -> Array:
    """The `n` by `n` identity matrix."""
    if not checked_shape((n, n))[0]:
        return zeros((0, 0), dtype)
    return ops.mlx_identity(n, code(DType.BOOL)).astype(dtype)  # A GPU scatters no 64-bit type.


def tri(n: int, m: int | None = None, k: int = 0, dtype: DType = DType.FLOAT32) -> Array:
    """An `n` by `m` matrix with ones on and below diagonal `k`."""
    rows, columns = checked_shape((n, n if m is None else m))
    return ops.mlx_tri(rows, columns, max(-rows, min(k, columns)), code(dtype))


def diag(a: Array, k: int = 0) -> Array:
    """A matrix with a vector on diagonal `k`, or diagonal `k` of a matrix."""
    if live(a).ndim == 2:
        return diagonal(a, k)
    shape = checked_shape([a.size + abs(operator.index(k))] * 2)
    matrix = ops.mlx_diag(a, k)
    return matrix if a.size else zeros(shape, a.dtype)


def bartlett(M: int) -> Array:
    """The triangular window of `M` points."""
    return ops.mlx_bartlett(*checked_shape([M]))


def blackman(M: int) -> Array:
    """The Blackman window of `M` points."""
    return ops.mlx_blackman(*checked_shape([M]))


def hamming(M: int) -> Array:
    """The Hamming window of `M` points."""
    return ops.mlx_hamming(*checked_shape([M]))


def hanning(M: int) -> Array:
    """The Hann window of `M` points."""
    return ops.mlx_hanning(*checked_shape([M]))


def _each(function: Callable[[Array], Array], arrays: Sequence[Array]) -> Array | list[Array]:
    return function(*arrays) if len(arrays) == 1 else list(map(function, arrays))


def atleast_1d(*arys: Array) -> Array | list[Array]:
    """An array with at least one axis. Several arrays give a list."""
    return _each(ops.mlx_atleast_1d, arys)


def atleast_2d(*arys: Array) -> Array | list[Array]:
    """`atleast_1d` with two axes: a vector becomes a row."""
    return _each(ops.mlx_atleast_2d, arys)


def atleast_3d(*arys: Array) -> Array | list[Array]:
    """`atleast_1d` with three axes: a matrix gains a last axis."""
    return _each(ops.mlx_atleast_3d, arys)


def broadcast_arrays(*arrays: Array) -> list[Array]:
    """Views of the arrays in the shape that they broadcast to."""
    return list_ops.mlx_broadcast_arrays(arrays)


def meshgrid(*arrays: Array, sparse: bool = False, indexing: str = "xy") -> list[Array]:
    """The coordinates of a grid, from those along each axis. "xy" swaps the first two axes."""
    if indexing not in ("xy", "ij"):
        raise ValueError(f"indexing must be 'xy' or 'ij', got {indexing!r}")
    checked_shape(live(array).size for array in arrays)
    return list_ops.mlx_meshgrid(arrays, sparse, indexing.encode())


def unflatten(a: Array, axis: int, shape: Sequence[int]) -> Array:
    """Split one axis into `shape`, in which one length may be -1."""
    axis = normal_axis(axis, live(a).ndim)
    lengths = reshape(zeros(a.shape[axis], DType.BOOL), shape).shape
    return ops.mlx_unflatten(a, axis, *ints(lengths))
