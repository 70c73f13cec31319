"""The short causal convolution, in which each channel has its own few taps."""

import functools
from collections.abc import Iterable

from pymlxc import core as mx
from pymlxc.core import Array, DType, kernels


def causal_convolution(x: Array, taps: Array, ages: Array | None = None) -> Array:
    """x [B, K - 1 + L, C] -> [B, L, C], with float32 `taps` [K, C] of which the last is for now.

    `ages` [B, L, 1] is how many earlier positions each output may see, if not all.
    """
    count = taps.dim(0)
    length = x.dim(1) - count + 1
    lags = range(count - 1, -1, -1)

    def forward(inputs: list[Array]) -> Array:
        x, taps = inputs
        earlier = (_seen(x[:, tap : tap + length], ages, lag) for tap, lag in enumerate(lags))
        return _weighted(earlier, taps).astype(x.dtype)

    def backward(inputs: list[Array], seeds: list[Array], _: list[Array]) -> list[Array]:
        # Automatic differentiation would pad the gradient of each slice apart.
        (x, taps), margins = inputs, [(0, 0), (count - 1, count - 1), (0, 0)]
        seed, limits = mx.pad(seeds[0], margins), None if ages is None else mx.pad(ages, margins)
        later = []
        for lag in lags:
            shift = slice(None), slice(lag, lag + x.dim(1))
            later.append(_seen(seed[shift], None if limits is None else limits[shift], lag))
        d_taps = [mx.sum(part.astype(DType.FLOAT32) * x, (0, 1)) for part in later]
        return [_weighted(later, taps), mx.stack(d_taps)]

    if not kernels.training():
        return forward([x, taps])
    return mx.custom_vjp(forward, backward)([x, taps])[0]


def _seen(values: Array, ages: Array | None, lag: int) -> Array:
    return values if ages is None or not lag else mx.where(ages >= lag, values, 0.0)


def _weighted(parts: Iterable[Array], taps: Array) -> Array:
    return functools.reduce(mx.add, (part * taps[tap] for tap, part in enumerate(parts)))
