"""The one update step: a pure function of arrays, so it can be queued or traced."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pymlxc import core as mx
from pymlxc.common.adamw_config import AdamWConfig
from pymlxc.core import Array
from pymlxc.nn.joined import Shapes, join, part
from pymlxc.nn.optim import Moments, adamw_update, global_norm


class Outcome(NamedTuple):
    """What a step gives. `norm` is taken before clipping, and `penalty` belongs to the loss."""

    params: list[Array]
    state: Moments
    norm: Array
    finite: Array
    penalty: Array


@dataclass(frozen=True)
class Step:
    """The penalty, clipping and AdamW, on the flat float32 runs of parameters with `shapes`."""

    adamw: AdamWConfig
    max_grad_norm: float = 0.0
    penalty: float = 0.0
    shapes: Shapes = field(default_factory=list)

    def __call__(
        self,
        params: list[Array],
        state: Moments,
        grads: list[Array],
        rate: Array | float,
        weight: Array,
    ) -> Outcome:
        """Update by `grads / weight`. If that is not finite, `params` and `state` come back."""
        cost = mx.zeros(())
        if self.penalty:
            cost, slopes = penalty(part(params, self.shapes), self.penalty)
            grads = [g + slope * weight for g, slope in zip(grads, join(slopes), strict=True)]
        length, scale = global_norm(grads), 1 / weight
        norm = length * scale
        if self.max_grad_norm:
            scale = mx.minimum(self.max_grad_norm / length, scale)
        updated, after = adamw_update(params, state, [g * scale for g in grads], rate, self.adamw)
        finite = mx.is_finite(norm)

        def chosen(new: list[Array], old: list[Array]) -> list[Array]:
            return [mx.where(finite, *pair) for pair in zip(new, old, strict=True)]

        after = Moments(state.updates + finite, chosen(after.m, state.m), chosen(after.v, state.v))
        return Outcome(chosen(updated, params), after, norm, finite, cost)


def penalty(params: Sequence[Array], strength: float) -> tuple[Array, list[Array]]:
    """go-mlx's `strength * sum of mean(p^2)`, and its gradient for each parameter."""
    wide = [param.astype(mx.DTYPE_FLOAT32) for param in params]
    cost = mx.stack([mx.square(param).mean() for param in wide]).sum() * strength
    return cost, [param * (2 * strength / param.size) for param in wide]
