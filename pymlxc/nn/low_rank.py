"""A frozen layer with adapters on blocks of its outputs, and its backward pass written out.

Automatic differentiation would spend kernels on scaling and on adding up the input's gradients.
Here the products do both.
"""

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pymlxc import core as mx
from pymlxc.core import Array, kernels, trace
from pymlxc.core.arrays import identity
from pymlxc.core.captures import is_recorded
from pymlxc.core.kernels.cuda_gate import AdaptedGate
from pymlxc.core.kernels.table import are_constant
from pymlxc.nn.linear import Linear


class Block(NamedTuple):
    """An adapter, and the outputs that it adds to."""

    outputs: slice
    a: Array
    b: Array


class _Recipe(NamedTuple):
    made: int
    make: Callable[[Array], Array]
    source: Array


class _Latest(threading.local):
    recipe: _Recipe | None = None

    def forget(self) -> None:
        self.recipe = None


_latest = _Latest()


def need_not_keep(x: Array, make: Callable[[Array], Array], source: Array) -> None:
    """Tell the products that come next that x is `make(source)`, which is cheap.

    The backward pass then makes x again for the adapters' gradients, and keeps only `source`.
    """
    # What a checkpoint keeps lives for only one layer's backward pass.
    if kernels.training() and kernels.choices().stack_multiple and not is_recorded():
        _latest.recipe = _Recipe(identity(x), make, source)
        trace.at_end(_latest.forget)


def takes(x: Array, base: Linear) -> bool:
    """Whether this backend trains so, and `base` is frozen and can multiply x as it is."""
    if not (kernels.choices().stack_multiple and kernels.training() and kernels.suit(x)):
        return False
    fits = type(base) is Linear and base.weight.ndim == 2 and base.in_features == x.dim(-1)
    fits = fits and (base.scales is not None or base.weight.dtype is x.dtype)
    return fits and are_constant(*base.parameters().values())


def gates(x: Array, base: Linear, blocks: Sequence[Block], activation: str) -> bool:
    """Whether `product` can take this activation: each half needs an adapter, of one rank."""
    forms = [block.b.shape for block in blocks]
    rank = forms[0][1] if forms else 0
    is_even = forms == [(base.out_features // 2, rank)] * 2
    return is_even and AdaptedGate.serves(x.dtype, rank, activation)


def product(
    x: Array, base: Linear, blocks: Sequence[Block], scale: float, activation: str = ""
) -> Array:
    """`base(x)`, plus `scale * (x @ a.T) @ b.T` in each block, in x's dtype.

    With an activation, it is `gated_halves` of that.
    """
    latest = _latest.recipe
    recipe = latest if latest and latest.made == identity(x) else None
    # Were these outputs of `forward`, a checkpoint would compute its result again to get them.
    kept: list[Array] = []

    def forward(inputs: list[Array]) -> Array:
        x, a = inputs[0], mx.concatenate(inputs[1::2])
        b, low = block_matrix(base, blocks, inputs[2::2]), x @ a.T
        kept[:] = a, b, low, base.base_forward(x)
        if activation:
            return AdaptedGate(low, b, scale, activation).forward(kept[3])
        return mx.addmm(kept.pop(), low, b.T, scale)

    def backward(inputs: list[Array], seeds: list[Array], _: list[Array]) -> list[Array]:
        x, seed, (a, b, low) = inputs[0], seeds[0], kept[:3]
        if activation:
            seed = AdaptedGate(low, b, scale, activation).backward(kept[3], seed)
        if recipe is not None:
            x = recipe.make(mx.depends([recipe.source], seeds)[0]).reshape(x.shape)
        d_low = seed @ b
        # With beta 0, the first argument only lends its shape.
        d_a, d_b = mx.addmm(a, d_low.T, x, scale, 0.0), mx.addmm(b, seed.T, low, scale, 0.0)
        # Left to itself, MLX puts those two off, and keeps x and the seed until then.
        grads = mx.depends([mx.addmm(_back(seed, base), d_low, a, scale)], [d_a, d_b])
        if len(blocks) == 1:
            return [*grads, d_a, d_b[blocks[0].outputs]]
        for block, ranks in zip(blocks, _ranks(blocks), strict=True):
            grads += [d_a[ranks], d_b[block.outputs, ranks]]
        return grads

    params = [param.astype(x.dtype) for block in blocks for param in (block.a, block.b)]
    (output,) = mx.custom_vjp(forward, backward)([x.reshape(-1, x.dim(-1)), *params])
    output = output.reshape(*x.shape[:-1], -1)
    if activation:
        need_not_keep(output, AdaptedGate(kept[2], kept[1], scale, activation).forward, kept[3])
    return output


def block_matrix(base: Linear, blocks: Sequence[Block], bs: Sequence[Array]) -> Array:
    """[outputs, all ranks], which is zero but for each block's B."""
    if len(bs) == 1 and bs[0].dim(0) == base.out_features:
        return bs[0]
    ranks = _ranks(blocks)
    matrix = mx.zeros((base.out_features, ranks[-1].stop), bs[0].dtype)
    for block, own, b in zip(blocks, ranks, bs, strict=True):
        matrix[block.outputs, own] = b
    return matrix


def _ranks(blocks: Sequence[Block]) -> list[slice]:
    """Each block's share of the ranks of all."""
    shares, start = [], 0
    for block in blocks:
        shares.append(slice(start, start := start + block.a.dim(0)))
    return shares


def _back(seed: Array, base: Linear) -> Array:
    """The gradient of the base's input."""
    if base.scales is None:
        return seed @ base.weight
    layout = base.group_size, base.bits, base.mode
    return mx.quantized_matmul(seed, base.weight, base.scales, base.biases, False, *layout)
