"""Row-wise computations in chunks, so that their widest intermediate never exists whole."""

from collections.abc import Callable, Sequence

from pymlxc import core as mx
from pymlxc.core import Array, kernels, trace
from pymlxc.core.custom_grad import checkpoint_in_turn
from pymlxc.core.grad import pull_back

RowFunction = Callable[[list[Array]], Array]
# More would save little beside attention's arrays, and would deepen MLX's recursion.
_MOST_TILES = 4


def even_cuts(total: int, most: int) -> list[int]:
    """Where to split `total` rows into the fewest even chunks of at most `most`."""
    count = -(-total // max(most, 1))
    return [total * part // count for part in range(1, count)]


def _chunks(arrays: Sequence[Array], rows: int) -> list[list[Array]]:
    """The arrays in even chunks of at most `rows` rows."""
    cuts = even_cuts(arrays[0].dim(0), rows)
    parts = (mx.split(array, cuts) if cuts else [array] for array in arrays)
    return [list(chunk) for chunk in zip(*parts, strict=True)]


def _in_turn(
    step: Callable[[list[Array]], list[Array]], arrays: Sequence[Array], rows: int
) -> list[Array]:
    """Run `step` on the chunks, one after another; join the results."""
    results: list[list[Array]] = []
    for head, *rest in _chunks(arrays, rows):
        if results and trace.is_first_order():  # `depends` has no other rule.
            (head,) = mx.depends([head], results[-1])
        results.append(step([head, *rest]))
    return [mx.concatenate(parts) for parts in zip(*results, strict=True)]


def chunked_rows(fn: RowFunction, arrays: Sequence[Array], rows: int) -> Array:
    """`fn(arrays)` for a function that treats each row alone. The backward pass recomputes it."""
    if not (trace.is_differentiating() and trace.is_first_order()):
        return _in_turn(lambda chunk: [fn(chunk)], arrays, rows)[0]
    return mx.concatenate(checkpoint_in_turn((fn, chunk) for chunk in _chunks(arrays, rows)))


def tiled(fn: Callable[[Array], Array], x: Array, width: int) -> Array:
    """`fn(x)` for a function that treats each row of x [..., D] alone, and widens it to `width`.

    A long input goes a tile at a time, which the backward pass computes again. Within a checkpoint
    that takes the place of its own second pass, unless its backward pass needs the result.
    """
    most = kernels.choices().tile_elements
    if not (most and kernels.training()):
        return fn(x)
    rows = x.size // x.dim(-1)
    cuts = even_cuts(rows, max(most // width, -(-rows // _MOST_TILES)))
    if not cuts:
        return fn(x)
    tiles = mx.split(x.reshape(-1, x.dim(-1)), cuts)
    results = checkpoint_in_turn((lambda inputs: fn(inputs[0]), [tile]) for tile in tiles)
    return mx.concatenate(results).reshape(*x.shape[:-1], -1)


def chunked_scalars(fn: RowFunction, arrays: Sequence[Array], rows: int, width: int = 0) -> Array:
    """`chunked_rows` without recomputing, for one value a row and a gradient for `arrays[0]` only.

    Each chunk's gradient is taken as soon as its value, while its intermediates are at hand.
    `fn` must capture no traced array. With `width`, it gives that many values for each row, of
    which only the first may have a gradient.
    """
    varied, *others = arrays
    if not (trace.is_differentiating() and trace.is_first_order()):
        return _in_turn(lambda chunk: [fn(chunk)], arrays, rows)[0]

    def value_and_slope(chunk: list[Array]) -> list[Array]:
        seeds = [mx.ones((chunk[0].dim(0), width) if width else chunk[0].dim(0))]
        values, slopes = pull_back(lambda head: fn([*head, *chunk[1:]]), chunk[:1], seeds)
        return [*values, *slopes]

    constants = [mx.stop_gradient(array) for array in (varied, *others)]
    values, slopes = map(mx.stop_gradient, _in_turn(value_and_slope, constants, rows))

    def backward(inputs: list[Array], seeds: list[Array], outputs: list[Array]) -> list[Array]:
        # Otherwise MLX leaves the values till last, and keeps a chunk's intermediates for them.
        (seed,) = mx.depends(seeds, outputs)
        grad = inputs[2] * (seed[:, :1] if width else seed[:, None])
        return [grad, *map(mx.zeros_like, inputs[1:])]

    return mx.custom_vjp(lambda inputs: inputs[1], backward)([varied, values, slopes])[0]
