"""More distributions. Keys work as in `random`."""

from collections.abc import Sequence

from pymlxc.core import device, host, linalg, reduction, trace
from pymlxc.core.arrays import Array, Operand, live, ops
from pymlxc.core.dtype import DType, code
from pymlxc.core.elementwise import maximum, minimum
from pymlxc.core.native import ints
from pymlxc.core.random import checked_key, drawn_shape
from pymlxc.core.shaping import checked_shape, diagonal, unless_empty

# MLX inverts erf in float32, which has a thousand values left beyond 4, and none beyond 6.
_COARSE_TAIL, _END_OF_TAIL = 4.0, 6.0


def random_gumbel(
    shape: Sequence[int] = (), dtype: DType = DType.FLOAT32, *, key: Array | None = None
) -> Array:
    """Values drawn from the standard Gumbel distribution."""
    return ops.mlx_random_gumbel(*ints(checked_shape(shape)), code(dtype), checked_key(key))


def random_laplace(
    shape: Sequence[int] = (),
    dtype: DType = DType.FLOAT32,
    loc: float = 0.0,
    scale: float = 1.0,
    *,
    key: Array | None = None,
) -> Array:
    """Values drawn from a Laplace distribution."""
    dims = ints(checked_shape(shape))
    return ops.mlx_random_laplace(*dims, code(dtype), loc, scale, checked_key(key))


def random_truncated_normal(
    lower: Operand,
    upper: Operand,
    shape: Sequence[int] = (),
    dtype: DType = DType.FLOAT32,
    *,
    key: Array | None = None,
) -> Array:
    """Values drawn from the part of the standard normal distribution between two bounds.

    That part must come within 4 of the mean.
    """
    low, high = host.array(lower, DType.FLOAT32), host.array(upper, DType.FLOAT32)
    is_fit = (low <= high) & (low <= _COARSE_TAIL) & (high >= -_COARSE_TAIL)
    if not trace.is_traced(is_fit) and not reduction.all(is_fit):
        raise ValueError(
            f"the bounds must be in order, and reach to within {_COARSE_TAIL:g} of the mean"
        )
    bounds = maximum(low, -_END_OF_TAIL), minimum(high, _END_OF_TAIL)
    dims, dtype = ints(drawn_shape(shape, low, high)), DType.parse(dtype)
    wide = DType.FLOAT32 if dtype.is_floating and dtype.itemsize < 4 else dtype
    return ops.mlx_random_truncated_normal(*bounds, *dims, code(wide), checked_key(key)).astype(
        dtype
    )


def random_multivariate_normal(
    mean: Array,
    cov: Array,
    shape: Sequence[int] = (),
    dtype: DType = DType.FLOAT32,
    *,
    key: Array | None = None,
) -> Array:
    """`shape` vectors drawn from the normal distribution of mean [..., n] and cov [..., n, n]."""
    options = *ints(checked_shape(shape)), code(dtype), checked_key(key)
    with device.using_device(device.DEVICE_CPU):  # It takes an SVD.
        safe, is_finite = linalg.finite(live(cov).astype(DType.FLOAT32))
        drawn = ops.mlx_random_multivariate_normal(mean, safe, *options)
        # Only a covariance has singular values that add up to its trace.
        total = linalg.svd(safe, False).sum(-1)
        is_covariance = diagonal(safe, 0, -2, -1).sum(-1) >= total * (1 - 1e-4)
        is_fit = is_finite & linalg.require(is_covariance, "is not symmetric positive semidefinite")
        return unless_empty(linalg.spoiled(drawn, reduction.all(is_fit)))
