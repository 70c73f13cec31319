"""Linear layers on one input as one matrix, which trains with their adapters as one adapter."""

import dataclasses
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

from pymlxc import core as mx
from pymlxc.core import Array, kernels
from pymlxc.core.arrays import identity
from pymlxc.core.kernels.table import kernel
from pymlxc.nn import low_rank
from pymlxc.nn.fused import gated_halves
from pymlxc.nn.linear import Linear
from pymlxc.nn.lora import Factored, LoRALinear, dropped, kept_share, working_dtype
from pymlxc.nn.low_rank import Block


class Stack:
    """The layers' arrays become views of the stack's, so that none is held twice."""

    def __init__(self, layers: Sequence[Linear]) -> None:
        self._layers = layers
        cuts = list(itertools.accumulate(layer.out_features for layer in layers[:-1]))
        whole: dict[str, Any] = {}
        for name in layers[0].parameters():
            whole[name] = mx.concatenate([getattr(layer, name) for layer in layers])
            mx.eval(*(views := mx.split(whole[name], cuts)))
            for layer, view in zip(layers, views, strict=True):
                setattr(layer, name, view)
        self._whole: Linear | None = dataclasses.replace(layers[0], lora=None, **whole)
        self._identities = list(map(_identities, layers))
        for layer in layers:
            layer._after_merging = weakref.WeakMethod(self._part)

    @staticmethod
    def fits(layers: Sequence[Linear], multiple: int) -> bool:
        """Whether the layers are stored alike, and `multiple` divides their widths."""
        forms = {
            (
                layer.bits,
                layer.group_size,
                *((name, part.dtype) for name, part in layer.parameters().items()),
            )
            for layer in layers
        }
        sizes = (size for layer in layers for size in (layer.in_features, layer.out_features))
        are_plain = all(type(layer) is Linear for layer in layers)
        return are_plain and len(forms) == 1 and not any(size % multiple for size in sizes)

    def forward(self, x: Array, activation: str = "") -> Array | None:
        """The layers' outputs side by side, if they can be computed as one now.

        With an activation, it is `gated_halves` of them.
        """
        if self._whole is None or not kernels.training():
            return None
        if list(map(_identities, self._layers)) != self._identities:
            self._whole = None  # or full fine-tuning would keep the first weights alive
            return None
        return _trained(x, self._whole, self._layers, activation)

    def _part(self) -> None:
        """Give the layers that are still views their own memory, which frees the stack's."""
        if self._whole is None:
            return
        self._whole = None
        for layer, stacked in zip(self._layers, self._identities, strict=True):
            for name, part in layer.parameters().items():
                if identity(part) in stacked:
                    mx.eval(own := mx.contiguous(part))
                    setattr(layer, name, own)


def _identities(layer: Linear) -> list[int]:
    return list(map(identity, layer.parameters().values()))


def _trained(x: Array, base: Linear, layers: Sequence[Linear], activation: str) -> Array | None:
    """The output of `base` with the updates of the layers in it, if those are alike."""
    if not low_rank.takes(x, base):
        return None
    blocks, settings, start = [], set(), 0
    for layer in layers:
        outputs, lora = slice(start, start := start + layer.out_features), layer.lora
        if lora is None:
            continue
        if type(lora) is not LoRALinear or lora.base is not layer:
            return None
        blocks.append(Block(outputs, lora.a, lora.b))
        settings.add((lora.scale, kept_share(lora)))
    if blocks and (len(settings) > 1 or working_dtype(x.dtype) is not x.dtype):
        return None
    scale, keep = min(settings, default=(1.0, 1.0))
    if keep == 1 and low_rank.gates(x, base, blocks, activation):
        return low_rank.product(x, base, blocks, scale, activation)
    both = _side_by_side(x, base, blocks, scale, keep)
    if not activation:
        return both
    inner = gated_halves(both, activation)
    low_rank.need_not_keep(inner, lambda both: gated_halves(both, activation), both)
    return inner


def _side_by_side(x: Array, base: Linear, blocks: list[Block], scale: float, keep: float) -> Array:
    if not blocks:
        return base.base_forward(x)
    if keep == 1:
        return low_rank.product(x, base, blocks, scale)
    # Each adapter drops other elements, so only their second products are one.
    lows = [dropped(x, keep) @ block.a.astype(x.dtype).T for block in blocks]
    b = low_rank.block_matrix(base, blocks, [block.b.astype(x.dtype) for block in blocks])
    return mx.addmm(base.base_forward(x), mx.concatenate(lows, -1) * scale, b.T)


def _takes_each(x: Array, layers: Sequence[Factored], _: float, keep: float) -> bool:
    fits = keep == 1 and all(low_rank.takes(x, base) for base, *_ in layers)
    return fits and working_dtype(x.dtype) is x.dtype


@kernel("adapted", _takes_each, (0,))
def _each(x: Array, layers: Sequence[Factored], scale: float, _: float) -> list[Array]:
    """A layer that is in no stack trains as a stack of one."""
    return [
        base.base_forward(x)
        if a is None or b is None
        else low_rank.product(x, base, [Block(slice(0, base.out_features), a, b)], scale)
        for base, a, b in layers
    ]
