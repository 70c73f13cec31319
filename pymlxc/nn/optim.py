"""AdamW (Loshchilov and Hutter, 2019) with bias correction, as in go-mlx and PyTorch."""

import dataclasses
import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from pymlxc import core as mx
from pymlxc.common.adamw_config import AdamWConfig
from pymlxc.common.settings import check_settings
from pymlxc.core import Array, trace
from pymlxc.core.closure import array_list
from pymlxc.nn.joined import Joiner, Shapes, join, part

__all__ = ["AdamW", "AdamWConfig", "AdamWState", "default_adamw_config", "new_adamw"]


@dataclasses.dataclass(eq=False)
class AdamWState:
    """The number of steps taken, and both float32 moments of each parameter."""

    step: int
    m: list[Array]
    v: list[Array]


class Moments(NamedTuple):
    """AdamW's state as plain values: its count of updates, and both float32 moments."""

    updates: Array | int  # an array, where the update is to be traced
    m: list[Array]
    v: list[Array]

    @classmethod
    def of(
        cls, params: list[Array], updates: int = 0, m: Sequence[Array] = (), v: Sequence[Array] = ()
    ) -> "Moments":
        """The state of float32 `params`, with zeros for moments that are not given."""
        return cls(updates, *(list(each or map(mx.zeros_like, params)) for each in (m, v)))


def adamw_update(
    params: list[Array],
    state: Moments,
    grads: list[Array],
    rate: Array | float,
    config: AdamWConfig,
) -> tuple[list[Array], Moments]:
    """One update of float32 arrays at `rate`, as a pure function."""
    new = Moments(state.updates + 1, [], [])
    mean_bias, square_bias = (_bias(beta, new.updates) for beta in (config.beta1, config.beta2))
    updated, pace, kept = [], rate / mean_bias, 1 - rate * config.weight_decay
    for p, g, m, v in zip(params, grads, state.m, state.v, strict=True):
        new.m.append(m * config.beta1 + g * (1 - config.beta1))
        new.v.append(v * config.beta2 + mx.square(g) * (1 - config.beta2))
        spread = mx.sqrt(new.v[-1] / square_bias) + config.eps
        updated.append(p * kept - new.m[-1] * pace / spread)
    return updated, new


def _bias(beta: float, updates: Array | int) -> Array | float:
    """`1 - beta^updates`; for an array, in a form that float32 holds to its last digits."""
    if isinstance(updates, Array):
        return -mx.expm1(updates * (math.log(beta) if beta else -math.inf))
    return 1 - beta**updates


def default_adamw_config() -> AdamWConfig:
    """The default settings."""
    return AdamWConfig()


@dataclasses.dataclass(eq=False)
class AdamW:
    """The optimiser. Its settings may be changed between steps."""

    lr: float = AdamWConfig.learning_rate
    beta1: float = AdamWConfig.beta1
    beta2: float = AdamWConfig.beta2
    eps: float = AdamWConfig.eps
    weight_decay: float = AdamWConfig.weight_decay

    def __post_init__(self) -> None:
        self._config()
        self.reset()

    def reset(self) -> None:
        """Forget the moments and the step count."""
        self._step = 0
        self._joiner = Joiner()
        self._shapes: Shapes = []
        self._m: list[Array] = []
        self._v: list[Array] = []

    def step(
        self,
        parameters: Sequence[Array],
        gradients: Sequence[Array],
        grad_scale: float | Array = 1.0,
    ) -> list[Array]:
        """The updated parameters, each in its own dtype. Moments are matched by position.

        Gradients are multiplied by `grad_scale` first. The results start computing at once, so a
        loop that never reads them does not grow.
        """
        params, grads = array_list(parameters, "parameters"), array_list(gradients, "gradients")
        config, shapes = self._config(), self._checked_shapes(params, grads)
        if trace.is_tracing() and trace.running()[0] is not trace.Transform.REVERSE:
            warnings.warn(
                f"AdamW keeps its state in Python, so under {trace.running()[0].value} its moments "
                "and step count never change; call step outside that function",
                RuntimeWarning,
                stacklevel=2,
            )
        runs, slopes = self._joiner.join(params), join(grads)
        if not (isinstance(grad_scale, float) and grad_scale == 1):
            slopes = [slope * grad_scale for slope in slopes]
        state = Moments.of(runs, self._step, self._m, self._v)
        runs, state = adamw_update(runs, state, slopes, self.lr, config)
        results = self._joiner.part(runs, params)
        if not trace.is_tracing():
            mx.eval_async(*results, *state.m, *state.v)
        self._step, self._shapes, self._m, self._v = self._step + 1, shapes, state.m, state.v
        return results

    def state(self) -> AdamWState:
        """What `load_state` needs to go on exactly from here."""
        return AdamWState(
            self._step, *(part(moments, self._shapes) for moments in (self._m, self._v))
        )

    def load_state(self, state: AdamWState) -> None:
        """Go on from a saved `state`."""
        shapes = [moment.shape for moment in state.m]
        if state.step < 0 or shapes != [moment.shape for moment in state.v]:
            raise ValueError("the optimiser state has a negative step or mismatched moments")
        self._step, self._shapes = state.step, shapes
        self._m, self._v = join(state.m), join(state.v)

    def _config(self) -> AdamWConfig:
        config = AdamWConfig(self.lr, self.beta1, self.beta2, self.eps, self.weight_decay)
        check_settings(config)
        return config

    def _checked_shapes(self, params: list[Array], grads: list[Array]) -> Shapes:
        if len(grads) != len(params):
            raise ValueError(
                f"got {len(grads)} gradients for {len(params)} parameters; to get them all, "
                "use value_and_grad(fn, *range(len(params)))"
            )
        shapes = [param.shape for param in params]
        for index, (param, grad) in enumerate(zip(params, grads, strict=True)):
            if grad.shape != shapes[index] or not param.dtype.is_floating:
                raise ValueError(
                    f"parameter {index} ({param.dtype} {param.shape}) must be floating and have "
                    f"its gradient's shape, {grad.shape}"
                )
        if self._shapes and shapes != self._shapes:
            raise ValueError(
                "these are not the parameters of the earlier steps; call reset() first"
            )
        return shapes


def global_norm(grads: Sequence[Array]) -> Array:
    """The float32 L2 norm of all the gradients together."""
    return mx.sqrt(sum((mx.sum(mx.square(run)) for run in join(grads)), mx.zeros(())))


def new_adamw(config: float | AdamWConfig | None = None) -> AdamW:
    """An optimiser from a learning rate, a config, or the defaults."""
    if config is None:
        return AdamW()
    if isinstance(config, AdamWConfig):
        return AdamW(*dataclasses.astuple(config))
    return AdamW(config)
