"""`grad`, as mlx.core has it."""

from collections.abc import Callable, Sequence
from typing import Any

from pymlxc.core.closure import checked_callable
from pymlxc.core.grad import over_trees
from pymlxc.core.shaping import spread


def grad(fun: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """A function that takes `fun`'s arguments, and returns the gradient of its scalar result.

    The argument that `argnums` names is an array, or dicts and lists of them, and its gradient has
    the same form. Several argnums give a tuple.
    """
    checked_callable(fun)
    return lambda *inputs, **keywords: over_trees(fun, spread((argnums,)), inputs, keywords)[1]
