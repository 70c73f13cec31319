"""MLX's affine quantisation: each group of weights is `scale * code + bias`.

Codes are packed into uint32 along the last axis. A group size or width of 0 or less means MLX's
default: 64 weights of 4 bits.
"""

from pymlxc.core import kernels, trace
from pymlxc.core.arrays import Array, list_ops, live, ops
from pymlxc.core.creation import zeros
from pymlxc.core.dtype import DType, code
from pymlxc.core.products import matmul, matrix_indices
from pymlxc.core.shaping import unless_empty

_AFFINE = b"affine"
_MODES = ("affine", "mxfp4", "mxfp8", "nvfp4")
_GROUP_SIZES = (32, 64, 128)
_WIDTHS = (2, 3, 4, 5, 6, 8)


def _refuse_float64(*arrays: Array | None) -> None:
    """MLX 0.31 would notice only on its worker thread, and abort."""
    if any(array is not None and live(array).dtype is DType.FLOAT64 for array in arrays):
        raise TypeError("MLX's quantised ops do not take float64")


def quantize(w: Array, group_size: int = 64, bits: int = 4) -> tuple[Array, Array, Array]:
    """The packed codes, scales and biases of `w`."""
    _refuse_float64(w)
    codes, scales, biases = list_ops.mlx_quantize(w, group_size, bits, _AFFINE, None)
    return codes, scales, biases


def checked_layout(
    w: Array, scales: Array, biases: Array, group_size: int, bits: int
) -> tuple[int, int]:
    """The group size and width, once the three arrays are known to fit them and each other."""
    codes, groups, offsets = live(w).shape, live(scales).shape, live(biases).shape
    group_size, bits = group_size if group_size > 0 else 64, bits if bits > 0 else 4
    if group_size not in _GROUP_SIZES or bits not in _WIDTHS:
        raise ValueError(
            f"the group size must be one of {_GROUP_SIZES} and bits one of {_WIDTHS}, "
            f"got {group_size} and {bits}"
        )
    fits = len(codes) == len(groups) > 1 and groups == offsets and 0 not in codes
    fits = fits and codes == (*groups[:-1], groups[-1] * group_size * bits // 32)
    if not (fits and w.dtype is DType.UINT32 and scales.dtype.is_floating):
        raise ValueError(
            f"{w.dtype} codes {w.shape} with {scales.dtype} scales {scales.shape} and biases "
            f"{biases.shape} are not {bits}-bit weights in groups of {group_size}"
        )
    return group_size, bits


def dequantize(
    w: Array,
    scales: Array,
    biases: Array,
    group_size: int = 0,
    bits: int = 0,
    dtype: DType | None = None,
) -> Array:
    """The weights that the codes stand for, in `dtype` or else that of the scales."""
    layout = checked_layout(w, scales, biases, group_size, bits)
    dtype = scales.dtype if dtype is None else dtype
    # MLX computes in the dtype of the scales, so widen those rather than the rounded result.
    arrays = w, scales.astype(dtype), biases.astype(dtype)
    return ops.mlx_dequantize(*arrays, *layout, _AFFINE, None, code(dtype))


def quantized_matmul(
    x: Array,
    w: Array,
    scales: Array,
    biases: Array,
    transpose: bool = True,
    group_size: int = 0,
    bits: int = 0,
) -> Array:
    """`x @ dequantize(w).T`, or without `transpose`, `x @ dequantize(w)`, in x's dtype."""
    live(x)
    group_size, bits = checked_layout(w, scales, biases, group_size, bits)
    inner = scales.shape[-1] * group_size if transpose else w.shape[-2]
    if x.shape[-1:] != (inner,) or not x.dtype.is_floating:
        raise ValueError(f"expected floats of shape [..., {inner}], got {x.dtype} {x.shape}")
    return _product(x, w, scales, biases, bits, group_size, transpose)


@kernels.op("quantized")
def _product(
    x: Array, w: Array, scales: Array, biases: Array, bits: int, group_size: int, transpose: bool, /
) -> Array:
    choices = kernels.choices()
    if trace.is_first_order() and choices.multiplies_codes(x, scales):
        parts = w, scales.astype(x.dtype), biases.astype(x.dtype)
        return ops.mlx_quantized_matmul(x, *parts, transpose, group_size, bits, _AFFINE)
    dtype = DType.FLOAT32 if choices.widens else x.dtype
    dense = dequantize(w, scales, biases, group_size, bits, dtype)
    if transpose:
        dense = dense.transpose(*range(w.ndim - 2), -1, -2)
    return matmul(x, dense).astype(x.dtype)


def gather_qmm(
    x: Array,
    w: Array,
    scales: Array,
    biases: Array | None = None,
    lhs_indices: Array | None = None,
    rhs_indices: Array | None = None,
    transpose: bool = True,
    group_size: int = 0,
    bits: int = 0,
    mode: str = "affine",
    sorted: bool = False,
) -> Array:
    """`gather_mm` with a stack of quantised matrices on the right."""
    mode = mode or "affine"
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {', '.join(_MODES)}, got {mode!r}")
    if mode == "affine" and biases is not None:
        checked_layout(w, scales, biases, group_size, bits)
        # Mixed dtypes crash MLX 0.31, so they are promoted here.
        dtype = (zeros((), live(x).dtype) + zeros((), scales.dtype)).dtype
        x, scales, biases = (array.astype(dtype) for array in (x, scales, biases))
    arrays = x, w, scales, biases
    _refuse_float64(*arrays)
    indices = matrix_indices(x, lhs_indices), matrix_indices(w, rhs_indices)
    options = transpose, group_size, bits, mode.encode(), sorted
    return unless_empty(ops.mlx_gather_qmm(*arrays, *indices, *options))
