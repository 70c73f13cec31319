"""Rotary position embedding with a model's own frequencies."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pymlxc import core as mx
from pymlxc.core import Array, kernels


class Rotary:
    """Turns feature i with feature i + dims / 2 by `position * inverse_frequencies[i]`."""

    def __init__(self, inverse_frequencies: NDArray[Any], magnitude: float = 1.0) -> None:
        self._inverse = np.asarray(inverse_frequencies, np.float32)
        self._magnitude = magnitude
        with np.errstate(divide="ignore"):
            self._periods = mx.from_numpy(1 / self._inverse)

    def at(self, offset: int, length: int) -> Callable[[Array], Array]:
        """The rotation of [B, H, length, D] whose first position is `offset`."""
        if not kernels.usable():
            return lambda x: self._plain(x, offset)
        angles = np.outer(np.arange(offset, offset + length, dtype=np.float32), self._inverse)
        cos, sin = (
            mx.from_numpy(f(angles) * np.float32(self._magnitude)) for f in (np.cos, np.sin)
        )
        return lambda x: (
            kernels.rotate(x, cos, sin) if kernels.usable(x) else self._plain(x, offset)
        )

    def _plain(self, x: Array, offset: int) -> Array:
        dims = 2 * self._inverse.size
        rotated = mx.rope_with_freqs(x, dims, False, 0, 1.0, offset, self._periods)
        if self._magnitude == 1:
            return rotated
        return rotated * mx.where(mx.arange(x.dim(-1)) < dims, self._magnitude, 1.0).astype(x.dtype)
