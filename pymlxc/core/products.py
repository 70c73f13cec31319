"""Matrix products and convolution.

On a CPU, MLX sends only float32 products to BLAS, so 16-bit ones are widened on the way.
"""

import math
from collections.abc import Callable

from pymlxc.core import indexing, kernels, trace
from pymlxc.core.arrays import Array, live, ops
from pymlxc.core.dtype import DType
from pymlxc.core.elementwise import mapped_together
from pymlxc.core.native import IS_MLX_0_31, c_string
from pymlxc.core.shaping import checked_shape, pad, unless_empty

_HALVES = (DType.FLOAT16, DType.BFLOAT16)


def widened(product: Callable[..., Array], *arrays: Array) -> Array:
    """`product(*arrays)`, computed in float32 if that is faster here."""
    for array in arrays:
        if 0 in live(array).shape:  # MLX writes out of bounds in some empty products.
            return ops.mlx_zeros_like(product(*arrays))
    dtype = arrays[0].dtype
    if dtype in _HALVES and kernels.choices().widens and all(a.dtype is dtype for a in arrays):
        return product(*(array.astype(DType.FLOAT32) for array in arrays)).astype(dtype)
    return product(*arrays)


def matmul(a: Array, b: Array) -> Array:
    """`a @ b`, broadcasting all axes but the last two."""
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
) -> Array:
    """`a[lhs_indices] @ b[rhs_indices]` over stacks of matrices, without copying them out."""
    indices = matrix_indices(a, lhs_indices), matrix_indices(b, rhs_indices)
    return unless_empty(widened(lambda *both: ops.mlx_gather_mm(*both, *indices, sorted), a, b))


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
    if min(stride_h, stride_w, dilation_h, dilation_w, groups) < 1 or min(pad_h, pad_w) < 0:
        raise ValueError("strides, dilations and groups must be positive, and padding at least 0")
    if live(input).ndim != 4 or live(weight).ndim != 4 or not (input.size and weight.size):
        raise ValueError(f"conv2d needs two filled 4-D arrays, got {input.shape}, {weight.shape}")
    if DType.FLOAT64 in (input.dtype, weight.dtype):
        raise TypeError("MLX has no convolution in float64")
    padded = checked_shape((input.shape[1] + 2 * pad_h, input.shape[2] + 2 * pad_w))
    reach = (dilation_h * (weight.shape[1] - 1) + 1, dilation_w * (weight.shape[2] - 1) + 1)
    if reach[0] > padded[0] or reach[1] > padded[1]:
        raise ValueError(f"a kernel that spans {reach} does not fit a padded input of {padded}")
    if IS_MLX_0_31 and (pad_h or pad_w) and trace.is_differentiating():
        # Its gradient writes out of bounds when the padding is wider than the kernel.
        input, pad_h, pad_w = pad(input, [(0, 0), (pad_h, pad_h), (pad_w, pad_w), (0, 0)]), 0, 0
    options = stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w, groups
    if groups > 1:
        input, weight = mapped_together(input, weight)
    return ops.mlx_conv2d(input, weight, *options)
