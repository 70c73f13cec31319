"""What serves any GPU: MLX's own fused ops, and backward passes written out in plain ops."""

import math
from collections.abc import Callable

import numpy as np

from pymlxc.core import device, indexing, random, trace, unary
from pymlxc.core.arrays import Array, ops
from pymlxc.core.compiled import CompiledFunc
from pymlxc.core.custom_grad import custom_vjp
from pymlxc.core.dtype import DType, code
from pymlxc.core.elementwise import depends
from pymlxc.core.kernels.table import TABLE, Choices, kernel, suit, training
from pymlxc.core.native import lib
from pymlxc.core.shaping import broadcast_to, concatenate

_HAS_LOSS = hasattr(lib, "pymlxc_fast_cross_entropy")
# With more rows than this, dequantising once costs less than MLX's quantised product on CUDA.
_FEW_ROWS = 32
_ALIGNED = 64  # Products are fastest in multiples of this.


def _multiplies_codes(x: Array, scales: Array) -> bool:
    # CUDA's fails on a vector. With one group a row, it needs headers that NVIDIA's wheels lack.
    if x.ndim == 1 or scales.dim(-1) == 1:
        return False
    return math.prod(x.shape[:-1]) <= _FEW_ROWS and not trace.is_differentiating()


CHOICES: Choices = Choices(
    chunk_logits=2**26,  # A GPU needs large products to stay busy.
    widens=False,
    lora_dtypes=(DType.BFLOAT16, DType.FLOAT64),  # float16 is too narrow for a young B.
    multiplies_codes=_multiplies_codes,
    teacher_logits=2**25,
    tile_elements=2**27,
    dense_elements=2**28,
)


def in_use() -> bool:
    return not device.on_cpu()


@kernel("cross_entropy", lambda logits, _: _HAS_LOSS and in_use() and suit(logits), (0,))
def _cross_entropy(logits: Array, targets: Array) -> Array:
    return ops.pymlxc_fast_cross_entropy(logits, targets.astype(DType.INT32))


_fused_adamw = CompiledFunc(lambda arrays: TABLE["adamw"][-1].run(*arrays))


@kernel("adamw", lambda *_: in_use() and not trace.is_tracing(), ())
def _adamw(*arrays: Array) -> list[Array]:
    """The plain ops as one kernel, which needs no temporary arrays."""
    with random.random_stream(random.random_key(0)):  # A compiled call draws a key.
        return _fused_adamw(*arrays)


def _silu_slope(x: Array) -> Array:
    opening = unary.sigmoid(x)
    return opening * (1 + x * (1 - opening))


def _gelu_tanh_slope(x: Array) -> Array:
    linear, cubic = math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715
    opening = unary.sigmoid(x * (linear + cubic * unary.square(x)))
    return opening * (1 + x * (1 - opening) * (linear + 3 * cubic * unary.square(x)))


_GATES = {"silu": (unary.silu, _silu_slope), "gelu_tanh": (unary.gelu_tanh, _gelu_tanh_slope)}


def _takes_gate(gate: Array, up: Array, activation: str) -> bool:
    return in_use() and training() and activation in _GATES and gate.shape == up.shape


@kernel("gated", _takes_gate, (0, 1))
def _gated(gate: Array, up: Array, activation: str) -> Array:
    """Keeps no intermediate, so that compile can fuse the result and each gradient whole."""
    function, slope = _GATES[activation]

    def backward(inputs: list[Array], seeds: list[Array], _: list[Array]) -> list[Array]:
        # Each `depends` gives a gate that compile cannot recognise, and so cannot share.
        for_gate, for_up = (depends(inputs[:1], seeds)[0] for _ in range(2))
        return [slope(for_gate) * inputs[1] * seeds[0], function(for_up) * seeds[0]]

    return custom_vjp(lambda both: function(both[0]) * both[1], backward)([gate, up])[0]


@kernel("spread", lambda *_: in_use() and training(), (0,))
def _spread(x: Array, sources: Array, places: Array) -> Array:
    """The gradient gathers too, since a scatter adds in another order each time."""
    return custom_vjp(
        lambda inputs: ops.mlx_take_axis(inputs[0], sources, 1),
        lambda _, seeds, __: ops.mlx_sum_axis(ops.mlx_take_axis(seeds[0], places, 1), 2, False),
    )([x])[0]


def _converts(x: Array, w: Array, scales: Array | None) -> bool:
    """Whether the product needs a copy of the weights: dequantised, or in x's dtype."""
    if scales is None:
        return in_use() and training() and suit(x, w) and w.dtype is not x.dtype
    return in_use() and suit(x) and not _multiplies_codes(x, scales)


def _dense_for(
    x: Array,
    w: Array,
    scales: Array | None = None,
    biases: Array | None = None,
    bits: int = 0,
    group_size: int = 0,
    mode: str = "",
) -> Array:
    """The weights in x's dtype, made only once x is there, and for this product alone.

    Otherwise MLX could make every layer's first, and compile would keep them for the backward pass.
    """
    (codes,) = depends([w], [x])
    if scales is None:
        return codes.astype(x.dtype)
    if biases is not None:
        scales, biases = scales.astype(x.dtype), biases.astype(x.dtype)
    layout = group_size, bits, mode.encode(), None, code(x.dtype)
    return ops.mlx_dequantize(codes, scales, biases, *layout)


def _each_way(product: Callable[[Array, bool], Array], x: Array, transpose: bool) -> Array:
    """`product(x, transpose)`, whose gradient is the product the other way."""
    if not training():
        return product(x, transpose)
    return custom_vjp(
        lambda inputs: product(inputs[0], transpose),
        lambda _, seeds, __: product(seeds[0], not transpose),
    )([x])[0]


@kernel("linear", lambda x, w: _converts(x, w, None) and w.ndim == 2, (0,))
def _cast(x: Array, w: Array) -> Array:
    """The backward pass casts again, so only one weight is there in both dtypes."""

    def product(rows: Array, transpose: bool) -> Array:
        dense = _dense_for(rows, w)
        return ops.mlx_matmul(rows, dense.T if transpose else dense)

    return _each_way(product, x, True)


def _takes_codes(x: Array, w: Array, scales: Array, *_: object) -> bool:
    return _converts(x, w, scales) and w.ndim == 2 and not device.metal_available()


@kernel("quantized", _takes_codes, (0,))
def _quantized(
    x: Array,
    w: Array,
    scales: Array,
    biases: Array | None,
    bits: int,
    group_size: int,
    transpose: bool,
    mode: str,
) -> Array:
    """The backward pass dequantises again, so only one weight, or a piece of it, is dense."""
    height, most = w.dim(0), CHOICES.dense_elements
    size = height * scales.dim(1) * group_size
    step = height if size <= most else max(most // 4 * height // size // _ALIGNED, 1) * _ALIGNED
    pieces = [slice(start, start + step) for start in range(0, height, step)]

    def product(rows: Array, transpose: bool) -> Array:
        results: list[Array] = []
        for piece in pieces:
            parts = w[piece], scales[piece], None if biases is None else biases[piece]
            dense = _dense_for(results[-1] if results else rows, *parts, bits, group_size, mode)
            if transpose:
                results.append(ops.mlx_matmul(rows, dense.T))
            elif results:
                results = [ops.mlx_addmm(results[0], rows[..., piece], dense, 1.0, 1.0)]
            else:
                results = [ops.mlx_matmul(rows[..., piece], dense)]
        return concatenate(results, -1)

    return _each_way(product, x, transpose)


@kernel("experts", lambda x, _, w, scales, *__: _converts(x, w, scales), (0,))
def _experts(
    x: Array,
    chosen: Array,
    w: Array,
    scales: Array | None,
    biases: Array | None,
    bits: int,
    group_size: int,
    mode: str,
    _: Array | None,
    sorted: bool,
) -> Array:
    """As `_quantized` and `_cast`, for a stack."""
    chosen = indexing.in_range(chosen, w.dim(0), negative=False).astype(DType.UINT32)

    def product(rows: Array, transpose: bool) -> Array:
        dense = _dense_for(rows, w, scales, biases, bits, group_size, mode)
        dense = dense.transpose(0, 2, 1) if transpose else dense
        return ops.mlx_gather_mm(rows, dense, None, chosen, sorted)

    if training():  # With a row for each choice, the gradient is a product of the same kind.
        x = broadcast_to(x, (*np.broadcast_shapes(x.shape[:-2], chosen.shape), *x.shape[-2:]))
    return _each_way(product, x, True)
