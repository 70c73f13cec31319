"""Derivatives: `value_and_grad`, `vjp` and `jvp`. They nest, in any order."""

import operator
from collections.abc import Sequence
from typing import Any

from pymlxc.core.arrays import Array
from pymlxc.core.closure import (
    ArrayFunction,
    array_list,
    checked_callable,
    new_closure,
    outputs_of,
)
from pymlxc.core.dtype import DType
from pymlxc.core.native import ints, lib
from pymlxc.core.trace import Tracing, Transform
from pymlxc.core.unary import copy


class GradFn:
    """A function together with its gradient. Made by `value_and_grad`."""

    def __init__(self, fn: ArrayFunction, argnums: Sequence[int] = ()) -> None:
        self._fn: ArrayFunction | None = checked_callable(fn)
        self._argnums = [operator.index(argnum) for argnum in argnums] or [0]
        self._plans: dict[int, tuple[list[int], list[int]]] = {}

    def apply(self, *inputs: Array) -> tuple[list[Array], list[Array]]:
        """All of the function's outputs, and the first one's gradient for each argnum in order."""
        fn = self._fn
        if fn is None:
            raise ValueError("this GradFn has been freed")
        arguments = array_list(inputs, "the inputs (spread a list with *)")
        if len(arguments) not in self._plans:
            self._plans[len(arguments)] = _plan(self._argnums, len(arguments))
        distinct, order = self._plans[len(arguments)]
        # Only the differentiated inputs pass through MLX, so the others stay plain values.
        primals = [arguments[position] for position in distinct]
        for primal in primals:
            if not primal.dtype.is_floating and primal.dtype is not DType.COMPLEX64:
                raise TypeError(f"cannot differentiate with respect to an array of {primal.dtype}")

        def traced(tracers: list[Array]) -> list[Array]:
            for position, tracer in zip(distinct, tracers, strict=True):
                arguments[position] = tracer
            outputs = outputs_of(fn(arguments))
            if outputs[0].ndim:
                raise ValueError(
                    f"the first output must be a scalar to differentiate, got shape "
                    f"{outputs[0].shape}; reduce it, or use vjp"
                )
            return outputs

        with Tracing(Transform.REVERSE):
            both = lib.mlx_value_and_grad(new_closure(traced), *ints(range(len(primals))))
            values, grads = lib.mlx_closure_value_and_grad_apply(both, primals)
        return values, grads if len(order) == len(grads) else [grads[i].clone() for i in order]

    __call__ = apply

    def free(self) -> None:
        """Let go of the function. Calling this is optional, and safe to repeat."""
        self._fn = None


def _plan(argnums: list[int], count: int) -> tuple[list[int], list[int]]:
    """The distinct inputs that `argnums` names, and each argnum's place among them."""
    for argnum in argnums:
        if not -count <= argnum < count:
            raise IndexError(f"argnum {argnum} is out of range for {count} inputs")
    places: dict[int, int] = {}
    order = [places.setdefault(argnum % count, len(places)) for argnum in argnums]
    return list(places), order


def value_and_grad(fn: ArrayFunction, *argnums: int) -> GradFn:
    """Differentiate `fn`, a function from a list of arrays to a list whose first is a scalar.

    `argnums` names the inputs to differentiate; the default is the first alone, and
    `*range(len(params))` is all of them.
    """
    return GradFn(fn, argnums)


def _check_pairs(arrays: list[Array], partners: list[Array], names: tuple[str, str]) -> None:
    shapes = [[array.shape for array in side] for side in (arrays, partners)]
    if shapes[0] != shapes[1]:
        raise ValueError(f"the {names[1]} have shapes {shapes[1]}, but the {names[0]} {shapes[0]}")


def _apply(
    native: Any, fn: ArrayFunction, primals: list[Array], others: list[Array]
) -> tuple[list[Array], list[Array]]:
    outputs, products = native(new_closure(fn), primals, others)
    return outputs, products


def pull_back(
    fn: ArrayFunction, primals: list[Array], cotangents: list[Array]
) -> tuple[list[Array], list[Array]]:
    """`vjp` as a step of the running gradient: nothing will differentiate its results again."""

    def traced(tracers: list[Array]) -> list[Array]:
        outputs = outputs_of(fn(tracers))
        _check_pairs(outputs, cotangents, ("outputs", "cotangents"))
        # Without the copy, MLX mismatches the cotangents of repeated and stop_gradient outputs.
        return [copy(output) for output in outputs]

    return _apply(lib.mlx_vjp, traced, primals, cotangents)


def vjp(
    fn: ArrayFunction, primals: Sequence[Array], cotangents: Sequence[Array]
) -> tuple[list[Array], list[Array]]:
    """`fn(primals)`, and for each primal the cotangents times the Jacobian (reverse mode)."""
    inputs, seeds = array_list(primals, "primals"), array_list(cotangents, "cotangents")
    with Tracing(Transform.REVERSE):
        return pull_back(checked_callable(fn), inputs, seeds)


def jvp(
    fn: ArrayFunction, primals: Sequence[Array], tangents: Sequence[Array]
) -> tuple[list[Array], list[Array]]:
    """`fn(primals)`, and for each output the Jacobian times the tangents (forward mode)."""
    inputs, seeds = array_list(primals, "primals"), array_list(tangents, "tangents")
    _check_pairs(inputs, seeds, ("primals", "tangents"))
    with Tracing(Transform.FORWARD):
        return _apply(lib.mlx_jvp, checked_callable(fn), inputs, seeds)
