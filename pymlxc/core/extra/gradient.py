"""`grad`, as mlx.core has it."""

from collections.abc import Callable, Sequence
from typing import Any

from pymlxc.core.closure import checked_callable
from pymlxc.core.grad import over_trees
from pymlxc.core.shaping import spread


def grad(fun: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """A function that takes `fun`'s arguments, and returns the gradient of its scalar result.

    Args:
        fun: Returns a scalar array.
        argnums: The place of the argument to differentiate: an array, or dicts and lists of them.
            Its gradient has the same form. Several places give a tuple of gradients.

    Example:
        >>> slope = mlx.grad(lambda params, x: mlx.sum(params["w"] * x))
        >>> slope({"w": mlx.ones(2)}, mlx.array([3.0, 4.0]))["w"].tolist()
        [3.0, 4.0]
    """
    checked_callable(fun)
    return lambda *inputs, **keywords: over_trees(fun, spread((argnums,)), inputs, keywords)[1]
