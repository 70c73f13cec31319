"""Many small arrays as a few flat ones, so that an op on all of them is one kernel."""

import itertools
import math
from collections.abc import Sequence

from pymlxc import core as mx
from pymlxc.core import Array, DType
from pymlxc.core.arrays import identity

# Arrays are joined into runs of up to this many elements. A larger one is a run of its own.
_RUN_ELEMENTS = 2**25
Shapes = list[tuple[int, ...]]


def _runs(shapes: Shapes) -> list[slice]:
    starts, total = [], _RUN_ELEMENTS + 1
    for index, size in enumerate(map(math.prod, shapes)):
        if total + size > _RUN_ELEMENTS:
            starts.append(index)
            total = 0
        total += size
    return [slice(*ends) for ends in itertools.pairwise([*starts, len(shapes)])]


def join(arrays: Sequence[Array]) -> list[Array]:
    """The arrays' elements, in order, as flat float32 runs."""
    wide = [array.astype(DType.FLOAT32) for array in arrays]
    return [mx.concatenate(wide[run], None) for run in _runs([array.shape for array in arrays])]


def part(runs: Sequence[Array], shapes: Shapes) -> list[Array]:
    """The inverse of `join`: views of the runs, in the runs' dtype."""
    parts: list[Array] = []
    for array, run in zip(runs, _runs(shapes), strict=True):
        parts += mx.split(array, list(itertools.accumulate(map(math.prod, shapes[run])))[:-1])
    return [piece.reshape(shape) for piece, shape in zip(parts, shapes, strict=True)]


class Joiner:
    """`join` and `part` for parameters, which mostly come back just as they were parted."""

    def __init__(self) -> None:
        self._identities: list[int] = []
        self._runs: list[Array] = []

    def join(self, params: Sequence[Array]) -> list[Array]:
        if list(map(identity, params)) == self._identities:
            return self._runs
        return join(params)

    def part(self, runs: list[Array], like: Sequence[Array]) -> list[Array]:
        """The runs in the shapes and dtypes of `like`."""
        parts = part(runs, [array.shape for array in like])
        self._identities, self._runs = list(map(identity, parts)), runs
        # A narrower array is a new one, so next time its rounded values are joined.
        pairs = zip(parts, like, strict=True)
        return [new if new.dtype is old.dtype else new.astype(old.dtype) for new, old in pairs]
