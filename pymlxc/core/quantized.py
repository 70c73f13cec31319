"""MLX's quantisation. Codes are packed into uint32 along the last axis, in groups.

In mode "affine" each weight is `scale * code + bias`. In "mxfp4", "mxfp8" and "nvfp4" the codes are
small floats, each group has a uint8 scale, and there are no biases. A group size or width of 0 or
less means the mode's default.
"""

from pymlxc.core import kernels, trace
from pymlxc.core.arrays import Array, list_ops, live, ops
from pymlxc.core.creation import zeros
from pymlxc.core.dtype import DType, code
from pymlxc.core.products import matmul, matrix_indices
from pymlxc.core.shaping import unless_empty

# Each mode's group sizes and widths, the default first.
MODES = {
    "affine": ((64, 32, 128), (4, 2, 3, 5, 6, 8)),
    "mxfp4": ((32,), (4,)),
    "mxfp8": ((32,), (8,)),
    "nvfp4": ((16,), (4,)),
}


class _Default(int):
    """An argument that was left out: this in mode "affine", and their own in the others."""


_GROUP_SIZE, _BITS = _Default(64), _Default(4)


def _given(number: int | None, default: int) -> int:
    return default if number is None or number <= 0 or type(number) is _Default else number


def _check_floats(*arrays: Array) -> None:
    """MLX 0.31 would notice float64 only on its worker thread, and abort."""
    for array in arrays:
        if not live(array).dtype.is_floating or array.dtype is DType.FLOAT64:
            raise TypeError(f"MLX's quantised ops take floats of 16 or 32 bits, not {array.dtype}")


def _format(group_size: int | None, bits: int | None, mode: str) -> tuple[int, int]:
    if mode not in MODES:
        raise ValueError(f"mode must be one of {', '.join(MODES)}, got {mode!r}")
    sizes, widths = MODES[mode]
    return _given(group_size, sizes[0]), _given(bits, widths[0])


def _checked_format(group_size: int | None, bits: int | None, mode: str) -> tuple[int, int]:
    """MLX makes this check only as it quantises."""
    group_size, bits = _format(group_size, bits, mode)
    sizes, widths = map(sorted, MODES[mode])
    if group_size not in sizes or bits not in widths:
        raise ValueError(
            f"in mode {mode} the group size must be one of {sizes} and bits one of {widths}, "
            f"got {group_size} and {bits}"
        )
    return group_size, bits


def mode_of(scales: DType, group_size: int, bits: int) -> str:
    """The mode of stored weights. Only the float modes have integer scales."""
    fitting = (mode for mode, sizes in MODES.items() if sizes == ((group_size,), (bits,)))
    return "affine" if scales.is_floating else next(fitting, "affine")


def quantize(
    w: Array, group_size: int | None = _GROUP_SIZE, bits: int | None = _BITS, mode: str = "affine"
) -> tuple[Array, ...]:
    """The packed codes and the scales of `w`, and in mode "affine" its biases."""
    _check_floats(w)
    if not w.size:
        raise ValueError(f"an empty array of shape {w.shape} cannot be quantised")
    return tuple(list_ops.mlx_quantize(w, *_format(group_size, bits, mode), mode.encode(), None))


def checked_layout(
    w: Array,
    scales: Array,
    biases: Array | None,
    group_size: int | None,
    bits: int | None,
    mode: str = "affine",
) -> tuple[int, int]:
    """The group size and width, once the arrays are known to fit them and each other."""
    group_size, bits = _checked_format(group_size, bits, mode)
    codes, groups = live(w).shape, live(scales).shape
    offsets = None if biases is None else live(biases).shape
    if mode == "affine":
        fits = offsets == groups and scales.dtype.is_floating
    else:
        fits = offsets is None and scales.dtype is DType.UINT8
    fits = fits and len(codes) == len(groups) > 1 and 0 not in codes and w.dtype is DType.UINT32
    if not (fits and codes == (*groups[:-1], groups[-1] * group_size * bits // 32)):
        raise ValueError(
            f"{w.dtype} codes {codes} with {scales.dtype} scales {groups} and biases {offsets} "
            f"are not {bits}-bit weights in groups of {group_size}, in mode {mode}"
        )
    return group_size, bits


def dequantize(
    w: Array,
    scales: Array,
    biases: Array | None = None,
    group_size: int | None = 0,
    bits: int | None = 0,
    dtype: DType | None = None,
    mode: str = "affine",
) -> Array:
    """The weights that the codes stand for, in `dtype`, or that of affine scales, or bfloat16."""
    layout = checked_layout(w, scales, biases, group_size, bits, mode)
    if biases is None:
        dtype = DType.BFLOAT16 if dtype is None else dtype
    else:
        dtype = scales.dtype if dtype is None else dtype
        # MLX computes in the dtype of the scales, so widen those rather than the rounded result.
        scales, biases = scales.astype(dtype), biases.astype(dtype)
    return ops.mlx_dequantize(w, scales, biases, *layout, mode.encode(), None, code(dtype))


def quantized_matmul(
    x: Array,
    w: Array,
    scales: Array,
    biases: Array | None = None,
    transpose: bool = True,
    group_size: int | None = 0,
    bits: int | None = 0,
    mode: str = "affine",
) -> Array:
    """`x @ dequantize(w).T`, or without `transpose`, `x @ dequantize(w)`, in x's dtype."""
    live(x)
    group_size, bits = checked_layout(w, scales, biases, group_size, bits, mode)
    inner = scales.shape[-1] * group_size if transpose else w.shape[-2]
    if x.shape[-1:] != (inner,) or not x.dtype.is_floating:
        raise ValueError(f"expected floats of shape [..., {inner}], got {x.dtype} {x.shape}")
    return _product(x, w, scales, biases, bits, group_size, transpose, mode)


def _plain_product(
    x: Array,
    w: Array,
    scales: Array,
    biases: Array | None,
    bits: int,
    group_size: int,
    transpose: bool,
    mode: str = "affine",
    /,
) -> Array:
    choices = kernels.choices()
    if trace.is_first_order() and choices.multiplies_codes(x, scales):
        if biases is not None:
            scales, biases = scales.astype(x.dtype), biases.astype(x.dtype)
        options = transpose, group_size, bits, mode.encode()
        return ops.mlx_quantized_matmul(x, w, scales, biases, *options)
    dtype = DType.FLOAT32 if choices.widens else x.dtype
    dense = dequantize(w, scales, biases, group_size, bits, dtype, mode)
    if transpose:
        dense = dense.transpose(*range(w.ndim - 2), -1, -2)
    return matmul(x, dense).astype(x.dtype)


_product = kernels.op("quantized")(_plain_product)


def gather_qmm(
    x: Array,
    w: Array,
    scales: Array,
    biases: Array | None = None,
    lhs_indices: Array | None = None,
    rhs_indices: Array | None = None,
    transpose: bool = True,
    group_size: int | None = 0,
    bits: int | None = 0,
    mode: str = "affine",
    sorted: bool = False,
    *,
    sorted_indices: bool = False,
) -> Array:
    """`gather_mm` with a stack of quantised matrices on the right."""
    mode = mode or "affine"
    layout = checked_layout(w, scales, biases, group_size, bits, mode)
    if biases is not None:
        # Mixed dtypes crash MLX 0.31, so they are promoted here.
        dtype = (zeros((), live(x).dtype) + zeros((), scales.dtype)).dtype
        x, scales, biases = (array.astype(dtype) for array in (x, scales, biases))
    _check_floats(x)
    indices = matrix_indices(x, lhs_indices), matrix_indices(w, rhs_indices)
    options = transpose, *layout, mode.encode(), sorted or sorted_indices
    return unless_empty(ops.mlx_gather_qmm(x, w, scales, biases, *indices, *options))


def qqmm(
    x: Array,
    w: Array,
    scales: Array | None = None,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "nvfp4",
    global_scale_x: Array | None = None,
    global_scale_w: Array | None = None,
) -> Array:
    """`x @ w.T` with both quantised in a float mode. `w` is floats, or codes with `scales`."""
    _check_floats(x)
    if scales is None:
        _check_floats(w)
        w = w.astype(x.dtype)
    else:
        checked_layout(w, scales, None, group_size, bits, mode)
    layout = _checked_format(group_size, bits, mode)
    if mode == "affine" or not (x.size and w.size):
        raise ValueError("qqmm needs filled arrays, and mode mxfp4, mxfp8 or nvfp4")
    return ops.mlx_qqmm(x, w, scales, *layout, mode.encode(), global_scale_x, global_scale_w)


def to_fp8(x: Array) -> Array:
    """The nearest E4M3 floats, as uint8. Values beyond 448 become 448."""
    _check_floats(x)
    return unless_empty(ops.mlx_to_fp8(x))


def from_fp8(x: Array, dtype: DType = DType.BFLOAT16) -> Array:
    """The values of E4M3 floats that are stored as uint8."""
    _check_floats(zeros((), dtype))
    return unless_empty(ops.mlx_from_fp8(x, code(dtype)))
