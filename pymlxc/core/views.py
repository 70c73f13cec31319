"""A flat array as many shaped ones, at the least cost for each."""

import functools
import math
from typing import Any

from pymlxc.core.arrays import Array, ops
from pymlxc.core.native import ints

Shapes = tuple[tuple[int, ...], ...]


def consecutive_views(flat: Array, shapes: Shapes) -> list[Array]:
    """Views that share out `flat`, whose elements must lie in order in memory.

    Each is one op, where `split` and `reshape` take three. None may be empty, or need a gradient.
    """
    views, total = _laid_out(shapes)
    if flat.shape != (total,):
        raise ValueError(f"views of {total} elements do not fit an array of shape {flat.shape}")
    return [ops.mlx_as_strided(flat, *view) for view in views]


@functools.lru_cache(maxsize=64)
def _laid_out(shapes: Shapes) -> tuple[list[tuple[Any, ...]], int]:
    views, offset = [], 0
    for shape in shapes:
        strides = (math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        views.append((*ints(shape), *ints(strides), offset))
        offset += math.prod(shape)
    return views, offset
