"""Convolutions of input [N, ..., C] with weight [out, ..., C / groups].

A stride, padding or dilation is one number, or one for each spatial axis.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from pymlxc.core import trace
from pymlxc.core.arrays import Array, live, ops
from pymlxc.core.creation import zeros
from pymlxc.core.dtype import DType
from pymlxc.core.elementwise import mapped_together
from pymlxc.core.native import IS_MLX_0_31, ints
from pymlxc.core.products import einsum
from pymlxc.core.shaping import checked_shape, flip as flipped, pad, stack

PerAxis: TypeAlias = int | Sequence[int]


def _per_axis(value: PerAxis, count: int, least: int) -> list[int]:
    values = list(
        map(operator.index, value if isinstance(value, Sequence | np.ndarray) else [value] * count)
    )
    if len(values) != count:
        raise ValueError(f"expected one number, or {count} for the spatial axes, got {value}")
    if min(values) < least:
        raise ValueError("strides, dilations and groups must be positive, and padding at least 0")
    return values


def _checked(input: Array, weight: Array, count: int, groups: int) -> tuple[Array, Array]:
    shapes = live(input).shape, live(weight).shape
    if any(len(shape) != count + 2 or 0 in shape for shape in shapes):
        raise ValueError(f"the convolution needs two filled {count + 2}-D arrays, got {shapes}")
    if {DType.FLOAT64, DType.COMPLEX64} & {input.dtype, weight.dtype}:
        raise TypeError("MLX has no convolution in float64 or complex64")
    _per_axis(groups, 1, 1)
    if weight.shape[0] % groups:
        raise ValueError(f"{groups} groups do not divide {weight.shape[0]} output channels")
    return mapped_together(input, weight) if groups > 1 else (input, weight)


def _spans(array: Array, dilations: list[int]) -> tuple[int, ...]:
    return checked_shape(d * (n - 1) + 1 for n, d in zip(array.shape[1:-1], dilations, strict=True))


def _check_fit(spans: Sequence[int], reach: Sequence[int], *paddings: list[int]) -> None:
    padded = checked_shape(map(sum, zip(spans, *paddings, strict=True)))
    if any(map(operator.gt, reach, padded)):
        raise ValueError(f"a kernel that spans {reach} does not fit a padded input of {padded}")


def _outgrows_mlx() -> bool:
    """MLX has no forward-mode rule, and in 0.31 its higher derivatives read foreign memory."""
    return trace.is_differentiating() and not trace.is_first_order()


def _needs_zeros_written() -> bool:
    """MLX 0.31's gradient goes out of bounds with wide or uneven padding, or a dilated input."""
    return _outgrows_mlx() or (IS_MLX_0_31 and trace.is_differentiating())


def _convolve(
    function: Callable[..., Array],
    count: int,
    arrays: tuple[Array, Array],
    options: tuple[PerAxis, PerAxis, PerAxis],
    groups: int,
) -> Array:
    input, weight = _checked(*arrays, count, groups)
    stride, padding, dilation = map(_per_axis, options, [count] * 3, (1, 0, 1))
    _check_fit(input.shape[1:-1], _spans(weight, dilation), padding, padding)
    if _needs_zeros_written():
        return conv_general(input, weight, stride, padding, dilation, 1, groups)
    return function(input, weight, *stride, *padding, *dilation, groups)


def conv1d(
    input: Array,
    weight: Array,
    stride: int = 1,
    padding: int = 0,
    dilation: int = 1,
    groups: int = 1,
) -> Array:
    """Convolve input [N, L, C] with weight [out, K, C / groups]."""
    return _convolve(ops.mlx_conv1d, 1, (input, weight), (stride, padding, dilation), groups)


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
    *,
    stride: PerAxis | None = None,
    padding: PerAxis | None = None,
    dilation: PerAxis | None = None,
) -> Array:
    """Convolve input [N, H, W, C] with weight [out, KH, KW, C / groups].

    The positional arguments are Go's. mlx.core's `stride`, `padding` and `dilation` are keywords.
    """
    options = (
        _either("stride", stride, (stride_h, stride_w), 1),
        _either("padding", padding, (pad_h, pad_w), 0),
        _either("dilation", dilation, (dilation_h, dilation_w), 1),
    )
    return _convolve(ops.mlx_conv2d, 2, (input, weight), options, groups)


def _either(name: str, keyword: PerAxis | None, pair: tuple[int, int], default: int) -> PerAxis:
    if keyword is not None and pair != (default, default):
        raise TypeError(f"the {name} was given twice, as {keyword} and as {pair}")
    return pair if keyword is None else keyword


def conv3d(
    input: Array,
    weight: Array,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Array:
    """Convolve input [N, D, H, W, C] with weight [out, KD, KH, KW, C]."""
    return _convolve(ops.mlx_conv3d, 3, (input, weight), (stride, padding, dilation), groups)


def _transposed(count: int) -> Callable[..., Array]:
    name = f"conv_transpose{count}d"

    def convolve(
        input: Array,
        weight: Array,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        output_padding: PerAxis = 0,
        groups: int = 1,
    ) -> Array:
        """The transposed convolution, which lengthens each spatial axis by its stride."""
        input, weight = _checked(input, weight, count, groups)
        options = stride, padding, dilation, output_padding
        steps, cut, gaps, extra = map(_per_axis, options, [count] * 4, (1, 0, 1, 0))
        parts = zip(_spans(input, steps), _spans(weight, gaps), cut, extra, strict=True)
        lengths = [span + reach - 1 - 2 * p + e for span, reach, p, e in parts]
        if min(lengths) < 1:
            raise ValueError(f"a padding of {padding} leaves no output")
        checked_shape(lengths)
        if _outgrows_mlx():
            edges = [reach - 1 for reach in _spans(weight, gaps)]
            sides = edges, list(map(operator.add, edges, extra))
            whole = conv_general(input, weight, 1, sides, gaps, steps, groups, True)
            return whole[(slice(None), *map(slice, cut, map(operator.add, cut, lengths)))]
        return getattr(ops, f"mlx_{name}")(input, weight, *steps, *cut, *gaps, *extra, groups)  # type: ignore[no-any-return]

    convolve.__name__ = convolve.__qualname__ = name
    return convolve


conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_transposed, (1, 2, 3))


def _spread_out(input: Array, before: list[int], after: list[int], dilation: list[int]) -> Array:
    """The input with the zeros of its dilation and its padding written out."""
    spread = zeros((input.dim(0), *_spans(input, dilation), input.dim(-1)), input.dtype)
    spread[(slice(None), *(slice(None, None, step) for step in dilation))] = input
    return pad(spread, [(0, 0), *zip(before, after, strict=True), (0, 0)])


def _as_product(
    input: Array, weight: Array, steps: list[int], gaps: list[int], groups: int
) -> Array:
    """The convolution as the windows of the input times the weight, for any transform."""
    if input.dim(-1) != groups * weight.dim(-1):
        raise ValueError(f"{groups} groups of weight {weight.shape} do not fit input {input.shape}")
    room = [n - reach + 1 for n, reach in zip(input.shape[1:-1], _spans(weight, gaps), strict=True)]
    taps = itertools.product(
        *(range(0, n * gap, gap) for n, gap in zip(weight.shape[1:-1], gaps, strict=True))
    )
    windows = [
        input[(slice(None), *map(slice, tap, map(operator.add, tap, room), steps))] for tap in taps
    ]
    rows = stack(windows, -2).reshape(-1, len(windows), groups, weight.dim(-1))
    kernels = weight.reshape(groups, -1, len(windows), weight.dim(-1))
    return einsum("ntgc,gotc->ngo", rows, kernels).reshape(*windows[0].shape[:-1], -1)


def conv_general(
    input: Array,
    weight: Array,
    stride: PerAxis = 1,
    padding: PerAxis | tuple[Sequence[int], Sequence[int]] = 0,
    kernel_dilation: PerAxis = 1,
    input_dilation: PerAxis = 1,
    groups: int = 1,
    flip: bool = False,
) -> Array:
    """A convolution over 1 to 3 axes. `padding` may be a pair of lists: before, and after."""
    count = min(max(live(input).ndim - 2, 1), 3)
    input, weight = _checked(input, weight, count, groups)
    is_pair = isinstance(padding, Sequence) and [isinstance(p, Sequence) for p in padding] == [
        True,
        True,
    ]
    before, after = padding if is_pair else (padding, padding)  # type: ignore[misc]
    options = stride, before, after, kernel_dilation, input_dilation
    steps, low, high, gaps, spread = map(_per_axis, options, [count] * 5, (1, 0, 0, 1, 1))  # type: ignore[arg-type]
    _check_fit(_spans(input, spread), _spans(weight, gaps), low, high)
    if _needs_zeros_written():
        input = _spread_out(input, low, high, spread)
        low, high, spread = [0] * count, [0] * count, [1] * count
    if _outgrows_mlx():
        kernel = flipped(weight, range(1, count + 1)) if flip else weight
        return _as_product(input, kernel, steps, gaps, groups)
    arguments = [part for values in (steps, low, high, gaps, spread) for part in ints(values)]
    return ops.mlx_conv_general(input, weight, *arguments, groups, flip)
