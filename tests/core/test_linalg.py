"""Factorisations against NumPy, and matrices that LAPACK must never see."""

import numpy as np
import pytest

from pymlxc import core as mx, linalg
from pymlxc.core import trees
from support.arrays import close

SEEDS = range(4)


def matrices(seed, square=True):
    generator = np.random.default_rng(seed)
    m, n = generator.integers(1, 7, 2)
    shape = (*generator.integers(1, 4, seed % 3), m, m if square else n)
    values = generator.normal(size=shape) + 4 * np.eye(*shape[-2:])
    is_wide = seed % 2 and mx.default_device() is mx.DEVICE_CPU  # A GPU has no float64.
    return values.astype(np.float64 if is_wide else np.float32)


def flipped(a):
    return np.swapaxes(a, -2, -1)


@pytest.mark.parametrize("seed", SEEDS)
def test_inverses_and_solutions(seed):
    x = matrices(seed)
    a, gram, b = mx.array(x), x @ flipped(x), np.arange(x.shape[-1] * 2.0).reshape(-1, 2)
    close(linalg.inv(a), np.linalg.inv(x), 1e-4)
    close(linalg.solve(a, mx.array(b, a.dtype)), np.linalg.inv(x) @ b, 1e-4)
    close(linalg.solve(a, mx.array(b[:, 0], a.dtype)), np.linalg.inv(x) @ b[:, 0], 1e-4)
    for upper, part in [(False, np.tril(x)), (True, np.triu(x))]:
        close(linalg.tri_inv(a, upper), np.linalg.inv(part), 1e-4)
        solved = linalg.solve_triangular(a, mx.array(b, a.dtype), upper=upper)
        close(solved, np.linalg.inv(part) @ b, 1e-4)
        factor, lower = linalg.cholesky(mx.array(gram), upper), np.linalg.cholesky(gram)
        close(factor, flipped(lower) if upper else lower, 1e-4)
        close(linalg.cholesky_inv(factor, upper), np.linalg.inv(gram), 1e-4)


@pytest.mark.parametrize("seed", SEEDS)
def test_factors_multiply_back(seed):
    x = matrices(seed, square=False)
    a, k = mx.array(x), min(x.shape[-2:])
    close(linalg.pinv(a), np.linalg.pinv(x), 1e-4)
    q, r = map(np.asarray, linalg.qr(a))
    close([q @ r, abs(r)], [x, abs(np.linalg.qr(x)[1])], 1e-4)
    u, s, vt = map(np.asarray, linalg.svd(a))
    close(u[..., :k] * s[..., None, :] @ vt[..., :k, :], x, 1e-4)
    close(linalg.svd(a, False), np.linalg.svd(x, compute_uv=False), 1e-4)
    p, lower, upper = map(np.asarray, linalg.lu(a))
    close(np.take_along_axis(lower @ upper, p[..., None], -2), x, 1e-4)
    close(np.triu(linalg.lu_factor(a)[0])[..., :k, :], upper)
    for order in (2, -2, "nuc"):
        expected = np.linalg.norm(x, order, (-1, -2), True)
        close(linalg.norm(a, order, (-1, -2), True), expected, 1e-4)


@pytest.mark.parametrize("seed", SEEDS)
def test_eigenvalues(seed):
    x = matrices(seed)
    values, vectors = map(np.asarray, linalg.eig(mx.array(x)))
    close(x @ vectors, vectors * values[..., None, :], 1e-4)
    close(
        np.sort(abs(linalg.eigvals(mx.array(x)).numpy())), np.sort(abs(np.linalg.eigvals(x))), 1e-4
    )
    for side in "LU":
        close(linalg.eigvalsh(mx.array(x), side), np.linalg.eigvalsh(x, side), 1e-4)
        values, vectors = map(np.asarray, linalg.eigh(mx.array(x), side))
        close(
            [values, abs(vectors)],
            [abs(v) if i else v for i, v in enumerate(np.linalg.eigh(x, side))],
            1e-3,
        )


def test_vmap_keeps_a_singular_matrix_to_itself():
    (found,) = mx.vmap(lambda xs: linalg.inv(*xs))([mx.array([[[2.0]], [[0.0]]])])
    close(found, [[[0.5]], [[np.nan]]])


def test_complex_matrices():
    x = (matrices(0) + 1j * matrices(0)[::-1]).astype(np.complex64)
    hermitian = x + x.conj().T
    for function, matrix in [(linalg.eig, x), (linalg.eigh, hermitian)]:
        values, vectors = map(np.asarray, function(mx.array(matrix)))
        close(matrix @ vectors, vectors * values, 1e-4)
    u, s, vt = map(np.asarray, linalg.svd(mx.array(x)))
    close(u * s @ vt, x, 1e-4)


def test_a_norm_accumulates_in_float32():
    close(linalg.norm(mx.ones(4096, mx.DTYPE_BFLOAT16)), 64)
    close(linalg.norm(mx.full(4, 100, mx.DTYPE_INT8)), 200)
    close(linalg.norm(mx.full(2**22, 0.1)), 204.8, 1e-3)


def solve(a):
    return linalg.solve(a, mx.ones(2))


def solve_triangular(a):
    return linalg.solve_triangular(a, mx.ones(2))


INVERTING = [linalg.inv, linalg.tri_inv, linalg.cholesky_inv, solve, solve_triangular]
OTHERS = "cholesky eig eigh eigvals eigvalsh lu lu_factor pinv qr svd"
UNFIT = [(function, [[1.0, 0], [2, 0]], "singular") for function in INVERTING]
UNFIT += [(linalg.cholesky, [[1.0, 2], [2, 1]], "not positive definite")]
UNFIT += [
    (function, [[1.0, 0], [value, 1]], "NaN or infinity")
    for function in [*INVERTING, *(getattr(linalg, name) for name in OTHERS.split())]
    for value in (np.nan, np.inf)
]


@pytest.mark.parametrize(("function", "matrix", "fault"), UNFIT)
def test_an_unfit_matrix_raises_or_when_traced_gives_nan(function, matrix, fault):
    both = mx.array([[[2.0, 0], [0, 2]], matrix])
    with pytest.raises(linalg.LinAlgError, match=fault):
        function(both)
    results = []
    mx.vjp(
        lambda xs: (
            results.append(trees.leaves(function(*xs))[-1 if function is linalg.lu else 0].numpy())
            or xs
        ),
        [both],
        [both],
    )
    assert np.isfinite(results[0][0]).all()
    assert np.isnan(results[0][1]).all()


@pytest.mark.parametrize("shape", [(3,), (2, 3), (0, 0)])
@pytest.mark.parametrize("dtype", ["float32", "int32", "bfloat16"])
def test_bad_shapes_and_dtypes_raise(shape, dtype):
    for function in [*INVERTING, linalg.cholesky, linalg.eig, linalg.eigh]:
        with pytest.raises((ValueError, RuntimeError)):
            function(mx.ones(shape, dtype))
    if dtype != "float32":
        with pytest.raises(RuntimeError, match="float32"):
            linalg.inv(mx.eye(2, dtype=dtype))


def test_a_complex_vector_has_a_real_count_of_nonzeros():
    count = linalg.norm(mx.array([3j, 0, 4]), 0)
    assert (count.dtype, count.item()) == (mx.DTYPE_FLOAT32, 2)


def test_axes_and_strides_may_be_numpy_arrays():
    x, pair = mx.ones((1, 4, 4, 1)), np.array([1, 2])
    assert linalg.norm(x, axis=pair).tolist() == [[4]]
    assert mx.conv2d(x, mx.ones((1, 1, 1, 1)), stride=pair).shape == (1, 4, 2, 1)
