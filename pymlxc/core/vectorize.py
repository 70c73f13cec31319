"""`vmap`: one example's function, run over a batch."""

from collections.abc import Callable, Sequence

from pymlxc.core import trace
from pymlxc.core.arrays import Array, list_ops
from pymlxc.core.closure import ArrayFunction, array_list, checked_callable, new_closure
from pymlxc.core.native import ints, lib
from pymlxc.core.shaping import normal_axis
from pymlxc.core.trace import Transform

_UNMAPPED = -1


def vmap(
    fn: ArrayFunction, in_axes: int | Sequence[int | None] = 0, out_axes: int | Sequence[int] = 0
) -> Callable[[Sequence[Array]], list[Array]]:
    """Turn a function of one example into a function of a batch of them.

    Args:
        fn: Takes a list of arrays and returns a list of arrays. It cannot read their values.
        in_axes: The batch's axis in every input, or in each. None shares an input with the batch.
        out_axes: Where the batch's axis goes in every output, or in each.

    Example:
        >>> dots = mlx.vmap(lambda xs: [mlx.sum(xs[0] * xs[1])], in_axes=[0, None])
        >>> dots([mlx.array([[1, 2], [3, 4]]), mlx.array([1, 10])])[0].tolist()
        [21, 43]
    """
    checked_callable(fn)

    def call(inputs: Sequence[Array]) -> list[Array]:
        arguments = array_list(inputs, "the inputs")
        mapped = _axes(in_axes, [array.ndim for array in arguments], "in_axes")
        if all(axis == _UNMAPPED for axis in mapped):
            raise ValueError("vmap needs at least one input with an axis to map")
        traced = lib.mlx_detail_vmap_trace(new_closure(fn), arguments, *ints(mapped))
        placed = _axes(out_axes, [array.ndim + 1 for array in traced[1]], "out_axes")
        return list_ops.mlx_detail_vmap_replace(arguments, *traced, *ints(mapped), *ints(placed))

    return lambda inputs: trace.run(Transform.VMAP, call, inputs)


def _axes(axes: int | Sequence[int | None], ndims: list[int], name: str) -> list[int]:
    each = axes if isinstance(axes, Sequence) else [axes] * len(ndims)
    if len(each) != len(ndims):
        raise ValueError(f"{name} has {len(each)} entries for {len(ndims)} arrays")
    pairs = zip(each, ndims, strict=True)
    return [_UNMAPPED if axis is None else normal_axis(axis, ndim) for axis, ndim in pairs]
