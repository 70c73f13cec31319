"""Functions with their own backward pass: `custom_vjp`, and those that recompute."""

import contextvars
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import TypeAlias

from pymlxc.core import device, random, trace
from pymlxc.core.arrays import Array, identity, list_ops
from pymlxc.core.captures import Recording
from pymlxc.core.closure import (
    ArrayFunction,
    array_list,
    checked_callable,
    new_closure,
    outputs_of,
)
from pymlxc.core.creation import zeros_like
from pymlxc.core.elementwise import depends
from pymlxc.core.grad import pull_back
from pymlxc.core.native import lib
from pymlxc.core.trace import Transform

# (primals, cotangents, outputs) -> one gradient for each primal
VjpFunction: TypeAlias = Callable[[list[Array], list[Array], list[Array]], Sequence[Array] | Array]
Transformed: TypeAlias = Callable[[Sequence[Array]], list[Array]]


def _with_backward(
    outputs: list[Array], primals: list[Array], backward: VjpFunction, fn: ArrayFunction | None
) -> list[Array]:
    """Tie `outputs` to `primals` through `backward`. vmap and jvp run `fn` again."""
    computed = [outputs]

    def forward(inputs: list[Array]) -> Sequence[Array] | Array:
        return computed.pop() if computed or fn is None else fn(inputs)

    closures = new_closure(forward), new_closure(backward, lib.new_vjp_closure)
    return list_ops.mlx_closure_apply(lib.mlx_custom_vjp(*closures), primals)


def custom_vjp(fn: ArrayFunction, vjp_fn: VjpFunction) -> Transformed:
    """`fn` with `vjp_fn(primals, cotangents, outputs)` as its reverse-mode gradient.

    `vjp_fn` returns one gradient for each primal, so `fn` must take every traced array as an
    input; capturing one raises. Forward mode differentiates `fn` itself.

    Example:
        >>> straight_through = mlx.custom_vjp(lambda xs: [mlx.round(xs[0])], lambda _, g, __: g)
        >>> mlx.grad(lambda x: straight_through([x])[0])(mlx.array(0.3)).item()
        1.0
    """
    checked_callable(fn)
    if not callable(vjp_fn):
        raise TypeError(f"vjp_fn must be a function, got {type(vjp_fn).__name__}")

    def backward(primals: list[Array], seeds: list[Array], outputs: list[Array]) -> list[Array]:
        grads = array_list(vjp_fn(list(primals), seeds, outputs), "vjp_fn's gradients")
        got, wanted = ([array.shape for array in side] for side in (grads, primals))
        if got != wanted:
            raise ValueError(f"vjp_fn returned shapes {got} for primals of shapes {wanted}")
        return [grad.astype(primal.dtype) for grad, primal in zip(grads, primals, strict=True)]

    def call(inputs: Sequence[Array]) -> list[Array]:
        primals, running = array_list(inputs, "the inputs"), trace.running()
        if Transform.REVERSE not in running:
            return outputs_of(fn(primals))
        if Transform.VMAP in running[running.index(Transform.REVERSE) :]:
            raise NotImplementedError(
                "MLX drops a custom_vjp under vmap, so it cannot be differentiated from outside; "
                "take the gradient inside vmap"
            )
        recording = Recording(fn, primals)
        if any(array.dtype.is_floating for array in recording.traced):
            raise ValueError(
                "a custom_vjp function captured a traced array, whose gradient would be lost; "
                "pass it as an input"
            )
        return _with_backward(recording.outputs, primals, backward, fn)

    return call


def checkpoint(fn: ArrayFunction) -> Transformed:
    """`fn`, with its intermediate arrays recomputed in the backward pass instead of kept.

    Arrays that `fn` captures, such as a LoRA layer's weights, get their gradients too, and random
    draws repeat. Other state that it reads, such as a layer's scale, must not change before the
    backward pass. Under jvp, vmap or a second derivative it just calls `fn`, which saves no memory.

    Args:
        fn: A function from a list of arrays to a list of arrays. The result is called likewise.

    Example:
        >>> block = mlx.checkpoint(lambda inputs: [mlx.square(3 * inputs[0]).sum()])
        >>> _, (dx,) = mlx.value_and_grad(block)(mlx.array([1.0, 2.0]))
        >>> dx.tolist()
        [18.0, 36.0]
    """
    checked_callable(fn)

    def call(inputs: Sequence[Array]) -> list[Array]:
        arguments = array_list(inputs, "the inputs")
        if not (trace.is_differentiating() and trace.is_first_order()):
            return outputs_of(fn(arguments))
        return _tied([_Recomputed(fn, arguments)])

    return call


def checkpoint_in_turn(calls: Iterable[tuple[ArrayFunction, list[Array]]]) -> list[Array]:
    """The outputs of `checkpoint(fn)(inputs)` for each pair, under a first-order gradient.

    The calls run one at a time in both passes. No call's backward pass needs an output of
    another, so a checkpoint around them computes them again only if it has a use for those.
    """
    runs: list[_Recomputed] = []
    for fn, inputs in calls:
        runs.append(_Recomputed(fn, inputs, runs[-1].outputs if runs else []))
    return _tied(runs)


class _Recomputed:
    """One call of a function, which begins after some arrays, and the way to its gradients."""

    def __init__(
        self, fn: ArrayFunction, arguments: list[Array], after: Sequence[Array] = ()
    ) -> None:
        self._context, self._place = contextvars.copy_context(), device.default_device()
        with random.repeatable() as self._repeat_draws:
            self._recording = Recording(fn, depends(arguments, after) if after else arguments)
        self.outputs, self._recording.outputs = self._recording.outputs, []
        self.primals, self._count = [*arguments, *self._recording.traced], len(arguments)
        self.varied = [
            i for i, a in enumerate(self.primals) if a.dtype.is_floating and trace.is_traced(a)
        ]

    def gradients(
        self, given: list[Array], cotangents: list[Array], after: list[Array]
    ) -> dict[int, Array]:
        """Those of the `varied` among the primals, by place."""

        def recompute(tracers: list[Array]) -> list[Array]:
            swapped = dict(zip(self.varied, tracers, strict=True))
            inputs = [swapped.get(i, array) for i, array in enumerate(given)]
            with device.using_device(self._place), self._repeat_draws():
                return self._recording.replay(inputs[: self._count], inputs[self._count :])

        if not self.varied:
            return {}
        # Waiting for the cotangents keeps MLX from recomputing every layer at once.
        waiting = depends([given[i] for i in self.varied], [*cotangents, *after])
        _, grads = self._context.copy().run(pull_back, recompute, waiting, cotangents)
        # Tying the gradients together keeps it from putting off those of the weights.
        return dict(zip(self.varied, depends(grads, []), strict=True))


def _tied(runs: list[_Recomputed]) -> list[Array]:
    """All the runs' outputs, with the backward pass that recomputes each in turn."""
    outputs = [output for run in runs for output in run.outputs]
    if not any(run.varied for run in runs):
        return outputs
    # An array that several runs read is listed once, or MLX would keep each run's gradient of it.
    primals = {identity(primal): primal for run in runs for primal in run.primals}
    names, uses = list(primals), [([*map(identity, run.primals)], len(run.outputs)) for run in runs]
    for run in runs:
        run.primals, run.outputs = [], []  # The closure must not keep activations alive.

    def backward(inputs: list[Array], cotangents: list[Array], _: list[Array]) -> list[Array]:
        given, seeds = dict(zip(names, inputs, strict=True)), iter(cotangents)
        sums: dict[int, Array] = {}
        after: list[Array] = []
        for run, (own, results) in zip(runs, uses, strict=True):
            found = run.gradients([given[n] for n in own], list(islice(seeds, results)), after)
            for name, grad in ((own[place], grad) for place, grad in found.items()):
                sums[name] = sums[name] + grad if name in sums else grad
            after = [sums[own[place]] for place in found]
        return [sums[name] if name in sums else zeros_like(x) for name, x in given.items()]

    return _with_backward(outputs, list(primals.values()), backward, None)
