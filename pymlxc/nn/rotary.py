"""Rotary position embedding with a model's own frequencies."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pymlxc import core as mx
from pymlxc.core import Array, kernels


class Rotary:
    """Turns feature i with feature i + dims / 2 by `position * inverse_frequencies[i]`."""

    def __init__(self, inverse_frequencies: NDArray[Any], magnitude: float = 1.0) -> None:
        self.inverse = np.asarray(inverse_frequencies, np.float32)
        self.dims, self.magnitude = 2 * self.inverse.size, magnitude
        with np.errstate(divide="ignore"):
            self.periods = mx.from_numpy(1 / self.inverse)

    def at(self, offset: int, length: int) -> "Rotation":
        """The rotation of [B, H, length, D] whose first position is `offset`."""
        return Rotation(self, offset, length)


@dataclass
class Rotation:
    """A `Rotary` at the positions of one forward pass."""

    rotary: Rotary
    offset: int
    length: int

    @kernels.op("rotate")
    def __call__(self, x: Array, /) -> Array:
        dims, magnitude = self.rotary.dims, self.rotary.magnitude
        rotated = mx.rope_with_freqs(x, dims, False, 0, 1.0, self.offset, self.rotary.periods)
        if magnitude == 1:
            return rotated
        return rotated * mx.where(mx.arange(x.dim(-1)) < dims, magnitude, 1.0).astype(x.dtype)

    @cached_property
    def tables(self) -> list[Array]:
        """The float32 cosines and sines, [length, dims / 2], which the kernels take."""
        positions = np.arange(self.offset, self.offset + self.length, dtype=np.float32)
        angles = np.outer(positions, self.rotary.inverse)
        # The product also moves them to a GPU's own memory, which its kernels read much faster.
        return [mx.from_numpy(f(angles)) * self.rotary.magnitude for f in (np.cos, np.sin)]
