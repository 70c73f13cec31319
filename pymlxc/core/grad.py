"""Derivatives: `value_and_grad`, `vjp` and `jvp`. They nest, in any order."""

import inspect
import operator
import threading
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from pymlxc.core import random, trace, trees
from pymlxc.core.arrays import Array, dtypes_among
from pymlxc.core.closure import (
    ArrayFunction,
    array_list,
    checked_callable,
    lasting_closure,
    new_closure,
    outputs_of,
)
from pymlxc.core.creation import ones_like, zeros_like
from pymlxc.core.native import IS_MLX_0_31, Handle, ints, lib
from pymlxc.core.shaping import spread
from pymlxc.core.trace import Transform
from pymlxc.core.unary import copy, stop_gradient

# A function's outputs, and derivatives.
Pair: TypeAlias = tuple[list[Array], list[Array]]


class _Plan(NamedTuple):
    """How a GradFn treats some number of inputs."""

    distinct: list[int]  # the inputs that its argnums name
    order: list[int]  # each argnum's place among them
    transform: Handle  # MLX's value_and_grad of `_call_handed_over`


# A closure for each call would cost a fifth of building a small gradient. So one lasting closure
# calls whichever function this thread has just handed over.
_handed_over = threading.local()


class GradFn:
    """A function together with its gradient. Made by `value_and_grad`."""

    def __init__(self, fn: ArrayFunction, argnums: Sequence[int] = ()) -> None:
        self._fn: ArrayFunction | None = checked_callable(fn)
        self._argnums = [operator.index(argnum) for argnum in argnums] or [0]
        self._plans: dict[int, _Plan] = {}

    def apply(self, *inputs: Array) -> Pair:
        """All of the function's outputs, and the first one's gradient for each argnum in order."""
        fn = self._function()
        arguments = array_list(inputs, "the inputs (spread a list with *)")
        if len(arguments) not in self._plans:
            self._plans[len(arguments)] = _plan(self._argnums, len(arguments))
        distinct, order, transform = self._plans[len(arguments)]
        # Only the differentiated inputs pass through MLX, so the others stay plain values.
        primals = [arguments[position] for position in distinct]
        if exact := [str(dtype) for dtype in dtypes_among(primals) if not dtype.is_inexact]:
            raise TypeError(f"cannot differentiate with respect to an array of {min(exact)}")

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

        values, grads = trace.run(Transform.REVERSE, _apply, transform, traced, _shielded(primals))
        return values, grads if len(order) == len(grads) else [grads[i].clone() for i in order]

    def __call__(self, *inputs: Any, **keywords: Any) -> tuple[Any, Any]:
        """`apply` if given only Arrays, and otherwise the form for trees; see `value_and_grad`."""
        only_arrays = not keywords and all(type(item) is Array for item in inputs)
        if only_arrays and (len(inputs) < 2 or self._takes_one_list):
            return self.apply(*inputs)
        return over_trees(self._function(), self._argnums, inputs, keywords)

    @cached_property
    def _takes_one_list(self) -> bool:
        try:
            inspect.signature(self._function(), follow_wrapped=False).bind([])
        except (TypeError, ValueError) as error:
            return isinstance(error, ValueError)  # which means that there is no signature
        return True

    def _function(self) -> ArrayFunction:
        if self._fn is None:
            raise ValueError("this GradFn has been freed")
        return self._fn

    def free(self) -> None:
        """Let go of the function. Calling this is optional, and safe to repeat."""
        self._fn, self._plans = None, {}


def over_trees(
    fn: Callable[..., Any], argnums: Sequence[int], inputs: Sequence[Any], keywords: dict[str, Any]
) -> tuple[Any, Any]:
    """`fn(*inputs, **keywords)` and the gradient of the chosen input, or a tuple of several."""
    places = [_place(argnum, len(inputs)) for argnum in argnums]
    chosen = {place: inputs[place] for place in places}
    primals = array_list(trees.leaves(chosen), "what is differentiated")
    if not primals:
        raise ValueError("what is differentiated holds no arrays")
    results = []

    def flat(tracers: list[Array]) -> list[Array]:
        traced = trees.rebuilt(chosen, tracers)
        results.append(fn(*(traced.get(i, given) for i, given in enumerate(inputs)), **keywords))
        loss = results[0][0] if isinstance(results[0], list | tuple) and results[0] else results[0]
        if not isinstance(loss, Array):
            raise TypeError(
                "the function must return a scalar Array, or a tuple that begins with one, "
                f"got {type(loss).__name__}"
            )
        return [leaf for leaf in trees.leaves(results[0]) if isinstance(leaf, Array)]

    values, grads = GradFn(flat, range(len(primals))).apply(*primals)
    computed, by_place = iter(values), trees.rebuilt(chosen, grads)
    value = trees.tree_map(lambda x: next(computed) if isinstance(x, Array) else x, results.pop())
    return value, by_place[places[0]] if len(places) == 1 else tuple(map(by_place.get, places))


def _shielded(primals: list[Array]) -> list[Array]:
    """Primals that stay tied to an outer transform.

    MLX looks through a copy that it no longer takes for a tracer, and an inner derivative unmarks
    the tracers that it meets. So it is given another copy to look through.
    """
    return list(map(copy, primals)) if trace.is_tracing() else primals


def _apply(transform: Handle, fn: ArrayFunction, primals: list[Array]) -> Pair:
    outer = getattr(_handed_over, "fn", None)
    try:
        _handed_over.fn = fn
        pair: Pair = lib.mlx_closure_value_and_grad_apply(transform, primals)
        return pair
    finally:
        _handed_over.fn = outer


def _call_handed_over(tracers: list[Array]) -> Sequence[Array] | Array:
    fn: ArrayFunction = _handed_over.fn
    return fn(tracers)


def _place(argnum: int, count: int) -> int:
    if not -count <= operator.index(argnum) < count:
        raise IndexError(f"argnum {argnum} is out of range for {count} inputs")
    return argnum % count


def _plan(argnums: list[int], count: int) -> _Plan:
    places: dict[int, int] = {}
    order = [places.setdefault(_place(argnum, count), len(places)) for argnum in argnums]
    closure = lasting_closure(_call_handed_over)
    return _Plan(list(places), order, lib.mlx_value_and_grad(closure, *ints(range(len(places)))))


def value_and_grad(
    fn: Callable[..., Any], *positions: int | Sequence[int], argnums: int | Sequence[int] = ()
) -> GradFn:
    """Make a function that returns `fn`'s result together with its gradient.

    Called with arrays alone, it follows go-mlx: `fn` gets them as one list and returns a list, and
    the call returns that list and a list of gradients. Called with anything else, such as a dict
    of parameters, or if `fn` needs several arguments, it follows mlx.core: `fn` gets the arguments
    as they were given, and the call returns its result and a gradient in the parameters' form.

    Args:
        fn: The function. Its result, or the first of its results, must be a scalar.
        *positions: The inputs to differentiate. The default is the first alone, and
            `*range(len(params))` is all of them. Each gradient has its input's shape.
        argnums: The same, as mlx.core names it.

    Example:
        >>> x, y = mlx.array([1.0, 2.0]), mlx.array([3.0, 4.0])
        >>> (value,), (dx, dy) = mlx.value_and_grad(lambda a: [(a[0] * a[1]).sum()], 0, 1)(x, y)
        >>> value.item(), dx.tolist(), dy.tolist()
        (11.0, [3.0, 4.0], [1.0, 2.0])
        >>> value, grads = mlx.value_and_grad(lambda p, x: (p["w"] * x).sum())({"w": y}, x)
        >>> grads["w"].tolist()
        [1.0, 2.0]
    """
    return GradFn(fn, [*spread(positions), *spread((argnums,))])


def _check_pairs(arrays: list[Array], partners: list[Array], names: tuple[str, str]) -> None:
    shapes = [[array.shape for array in side] for side in (arrays, partners)]
    if shapes[0] != shapes[1]:
        raise ValueError(f"the {names[1]} have shapes {shapes[1]}, but the {names[0]} {shapes[0]}")


def _ignoring_integers(fn: ArrayFunction) -> ArrayFunction:
    """`fn` with a derivative of zero for its integer and boolean inputs."""
    checked_callable(fn)
    return lambda inputs: fn([a if a.dtype.is_inexact else stop_gradient(a) for a in inputs])


def pull_back(fn: ArrayFunction, primals: list[Array], cotangents: list[Array]) -> Pair:
    """`vjp` as a step of the running gradient: nothing will differentiate its results again."""

    def traced(tracers: list[Array]) -> list[Array]:
        outputs = outputs_of(fn(tracers))
        _check_pairs(outputs, cotangents, ("outputs", "cotangents"))
        # Without the copy, MLX mismatches the cotangents of repeated and stop_gradient outputs.
        return [copy(output) for output in outputs]

    outputs, products = lib.mlx_vjp(new_closure(traced), primals, cotangents)
    return outputs, products


def vjp(fn: ArrayFunction, primals: Sequence[Array], cotangents: Sequence[Array]) -> Pair:
    """`fn(primals)`, and for each primal the cotangents times the Jacobian (reverse mode).

    Args:
        fn: A function from a list of arrays to a list of arrays.
        primals: Its inputs.
        cotangents: One array for each output, in that output's shape.

    Example:
        >>> _, (dx,) = mlx.vjp(lambda a: [a[0] * a[0]], [mlx.array([1.0, 2.0])], [mlx.ones(2)])
        >>> dx.tolist()
        [2.0, 4.0]
    """
    inputs, seeds = array_list(primals, "primals"), array_list(cotangents, "cotangents")
    return trace.run(Transform.REVERSE, pull_back, _ignoring_integers(fn), _shielded(inputs), seeds)


def jvp(fn: ArrayFunction, primals: Sequence[Array], tangents: Sequence[Array]) -> Pair:
    """`fn(primals)`, and for each output the Jacobian times the tangents (forward mode).

    Args:
        fn: A function from a list of arrays to a list of arrays.
        primals: Its inputs.
        tangents: One array for each input, in that input's shape.

    Example:
        >>> _, (dy,) = mlx.jvp(lambda a: [a[0] * a[0]], [mlx.array([1.0, 2.0])], [mlx.ones(2)])
        >>> dy.tolist()
        [2.0, 4.0]
    """
    inputs, seeds = array_list(primals, "primals"), array_list(tangents, "tangents")
    _check_pairs(inputs, seeds, ("primals", "tangents"))
    seeds = [seed.astype(array.dtype) for seed, array in zip(seeds, inputs, strict=True)]
    push = _jvp_by_reversal if IS_MLX_0_31 else _push_forward
    return trace.run(Transform.FORWARD, push, _ignoring_integers(fn), _shielded(inputs), seeds)


def _push_forward(fn: ArrayFunction, primals: list[Array], tangents: list[Array]) -> Pair:
    outputs, products = lib.mlx_jvp(new_closure(fn), primals, tangents)
    return outputs, products


def _jvp_by_reversal(fn: ArrayFunction, primals: list[Array], tangents: list[Array]) -> Pair:
    """A vjp is linear in its cotangents, so its own vjp is the jvp.

    MLX 0.31's forward-mode rules for `where` and other ops read past their lists of tangents.
    """
    with random.repeatable() as repeat_draws:
        outputs = outputs_of(fn(list(primals)))
    if not primals:
        return outputs, list(map(zeros_like, outputs))
    with repeat_draws():
        ones = list(map(ones_like, outputs))  # Any point will do, but some rules take logarithms.
        _, products = pull_back(lambda seeds: pull_back(fn, primals, seeds)[1], ones, tangents)
    return outputs, products
