"""Linear algebra on the last two axes, in float32 or float64. Factorisations run on the CPU.

LAPACK runs on MLX's worker thread, where a failure can end the process. So a matrix is evaluated
and checked first. A traced one has no values yet: if it proves unfit, its results are NaN.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from pymlxc.core import device, reduction, trace, trees
from pymlxc.core.arrays import Array, Axes, list_ops, live, ops
from pymlxc.core.creation import eye, zeros
from pymlxc.core.dtype import DType
from pymlxc.core.elementwise import where
from pymlxc.core.native import IS_MLX_0_31, ints, lib
from pymlxc.core.shaping import (
    broadcast_to,
    contiguous,
    diagonal,
    expand_dims,
    moveaxis,
    normal_axes,
    swapaxes,
    tril,
    triu,
)

_Result = TypeVar("_Result")
_Function = TypeVar("_Function", bound=Callable[..., Any])


class LinAlgError(ValueError):
    """A matrix is singular, is not positive definite, or holds NaN or infinity."""


def _on_cpu(function: _Function) -> _Function:
    @functools.wraps(function)
    def call(*arguments: object, **keywords: object) -> object:
        with device.using_device(device.DEVICE_CPU):
            return function(*arguments, **keywords)

    return cast(_Function, call)


def require(is_fit: Array, fault: str) -> Array:
    is_fit = ops.mlx_stop_gradient(is_fit)
    if not trace.is_traced(is_fit) and not reduction.all(is_fit):
        raise LinAlgError(f"the matrix {fault}")
    return is_fit


def _replaced(a: Array, is_fit: Array) -> Array:
    """`a`, with the identity for each matrix that LAPACK must not see."""
    if not trace.is_traced(is_fit):
        return a
    return where(is_fit[..., None, None], a, eye(a.dim(-2), a.dim(-1), 0, a.dtype))


def finite(a: Array) -> tuple[Array, Array]:
    """Matrices that hold no NaN or infinity, and for each whether it is the one that was given."""
    if live(a).ndim < 2 or not a.size:
        raise ValueError(f"expected filled matrices, got an array of shape {a.shape}")
    is_fit = reduction.all(ops.mlx_isfinite(ops.mlx_abs(a)), axis=(-2, -1))
    return _replaced(a, require(is_fit, "holds NaN or infinity")), is_fit


def spoiled(results: _Result, is_fit: Array) -> _Result:
    """The results, with NaN in those of the matrices that were replaced."""

    def spoil(result: Array) -> Array:
        flags = is_fit.reshape(*is_fit.shape, *[1] * (result.ndim - is_fit.ndim))
        return where(flags, result, math.nan) if result.dtype.is_inexact else result

    return cast(_Result, trees.tree_map(spoil, results)) if trace.is_traced(is_fit) else results


def _no_zero(triangular: Array) -> Array:
    return reduction.all(ops.mlx_abs(diagonal(triangular, 0, -2, -1)) > 0, axis=-1)


def _has_pivots(a: Array) -> Array:
    """Whether elimination finds a pivot in each column."""
    if not (IS_MLX_0_31 or trace.is_mapping()):
        return _no_zero(lib.mlx_linalg_lu_factor(a)[0])
    # Elimination has no vmap rule, and in MLX 0.31 aborts if it does not. The rank is stricter.
    (values,) = list_ops.mlx_linalg_svd(a, False)
    return values[..., -1] > values[..., 0] * float(
        np.finfo(a.dtype.storage).eps * max(a.shape[-2:])
    )


@_on_cpu
def _lapack(
    function: Callable[..., _Result],
    a: Array,
    *arguments: object,
    regular: Callable[[Array], Array] | None = None,
) -> _Result:
    """`function(a, *arguments)`, if `a` is finite and passes the test of being `regular`."""
    a, is_fit = finite(a)
    if regular:
        function(a, *arguments)  # For its own messages about shapes and dtypes.
        is_fit = is_fit & require(regular(a), "is singular")
        a = _replaced(a, is_fit)
    return spoiled(function(a, *arguments), is_fit)


def _triangle(a: Array, upper: bool) -> Array:
    return triu(a) if upper else tril(a)


def _hermitian(a: Array, triangle: str) -> Array:
    """The whole matrix that a triangle stands for. MLX 0.31 would read the other one."""
    if triangle not in ("L", "U"):
        raise ValueError(f"UPLO must be 'L' or 'U', got {triangle!r}")
    if live(a).ndim < 2 or a.dim(-2) != a.dim(-1):
        raise ValueError(f"expected square matrices, got an array of shape {a.shape}")
    beyond = triu(a, 1) if triangle == "U" else tril(a, -1)
    return _triangle(a, triangle == "U") + ops.mlx_conjugate(swapaxes(beyond, -2, -1))


def inv(a: Array) -> Array:
    """The inverse."""
    # LAPACK is given the transpose, whose pivots round differently.
    return _lapack(ops.mlx_linalg_inv, a, regular=lambda a: _has_pivots(swapaxes(a, -2, -1)))


def pinv(a: Array) -> Array:
    """The Moore-Penrose pseudo-inverse."""
    return _lapack(ops.mlx_linalg_pinv, a)


@_on_cpu
def tri_inv(a: Array, upper: bool = False) -> Array:
    """The inverse of the lower or the upper triangle."""
    return _lapack(ops.mlx_linalg_tri_inv, _triangle(a, upper), upper, regular=_no_zero)


@_on_cpu
def cholesky(a: Array, upper: bool = False) -> Array:
    """The lower triangle `L` with `L @ L.T == a`, or its transpose. `a` is positive definite."""
    factor = _lapack(ops.mlx_linalg_cholesky, a, upper)
    # LAPACK stops at the first pivot that is not positive, and MLX does not say so.
    is_fit = reduction.all(diagonal(factor, 0, -2, -1) > 0, axis=-1)
    return spoiled(factor, require(is_fit, "is not positive definite"))


@_on_cpu
def cholesky_inv(a: Array, upper: bool = False) -> Array:
    """The inverse of the matrix whose `cholesky` is `a`."""
    factor = _triangle(a, upper)
    return _lapack(ops.mlx_linalg_cholesky_inv, factor, upper, regular=_no_zero)


def _solve(
    function: Callable[..., Array],
    a: Array,
    b: Array,
    *options: object,
    regular: Callable[[Array], Array],
) -> Array:
    """MLX's solvers broadcast only some shapes, so they get whole stacks of matrices."""
    columns = b[:, None] if live(b).ndim == 1 else b
    if min(live(a).ndim, columns.ndim) < 2 or not b.size:
        raise ValueError(f"cannot solve matrices of shape {a.shape} for values of {b.shape}")
    stack = np.broadcast_shapes(a.shape[:-2], columns.shape[:-2])
    a, columns = (broadcast_to(x, (*stack, *x.shape[-2:])) for x in (a, columns))
    dtype = (zeros((), a.dtype) + zeros((), b.dtype)).dtype
    solved = _lapack(function, a.astype(dtype), columns, *options, regular=regular)
    return solved[..., 0] if b.ndim == 1 else solved


@_on_cpu
def solve(a: Array, b: Array) -> Array:
    """The `x` with `a @ x == b`, for a vector or matrices `b`."""
    return _solve(ops.mlx_linalg_solve, a, b, regular=_has_pivots)


@_on_cpu
def solve_triangular(a: Array, b: Array, *, upper: bool = False) -> Array:
    """`solve` with the lower or the upper triangle of `a`."""
    return _solve(ops.mlx_linalg_solve_triangular, _triangle(a, upper), b, upper, regular=_no_zero)


# MLX 0.31 cannot factorise a singular matrix.
_FACTORISABLE = _has_pivots if IS_MLX_0_31 else None


def lu(a: Array) -> tuple[Array, ...]:
    """`(p, L, U)` with `a == L[p] @ U`."""
    return tuple(_lapack(list_ops.mlx_linalg_lu, a, regular=_FACTORISABLE))


def lu_factor(a: Array) -> tuple[Array, ...]:
    """`L` and `U` in one matrix, and the row that each row was exchanged with."""
    return tuple(_lapack(lib.mlx_linalg_lu_factor, a, regular=_FACTORISABLE))


def qr(a: Array) -> tuple[Array, ...]:
    """`(Q, R)` with `a == Q @ R`: orthonormal columns, and an upper triangle."""
    return tuple(_lapack(lib.mlx_linalg_qr, a))


def svd(a: Array, compute_uv: bool = True) -> Any:
    """`(U, S, Vt)` with square `U` and `Vt` and descending `S`, or without `compute_uv`, `S`."""
    parts = _lapack(lib.mlx_linalg_svd, a, compute_uv)
    return tuple(parts) if compute_uv else parts[0]


@_on_cpu
def eig(a: Array) -> tuple[Array, ...]:
    """The eigenvalues, and the eigenvectors as columns, in complex64."""
    values, vectors = _lapack(lib.mlx_linalg_eig, a)
    if a.dtype is DType.COMPLEX64:  # Some MLX versions give the conjugates. Keep what fits.
        both = vectors, ops.mlx_conjugate(vectors)
        errors = [abs(a @ v - v * values[..., None, :]).sum((-2, -1), True) for v in both]
        vectors = where(errors[0] <= errors[1], *both)
    return values, vectors


def eigvals(a: Array) -> Array:
    """The eigenvalues, in complex64."""
    return _lapack(ops.mlx_linalg_eigvals, a)


@_on_cpu
def eigh(a: Array, UPLO: str = "L") -> tuple[Array, ...]:
    """`eig` of the Hermitian matrix that triangle `UPLO` holds, with real, ascending values."""
    return tuple(_lapack(lib.mlx_linalg_eigh, _hermitian(a, UPLO), b"L"))


@_on_cpu
def eigvalsh(a: Array, UPLO: str = "L") -> Array:
    """The eigenvalues of `eigh`."""
    return _lapack(ops.mlx_linalg_eigvalsh, _hermitian(a, UPLO), b"L")


def cross(a: Array, b: Array, axis: int = -1) -> Array:
    """The cross product of vectors along `axis`. One of two values counts as ending in 0."""
    last = [moveaxis(x, axis, -1) for x in (a, b)]  # MLX misplaces it if the ranks differ.
    stack = np.broadcast_shapes(*(x.shape[:-1] for x in last))
    # MLX 0.31 reads out of bounds as it splits a view that was broadcast.
    whole = [contiguous(broadcast_to(x, (*stack, x.dim(-1)))) for x in last]
    return moveaxis(ops.mlx_linalg_cross(*whole, -1), -1, axis)


# The matrix norms that are a reduction of the singular values.
_SPECTRAL: dict[object, Callable[..., Array]] = {
    2: reduction.max,
    -2: reduction.min,
    "nuc": reduction.sum,
}


def norm(
    a: Array, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False
) -> Array:
    """The norm of vectors along one axis, or of matrices along two. `ord` is as in NumPy."""
    axes = normal_axes(axis, live(a).ndim)
    if a.dtype.itemsize < 4 or not a.dtype.is_inexact:
        wide = norm(a.astype(DType.FLOAT32), ord, axis, keepdims)
        return wide.astype(a.dtype) if a.dtype.is_floating else wide
    if ord is None:
        if len(axes) > 2 or reduction.long_count(a, axes):
            return ops.mlx_sqrt(reduction.sum(ops.mlx_square(ops.mlx_abs(a)), axes, keepdims))
        return ops.mlx_linalg_norm_l2(a, *ints(axes), keepdims)
    if len(axes) == 2 and ord in _SPECTRAL:
        matrices = a.transpose([i for i in range(a.ndim) if i not in axes] + axes)
        values = _SPECTRAL[ord](svd(matrices, False), -1)
        return expand_dims(values, axes) if keepdims else values
    if not isinstance(ord, str):
        real = ops.mlx_abs(a) if a.dtype is DType.COMPLEX64 else a  # Or ord 0 counts in complex.
        return ops.mlx_linalg_norm(real, ord, *ints(axes), keepdims)
    if ord not in ("fro", "f", "nuc"):
        raise ValueError(f"ord must be a number, 'fro' or 'nuc', got {ord!r}")
    return ops.mlx_linalg_norm_matrix(a, ord.encode(), *ints(axes), keepdims)
