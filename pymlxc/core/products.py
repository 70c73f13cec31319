"""Matrix products.

On a CPU, MLX sends only float32 products to BLAS, so 16-bit ones are widened on the way.
"""

import math
from collections.abc import Callable

from pymlxc.core import indexing, kernels, trace
from pymlxc.core.arrays import Array, live, ops
from pymlxc.core.dtype import HALVES, DType
from pymlxc.core.native import c_string
from pymlxc.core.shaping import unless_empty


def widened(product: Callable[..., Array], *arrays: Array) -> Array:
    """`product(*arrays)`, computed in float32 if that is faster here."""
    for array in arrays:
        if 0 in live(array).shape:  # MLX writes out of bounds in some empty products.
            return ops.mlx_zeros_like(product(*arrays))
    dtype = arrays[0].dtype
    if dtype in HALVES and kernels.choices().widens and all(a.dtype is dtype for a in arrays):
        return product(*(array.astype(DType.FLOAT32) for array in arrays)).astype(dtype)
    return product(*arrays)


def matmul(a: Array, b: Array) -> Array:
    """`a @ b`: [..., M, K], [..., K, N] -> [..., M, N]. The leading axes broadcast.

    Example:
        >>> mlx.matmul(mlx.ones((5, 2, 3)), mlx.ones((3, 4))).shape
        (5, 2, 4)
    """
    return widened(ops.mlx_matmul, a, b)


def addmm(c: Array, a: Array, b: Array, alpha: float = 1.0, beta: float = 1.0) -> Array:
    """`alpha * (a @ b) + beta * c`, in one pass."""
    # MLX's forward-mode rule ignores alpha and beta, and it refuses some empty arrays.
    if not trace.is_first_order() or 0 in live(a).shape:
        return matmul(a, b) * alpha + live(c) * beta
    return widened(lambda *three: ops.mlx_addmm(*three, alpha, beta), c, a, b)


@kernels.op("linear")
def project(x: Array, weight: Array, /) -> Array:
    """`x [..., in] @ weight [out, in].T` in x's dtype, whatever the weight's."""
    return matmul(x, (live(weight).astype(x.dtype) if live(x).dtype.is_floating else weight).T)


def outer(a: Array, b: Array) -> Array:
    """The matrix of every element of `a` times every element of `b`."""
    return ops.mlx_outer(a, b)


def einsum(subscripts: str, *operands: Array) -> Array:
    """A sum of products in Einstein's notation, such as "bij,bjk->bik"."""
    encoded = c_string(subscripts)
    if not operands or not all(c.isascii() and (c.isalpha() or c in ",->. ") for c in subscripts):
        raise ValueError(f"{subscripts!r} with {len(operands)} operands is not a valid einsum")
    return widened(lambda *arrays: ops.mlx_einsum(encoded, arrays), *operands)


def matrix_indices(stacked: Array, indices: Array | None) -> Array | None:
    """Indices that are safe for choosing among the matrices of `stacked`."""
    live(stacked)
    if indices is None:
        return None
    return indexing.in_range(indices, math.prod(stacked.shape[:-2]), negative=False)


def gather_mm(
    a: Array,
    b: Array,
    lhs_indices: Array | None = None,
    rhs_indices: Array | None = None,
    sorted: bool = False,
    *,
    sorted_indices: bool = False,
) -> Array:
    """`a[lhs_indices] @ b[rhs_indices]` over stacks of matrices, without copying them out.

    `sorted`, or `sorted_indices` as mlx.core calls it, promises ascending indices, for speed.
    """
    sorted = sorted or sorted_indices
    indices = matrix_indices(a, lhs_indices), matrix_indices(b, rhs_indices)
    return unless_empty(widened(lambda *both: ops.mlx_gather_mm(*both, *indices, sorted), a, b))
