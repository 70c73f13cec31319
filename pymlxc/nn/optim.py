"""AdamW (Loshchilov and Hutter, 2019) with bias correction, as in go-mlx and PyTorch."""

import dataclasses
import math
import numbers
from collections.abc import Sequence

from pymlxc import core as mx
from pymlxc.core import Array, trace
from pymlxc.core.closure import array_list
from pymlxc.nn.joined import Joiner, Shapes, join, part


@dataclasses.dataclass
class AdamWConfig:
    """AdamW's settings. Unlike in Go, 0 means 0."""

    learning_rate: float = 1e-5
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 0.01


@dataclasses.dataclass(eq=False)
class AdamWState:
    """The number of steps taken, and both float32 moments of each parameter."""

    step: int
    m: list[Array]
    v: list[Array]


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
        self._check_settings()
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
        self._check_settings()
        shapes = self._checked_shapes(params, grads)
        step, flat_params = self._step + 1, self._joiner.join(params)
        old_m, old_v = (
            moments or list(map(mx.zeros_like, flat_params)) for moments in self._both()
        )
        new_m, new_v, updated = [], [], []
        for p, g, m, v in zip(flat_params, join(grads), old_m, old_v, strict=True):
            g = g if isinstance(grad_scale, float) and grad_scale == 1 else g * grad_scale
            new_m.append(m * self.beta1 + g * (1 - self.beta1))
            new_v.append(v * self.beta2 + mx.square(g) * (1 - self.beta2))
            spread = mx.sqrt(new_v[-1] / (1 - self.beta2**step)) + self.eps
            move = new_m[-1] * (self.lr / (1 - self.beta1**step)) / spread
            updated.append(p * (1 - self.lr * self.weight_decay) - move)
        results = self._joiner.part(updated, params)
        if not trace.is_tracing():
            mx.eval_async(*results, *new_m, *new_v)
        self._step, self._shapes, self._m, self._v = step, shapes, new_m, new_v
        return results

    def state(self) -> AdamWState:
        """What `load_state` needs to go on exactly from here."""
        return AdamWState(self._step, *(part(moments, self._shapes) for moments in self._both()))

    def load_state(self, state: AdamWState) -> None:
        """Go on from a saved `state`."""
        shapes = [moment.shape for moment in state.m]
        if state.step < 0 or shapes != [moment.shape for moment in state.v]:
            raise ValueError("the optimiser state has a negative step or mismatched moments")
        self._step, self._shapes = state.step, shapes
        self._m, self._v = join(state.m), join(state.v)

    def _both(self) -> tuple[list[Array], list[Array]]:
        return self._m, self._v

    def _check_settings(self) -> None:
        for name in ("lr", "beta1", "beta2", "eps", "weight_decay"):
            value = getattr(self, name)
            limit = 1 if name.startswith("beta") else math.inf
            if not isinstance(value, numbers.Real):
                raise TypeError(f"AdamW's {name} must be a number, got {type(value).__name__}")
            if not 0 <= float(value) < limit:
                raise ValueError(f"AdamW's {name} must be from 0 to below {limit}, got {value}")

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
