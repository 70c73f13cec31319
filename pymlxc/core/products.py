"""Matrix products and convolution.

On a CPU, MLX sends only float32 products to BLAS, so 16-bit ones are widened on the way.
"""

import math
from collections.abc import Callable

from pymlxc.core import device, indexing, kernels
from pymlxc.core.arrays import Array, handle, optional, vector, wrap
from pymlxc.core.dtype import DType
from pymlxc.core.native import c_string, lib
from pymlxc.core.shaping import checked_shape

_HALVES = (DType.FLOAT16, DType.BFLOAT16)


def widened(product: Callable[..., Array], *arrays: Array) -> Array:
    """`product(*arrays)`, computed in float32 if that is faster here."""
    dtypes = {array.dtype for array in arrays if handle(array)}
    if not device.on_cpu() or len(dtypes) > 1 or not dtypes.issubset(_HALVES):
        return product(*arrays)
    return product(*(array.astype(DType.FLOAT32) for array in arrays)).astype(arrays[0].dtype)


def matmul(a: Array, b: Array) -> Array:
    """`a @ b`, broadcasting all axes but the last two."""
    return widened(lambda *both: wrap(lib.mlx_matmul(*map(handle, both))), a, b)


def addmm(c: Array, a: Array, b: Array, alpha: float = 1.0, beta: float = 1.0) -> Array:
    """`alpha * (a @ b) + beta * c`, in one pass."""
    return widened(lambda *three: wrap(lib.mlx_addmm(*map(handle, three), alpha, beta)), c, a, b)


def project(x: Array, weight: Array) -> Array:
    """`x [..., in] @ weight [out, in].T` in x's dtype, whatever the weight's."""
    fits = handle(x) and handle(weight) and weight.ndim == 2 and x.shape[-1:] == weight.shape[1:]
    if fits and kernels.usable(x, weight, frozen=(weight,)):
        return kernels.linear(x, weight)
    return matmul(x, (weight.astype(x.dtype) if x.dtype.is_floating else weight).T)


def outer(a: Array, b: Array) -> Array:
    """The matrix of every element of `a` times every element of `b`."""
    return wrap(lib.mlx_outer(handle(a), handle(b)))


def einsum(subscripts: str, *operands: Array) -> Array:
    """A sum of products in Einstein's notation, such as "bij,bjk->bik"."""
    encoded = c_string(subscripts)
    if not operands or not all(c.isascii() and (c.isalpha() or c in ",->. ") for c in subscripts):
        raise ValueError(f"{subscripts!r} with {len(operands)} operands is not a valid einsum")
    return widened(lambda *arrays: wrap(lib.mlx_einsum(encoded, vector(arrays))), *operands)


def matrix_indices(stacked: Array, indices: Array | None) -> Array | None:
    """Indices that are safe for choosing among the matrices of `stacked`."""
    handle(stacked)
    if indices is None:
        return None
    return indexing.in_range(indices, math.prod(stacked.shape[:-2]), negative=False)


def gather_mm(
    a: Array,
    b: Array,
    lhs_indices: Array | None = None,
    rhs_indices: Array | None = None,
    sorted: bool = False,
) -> Array:
    """`a[lhs_indices] @ b[rhs_indices]` over stacks of matrices, without copying them out."""
    indices = optional(matrix_indices(a, lhs_indices)), optional(matrix_indices(b, rhs_indices))
    return widened(
        lambda *both: wrap(lib.mlx_gather_mm(*map(handle, both), *indices, sorted)), a, b
    )


def conv2d(
    input: Array,
    weight: Array,
    stride_h: int = 1,
    stride_w: int = 1,
    pad_h: int = 0,
    pad_w: int = 0,
    dilation_h: int = 1,
    dilation_w: int = 1,
    groups: int = 1,
) -> Array:
    """Convolve input [N, H, W, C] with weight [out, KH, KW, C / groups]."""
    arrays = handle(input), handle(weight)
    if min(stride_h, stride_w, dilation_h, dilation_w, groups) < 1 or min(pad_h, pad_w) < 0:
        raise ValueError("strides, dilations and groups must be positive, and padding at least 0")
    if input.ndim != 4 or weight.ndim != 4 or not (input.size and weight.size):
        raise ValueError(f"conv2d needs two filled 4-D arrays, got {input.shape}, {weight.shape}")
    padded = checked_shape((input.shape[1] + 2 * pad_h, input.shape[2] + 2 * pad_w))
    reach = (dilation_h * (weight.shape[1] - 1) + 1, dilation_w * (weight.shape[2] - 1) + 1)
    if reach[0] > padded[0] or reach[1] > padded[1]:
        raise ValueError(f"a kernel that spans {reach} does not fit a padded input of {padded}")
    options = stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w, groups
    return wrap(lib.mlx_conv2d(*arrays, *options))
