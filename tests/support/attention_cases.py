"""Inputs for CUDA's attention kernels, and float64 answers. A bfloat16 is kept as a uint16."""

import numpy as np

from support.arrays import normal


def encoded(values, dtype):
    if dtype != "bfloat16":
        return np.asarray(values).astype(dtype)
    bits = np.asarray(values, np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def decoded(stored):
    is_bfloat16 = stored.dtype == np.uint16
    values = (stored.astype(np.uint32) << 16).view(np.float32) if is_bfloat16 else stored
    return values.astype(np.float64)


def starts(kind, batch, length):
    rng, places = np.random.default_rng(length), np.arange(length)
    if kind == "packed":
        return np.maximum.accumulate(places * (rng.random((batch, length)) < 0.02), 1)
    if kind == "wild":  # Most see little or only themselves, and a few reach past the start.
        near = places - rng.integers(-3, 9, (batch, length))
        return np.where(rng.random((batch, length)) < 0.02, rng.integers(-40, 60, near.shape), near)
    return np.zeros((batch, length))


def problem(dtype, sizes, kind, has_sinks=False):
    batch, length, heads, kv_heads, width = sizes
    q, k, v, d_out = (
        encoded(normal(batch, length, count, width, seed=seed), dtype)
        for seed, count in enumerate([heads, kv_heads, kv_heads, heads])
    )
    sinks = np.float32([-np.inf, *normal(heads - 1) + 2]) if has_sinks else None
    return [q, k, v, starts(kind, batch, length).astype(np.int32), sinks, d_out]


def exact(arrays, scale, window, softcap):
    first, sinks = arrays[3:5]
    q, k, v, d_out = (decoded(arrays[i]).swapaxes(1, 2) for i in (0, 1, 2, 5))
    (batch, heads, length, width), group = q.shape, q.shape[1] // k.shape[1]
    k, v = k.repeat(group, 1), v.repeat(group, 1)
    key, query = np.arange(length), np.arange(length)[:, None]
    seen = (key <= query) & (key >= np.minimum(first[:, None, :, None], query))
    seen &= key > query - (window or length)
    scores, slope = q @ k.swapaxes(2, 3) * scale, scale
    if softcap:
        tanh = np.tanh(scores / softcap)
        scores, slope = softcap * tanh, scale * (1 - tanh**2)
    scores = np.where(seen, scores, -np.inf)
    lse = np.logaddexp.reduce(scores, -1)
    lse = lse if sinks is None else np.logaddexp(lse, sinks[:, None])
    weights = np.exp(scores - lse[..., None])
    d_weights = d_out @ v.swapaxes(2, 3)
    d_dots = weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True)) * slope
    d_k, d_v = (
        (a.swapaxes(2, 3) @ b).reshape(batch, heads // group, group, length, width).sum(2)
        for a, b in ((d_dots, q), (weights, d_out))
    )
    return [x.swapaxes(1, 2) for x in (weights @ v, lse, d_dots @ k, d_k, d_v)]


def assert_near(found, wanted, dtype):
    """Compares out, lse, dq, dk and dv. All but lse may be two roundings of their largest off."""
    rounding = 2**-8 if dtype == "bfloat16" else 2**-11
    for name, ours, theirs in zip(["out", "lse", "dq", "dk", "dv"], found, wanted, strict=True):
        error = np.abs(ours - theirs).max() / max(np.abs(theirs).max(), 1)
        assert error <= (1e-5 if name == "lse" else 2 * rounding), name
