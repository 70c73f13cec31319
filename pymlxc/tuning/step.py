"""The one update step: a pure function of arrays, so it can be queued or traced."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pymlxc import core as mx
from pymlxc.common.adamw_config import AdamWConfig
from pymlxc.core import Array
from pymlxc.nn.adamw import Moments, advance, norm_of
from pymlxc.nn.joined import Shapes, join, part


class Outcome(NamedTuple):
    """What a step gives. `norm` is taken before clipping, and `penalty` belongs to the loss."""

    params: list[Array]
    state: Moments
    norm: Array
    penalty: Array


@dataclass(frozen=True)
class Step:
    """The penalty, clipping and AdamW, on the flat float32 runs of parameters with `shapes`."""

    adamw: AdamWConfig
    max_grad_norm: float = 0.0
    penalty: float = 0.0
    shapes: Shapes = field(default_factory=list)
    bias_correction: bool = True

    def __call__(
        self,
        params: list[Array],
        state: Moments,
        grads: list[Array],
        rate: Array | float,
        weight: Array,
    ) -> Outcome:
        """Update by `grads / weight`. Keep the outcome only if its norm is finite."""
        cost = mx.zeros(())
        if self.penalty:
            cost, slopes = penalty(part(params, self.shapes), self.penalty)
            grads = [g + slope * weight for g, slope in zip(grads, join(slopes), strict=True)]
        length, scale = norm_of(grads), 1 / weight
        norm = length * scale
        if self.max_grad_norm:
            scale = mx.minimum(self.max_grad_norm / length, scale)
        updated = advance(params, state, grads, rate, self.adamw, scale, self.bias_correction)
        return Outcome(*updated, norm, cost)


def penalty(params: Sequence[Array], strength: float) -> tuple[Array, list[Array]]:
    """go-mlx's `strength * sum of mean(p^2)`, and its gradient for each parameter."""
    wide = [param.astype(mx.DTYPE_FLOAT32) for param in params]
    cost = mx.stack([mx.square(param).mean() for param in wide]).sum() * strength
    return cost, [param * (2 * strength / param.size) for param in wide]
