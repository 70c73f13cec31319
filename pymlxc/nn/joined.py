"""Many small arrays as a few flat ones, so that an op on all of them is one kernel."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from pymlxc import core as mx
from pymlxc.core import Array, DType, kernels, trace
from pymlxc.core.arrays import identity, shapes_of
from pymlxc.core.views import consecutive_views

# Arrays are joined into runs of up to this many elements.
_RUN_ELEMENTS = 2**25
# A larger array is a run of its own: copying it would cost more than the kernels that it saves.
_JOINED_ELEMENTS = 2**18
Shapes = list[tuple[int, ...]]


def _runs(shapes: Shapes) -> list[slice]:
    starts, total = [], _RUN_ELEMENTS + 1
    for index, size in enumerate(map(math.prod, shapes)):
        size = size if size <= _JOINED_ELEMENTS else _RUN_ELEMENTS + 1
        if total + size > _RUN_ELEMENTS:
            starts.append(index)
            total = 0
        total += size
    return [slice(*ends) for ends in itertools.pairwise([*starts, len(shapes)])]


def join(arrays: Sequence[Array]) -> list[Array]:
    """The arrays' elements, in order, as flat float32 runs."""
    return flattened([array.astype(DType.FLOAT32) for array in arrays])


def flattened(arrays: Sequence[Array]) -> list[Array]:
    """`join` in the arrays' own dtype."""
    return [_end_to_end(arrays[run]) for run in _runs(shapes_of(arrays))]


@kernels.op("join")
def _end_to_end(arrays: Sequence[Array], /) -> Array:
    return mx.concatenate(arrays, None)


def part(runs: Sequence[Array], shapes: Shapes) -> list[Array]:
    """The inverse of `join`: views of the runs, in the runs' dtype."""
    parts: list[Array] = []
    for array, run in zip(runs, _runs(shapes), strict=True):
        parts += mx.split(array, list(itertools.accumulate(map(math.prod, shapes[run])))[:-1])
    return [piece.reshape(shape) for piece, shape in zip(parts, shapes, strict=True)]


def _part_new(runs: Sequence[Array], shapes: Shapes) -> list[Array]:
    """`part` in fewer ops, for runs that `join` or an update made. Every step does this."""
    if trace.is_tracing() or not all(map(all, shapes)):
        return part(runs, shapes)
    parts: list[Array] = []
    for array, run in zip(runs, _runs(shapes), strict=True):
        own = tuple(shapes[run])
        # A lone array is its own run, however its elements lie.
        parts += consecutive_views(array, own) if len(own) > 1 else [array.reshape(own[0])]
    return parts


def is_narrow(param: Array) -> bool:
    """Whether a parameter needs a float32 master: 16 bits would round small updates away."""
    return param.dtype.itemsize < DType.FLOAT32.itemsize


def widened(param: Array, master: Array) -> Array:
    """`master` wherever `param` is still its rounding, and `param` wherever it was changed."""
    if not is_narrow(param):
        return param
    return mx.where(master.astype(param.dtype) == param, master, param.astype(DType.FLOAT32))


class Masters(NamedTuple):
    """The float32 values of some parameters, as runs. Narrower parameters are their roundings."""

    runs: list[Array]
    identities: list[int]

    @classmethod
    def parted(cls, runs: list[Array], like: Sequence[Array]) -> tuple["Masters", list[Array]]:
        """The runs as masters, and as parameters with the shapes and dtypes of `like`.

        A rounding takes no memory until something reads it.
        """
        pairs = zip(_part_new(runs, shapes_of(like)), (old.dtype for old in like), strict=True)
        params = [new if dtype is DType.FLOAT32 else new.astype(dtype) for new, dtype in pairs]
        return cls(runs, list(map(identity, params))), params

    def of(self, params: Sequence[Array]) -> "Masters":
        """Those of `params`, which mostly come back just as they were parted."""
        identities = list(map(identity, params))
        if identities == self.identities:
            return self
        if self.runs:
            params = list(map(widened, params, part(self.runs, [p.shape for p in params])))
        return Masters(join(params), identities)
