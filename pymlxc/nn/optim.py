"""go-mlx's AdamW: an object that keeps its own state."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from pymlxc import core as mx
from pymlxc.common.adamw_config import AdamWConfig
from pymlxc.common.settings import check_settings
from pymlxc.core import Array, trace, trees
from pymlxc.core.closure import array_list
from pymlxc.nn.adamw import Moments, advance, check_gradients, norm_of
from pymlxc.nn.joined import Masters, Shapes, is_narrow, join, part

__all__ = ["AdamW", "AdamWConfig", "AdamWState", "default_adamw_config", "new_adamw"]

USE_PURE_ADAMW = "use adamw_init and adamw_update, whose state is arrays that go in and come out"
_watcher: ContextVar[Callable[[int], object] | None] = ContextVar("watcher", default=None)


@contextmanager
def watching_optimisers(watcher: Callable[[int], object]) -> Iterator[None]:
    """Call `watcher(steps so far)` before any step of an `AdamW` whose state predates the block."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


@dataclasses.dataclass(eq=False)
class AdamWState:
    """The number of steps taken, and both float32 moments of each parameter.

    If any parameter has 16 bits, `master` holds the float32 value of each.
    """

    step: int
    m: list[Array]
    v: list[Array]
    master: list[Array] = dataclasses.field(default_factory=list)


def default_adamw_config() -> AdamWConfig:
    """The default settings."""
    return AdamWConfig()


@dataclasses.dataclass(eq=False)
class AdamW:
    """Adam with decoupled weight decay. Its settings may be changed between steps.

    A step is `p = p * (1 - lr * weight_decay) - lr * m / (sqrt(v) + eps)`, where `m` and `v` are
    the running means of the gradient and of its square, in float32 and corrected for their bias.

    Args:
        lr: The learning rate.
        beta1, beta2: How much of `m` and of `v` each step keeps.
        eps: Keeps the divisor above 0.
        weight_decay: Shrinks the parameters, whatever their gradient.

    Example:
        >>> optimizer = mlx.AdamW(lr=0.1, weight_decay=0.0)
        >>> (w,) = optimizer.step([mlx.array(1.0)], [mlx.array(5.0)])
        >>> round(w.item(), 4)  # the first step moves by the rate, whatever the gradient's size
        0.9
    """

    lr: float = AdamWConfig.learning_rate
    beta1: float = AdamWConfig.beta1
    beta2: float = AdamWConfig.beta2
    eps: float = AdamWConfig.eps
    weight_decay: float = AdamWConfig.weight_decay

    def __post_init__(self) -> None:
        self._config()
        self.reset()

    def reset(self) -> None:
        """Forget the moments, the master values and the step count."""
        self._step = 0
        self._trace, self._watcher = trace.running(), _watcher.get()  # where the state began
        self._masters = Masters([], [])
        self._narrow = False
        self._shapes: Shapes = []
        self._m: list[Array] = []
        self._v: list[Array] = []

    def step(self, parameters: Any, gradients: Any, grad_scale: float | Array = 1.0) -> Any:
        """The updated parameters, each in its own dtype. Moments are matched by position.

        Gradients are multiplied by `grad_scale` first. The results start computing at once, so a
        loop that never reads them does not grow. A 16-bit parameter is updated in a float32 master
        copy, so that small updates add up. Both arguments are lists, or dicts of the same form.
        """
        if trees.is_nested(parameters):
            paired = trees.leaves(trees.tree_map(lambda _, grad: grad, parameters, gradients))
            return trees.rebuilt(
                parameters, self.step(trees.leaves(parameters), paired, grad_scale)
            )
        params, grads = array_list(parameters, "parameters"), array_list(gradients, "gradients")
        config, shapes = self._config(), self._checked_shapes(params, grads)
        self._check_place()
        runs = self._masters.of(params).runs
        state = Moments.of(runs, self._step, self._m, self._v)
        runs, state = advance(runs, state, join(grads), self.lr, config, grad_scale)
        masters, results = Masters.parted(runs, params)
        if not trace.is_tracing():
            mx.eval_async(*results, *state.m, *state.v)
        self._step, self._shapes, self._m, self._v = self._step + 1, shapes, state.m, state.v
        self._masters, self._narrow = masters, any(map(is_narrow, params))
        return results

    def state(self) -> AdamWState:
        """What `load_state` needs to go on exactly from here."""
        groups = [self._m, self._v, self._masters.runs] if self._narrow else [self._m, self._v]
        return AdamWState(self._step, *(part(runs, self._shapes) for runs in groups))

    def load_state(self, state: AdamWState) -> None:
        """Go on from a saved `state`."""
        shapes = [moment.shape for moment in state.m]
        if state.step < 0 or shapes != [moment.shape for moment in state.v]:
            raise ValueError("the optimiser state has a negative step or mismatched moments")
        if state.master and shapes != [master.shape for master in state.master]:
            raise ValueError("the optimiser state's master values do not match its moments")
        self.reset()
        self._step, self._shapes = state.step, shapes
        self._masters, self._narrow = Masters(join(state.master), []), bool(state.master)
        self._m, self._v = join(state.m), join(state.v)

    def _config(self) -> AdamWConfig:
        config = AdamWConfig(self.lr, self.beta1, self.beta2, self.eps, self.weight_decay)
        check_settings(config)
        return config

    def _check_place(self) -> None:
        if trace.has_stand_ins() and self._trace is not trace.running():
            raise RuntimeError(
                "AdamW keeps its state in Python, where a compiled, exported or mapped function "
                f"cannot change it; {USE_PURE_ADAMW}"
            )
        watcher = _watcher.get()
        if watcher is not None and watcher is not self._watcher:
            watcher(self._step)

    def _checked_shapes(self, params: list[Array], grads: list[Array]) -> Shapes:
        check_gradients(params, grads)
        shapes = [param.shape for param in params]
        if self._shapes and shapes != self._shapes:
            raise ValueError(
                "these are not the parameters of the earlier steps; call reset() first"
            )
        return shapes


def global_norm(grads: Sequence[Array]) -> Array:
    """The float32 L2 norm of all the gradients together."""
    return norm_of(join(grads))


def new_adamw(config: float | AdamWConfig | None = None) -> AdamW:
    """An optimiser from a learning rate, a config, or the defaults."""
    if config is None:
        return AdamW()
    if isinstance(config, AdamWConfig):
        return AdamW(*dataclasses.astuple(config))
    return AdamW(config)
