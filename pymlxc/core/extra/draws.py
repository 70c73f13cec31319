"""More distributions. Keys work as in `random`."""

from collections.abc import Sequence

import numpy as np

from pymlxc.core import device, host, linalg, reduction
from pymlxc.core.arrays import Array, Operand, live, ops
from pymlxc.core.dtype import DType, code
from pymlxc.core.native import ints
from pymlxc.core.random import checked_key
from pymlxc.core.shaping import checked_shape, unless_empty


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
    """Values drawn from the part of the standard normal distribution between two bounds."""
    bounds = host.array(lower, DType.FLOAT32), host.array(upper, DType.FLOAT32)
    dims = np.broadcast_shapes(checked_shape(shape), bounds[0].shape, bounds[1].shape)
    return ops.mlx_random_truncated_normal(*bounds, *ints(dims), code(dtype), checked_key(key))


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
        return unless_empty(linalg.spoiled(drawn, reduction.all(is_finite)))
