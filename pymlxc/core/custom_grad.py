"""Functions with their own backward pass: `custom_vjp` and `checkpoint`."""

import contextvars
from collections.abc import Callable, Sequence
from typing import TypeAlias

from pymlxc.core import device, random, trace
from pymlxc.core.arrays import Array, list_ops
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
        return _checkpointed(fn, arguments)

    return call


def _checkpointed(fn: ArrayFunction, arguments: list[Array]) -> list[Array]:
    context, place = contextvars.copy_context(), device.default_device()
    with random.repeatable() as repeat_draws:
        recording = Recording(fn, arguments)
    outputs, recording.outputs = recording.outputs, []
    primals = [*arguments, *recording.traced]
    varied = [i for i, a in enumerate(primals) if a.dtype.is_floating and trace.is_traced(a)]
    if not varied:
        return outputs
    count = len(arguments)

    def backward(given: list[Array], cotangents: list[Array], _: list[Array]) -> list[Array]:
        def recompute(tracers: list[Array]) -> list[Array]:
            swapped = dict(zip(varied, tracers, strict=True))
            inputs = [swapped.get(i, array) for i, array in enumerate(given)]
            with device.using_device(place), repeat_draws():
                return recording.replay(inputs[:count], inputs[count:])

        # Waiting for the cotangents keeps MLX from recomputing every layer at once.
        waiting = depends([given[i] for i in varied], cotangents)
        _, grads = context.copy().run(pull_back, recompute, waiting, cotangents)
        # Tying the gradients together keeps it from putting off those of the weights.
        found = dict(zip(varied, depends(grads, []), strict=True))
        return [found[i] if i in found else zeros_like(array) for i, array in enumerate(given)]

    return _with_backward(outputs, primals, backward, None)
