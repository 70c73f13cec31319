"""Row-wise computations in chunks, so that their widest intermediate never exists whole."""

from collections.abc import Callable, Sequence

from pymlxc import core as mx
from pymlxc.core import Array, trace
from pymlxc.core.grad import pull_back

RowFunction = Callable[[list[Array]], Array]

# The identity on a chunk's result and the next one's input. The first gradient awaits the second.
_backward_in_turn = mx.custom_vjp(
    list, lambda _, seeds, __: [*mx.depends(seeds[:1], seeds[1:]), seeds[1]]
)


def _in_turn(
    step: Callable[[list[Array]], list[Array]],
    arrays: Sequence[Array],
    rows: int,
    backward_too: bool = False,
) -> list[Array]:
    """Run `step` on even chunks of at most `rows` rows, one after another; join the results."""
    total = arrays[0].dim(0)
    count = -(-total // max(rows, 1))
    if count <= 1:
        return step(list(arrays))
    cuts = [total * part // count for part in range(1, count)]
    results: list[list[Array]] = []
    for chunk in zip(*(mx.split(array, cuts) for array in arrays), strict=True):
        head, *rest = chunk
        if results and trace.is_first_order():  # `depends` has no other rule.
            (head,) = mx.depends([head], results[-1])
            if backward_too and head.dtype.is_floating:
                results[-1][0], head = _backward_in_turn([results[-1][0], head])
        results.append(step([head, *rest]))
    return [mx.concatenate(parts) for parts in zip(*results, strict=True)]


def chunked_rows(fn: RowFunction, arrays: Sequence[Array], rows: int) -> Array:
    """`fn(arrays)` for a function that treats each row alone. The backward pass recomputes it."""
    return _in_turn(mx.checkpoint(fn), arrays, rows, backward_too=True)[0]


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
    attach = mx.custom_vjp(
        lambda inputs: inputs[1],
        lambda inputs, seeds, _: [
            inputs[2] * (seeds[0][:, :1] if width else seeds[0][:, None]),
            *map(mx.zeros_like, inputs[1:]),
        ],
    )
    return attach([varied, values, slopes])[0]
