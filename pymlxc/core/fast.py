"""MLX's fused layers: norms, rotary embedding and attention."""

import math

from pymlxc.core import kernels
from pymlxc.core.arrays import Array, live, ops
from pymlxc.core.dtype import DType
from pymlxc.core.elementwise import maximum
from pymlxc.core.products import widened


def _check_features(x: Array, *parameters: Array | None) -> None:
    features = live(x).shape[-1:]
    if features in ((), (0,)):
        raise ValueError(f"cannot normalise an array of shape {x.shape}")
    for parameter in parameters:
        if parameter is not None and live(parameter).shape != features:
            raise ValueError(f"a weight of shape {parameter.shape} does not fit x of {x.shape}")


def rms_norm(x: Array, weight: Array | None, eps: float) -> Array:
    """`x / sqrt(mean(x ** 2) + eps) * weight` over the last axis, in x's dtype."""
    _check_features(x, weight)
    return _rms_norm(x, weight, eps)


@kernels.op("rms_norm")
def _rms_norm(x: Array, weight: Array | None, eps: float, /) -> Array:
    normed = ops.mlx_fast_rms_norm(x, weight, eps)
    return normed.astype(x.dtype) if x.dtype.is_floating else normed


def rms_norm_no_scale(x: Array, eps: float) -> Array:
    """`rms_norm` without a weight."""
    return rms_norm(x, None, eps)


def layer_norm(x: Array, weight: Array | None, bias: Array | None, eps: float) -> Array:
    """`(x - mean) / sqrt(variance + eps) * weight + bias` over the last axis."""
    _check_features(x, weight, bias)
    return ops.mlx_fast_layer_norm(x, weight, bias, eps)


def rope(
    x: Array, dims: int, traditional: bool, base: float, scale: float, offset: int | Array
) -> Array:
    """Rotate the first `dims` features of x [B, ..., L, D] by position, counted from `offset`.

    `traditional` pairs neighbouring features; otherwise the two halves are paired. An Array of
    offsets holds one, or one for each of the B rows.
    """
    return rope_with_freqs(x, dims, traditional, base, scale, offset, None)


def rope_with_freqs(
    x: Array,
    dims: int,
    traditional: bool,
    base: float,
    scale: float,
    offset: int | Array,
    freqs: Array | None,
) -> Array:
    """`rope` with angles `position / freqs`, for `freqs` [dims / 2] and a `base` of 0."""
    live(x)
    if x.ndim < 3 or not x.size or dims % 2 or not 0 < dims <= x.shape[-1]:
        raise ValueError(f"cannot rotate {dims} features of an array of shape {x.shape}")
    options = dims, traditional, base or math.nan, scale, offset
    rotate = ops.mlx_fast_rope_dynamic if isinstance(offset, Array) else ops.mlx_fast_rope
    return rotate(x, *options, freqs)


def check_heads(query: Array, key: Array, value: Array) -> None:
    """Raise unless the shapes are [B, H, L, D], [B, Hkv, S, D] and [B, Hkv, S, Dv]."""
    q, k, v = (live(array).shape for array in (query, key, value))
    fits = len(q) == len(k) == len(v) == 4 and 0 not in q + k + v
    if not (fits and k[:3] == v[:3] and (q[0], q[3]) == (k[0], k[3]) and q[1] % k[1] == 0):
        raise ValueError(
            "attention needs queries [B, H, L, D], and keys and values [B, Hkv, S, D] with H a "
            f"multiple of Hkv; got {q}, {k} and {v}"
        )


def _attend(
    arrays: tuple[Array, ...],
    scale: float,
    causal: bool,
    mask: Array | None,
    sinks: Array | None = None,
) -> Array:
    if sinks is not None and live(sinks).shape != arrays[0].shape[1:2]:
        raise ValueError(f"sinks {sinks.shape} must have one value for each of the query's heads")

    def attend(q: Array, k: Array, v: Array) -> Array:
        fitted = fitted_mask(mask, q.dtype) if mask is not None else None
        mode = b"causal" if causal else b"" if mask is None else b"array"
        logits = sinks.astype(q.dtype) if sinks is not None else None
        return ops.mlx_fast_scaled_dot_product_attention(q, k, v, scale, mode, fitted, logits)

    return widened(attend, *arrays)


def fitted_mask(mask: Array, dtype: DType) -> Array:
    """An additive mask in the scores' dtype, and finite, so a wholly masked row is not NaN."""
    if mask.dtype is DType.BOOL:
        return mask
    return maximum(mask.astype(dtype), -3e4 if dtype is DType.FLOAT16 else -1e30)


def scaled_dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    scale: float,
    causal: bool = False,
    *,
    sinks: Array | None = None,
) -> Array:
    """`softmax(scale * query @ key.T) @ value`.

    `query` is [B, H, L, D], `key` is [B, Hkv, S, D] and `value` is [B, Hkv, S, Dv].
    With `causal`, the queries are the last L of the S positions and see no later one.
    `sinks` [H] gives each head one more score, which joins the softmax and has no value.
    """
    check_heads(query, key, value)
    if causal and sinks is None:
        return _causal(query, key, value, scale)
    return _attend((query, key, value), scale, causal, None, sinks)


@kernels.op("causal")
def _causal(query: Array, key: Array, value: Array, scale: float, /) -> Array:
    return _attend((query, key, value), scale, True, None)


def scaled_dot_product_attention_with_mask(
    query: Array, key: Array, value: Array, mask: Array, scale: float, *, sinks: Array | None = None
) -> Array:
    """Attention under a boolean or additive mask that broadcasts to [B, H, L, S]."""
    check_heads(query, key, value)
    live(mask)
    return _attend((query, key, value), scale, False, mask, sinks)
