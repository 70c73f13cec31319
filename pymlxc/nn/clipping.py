"""Gradient clipping for hand-written loops."""

from typing import Any

from pymlxc import core as mx
from pymlxc.core import Array, trees
from pymlxc.core.closure import array_list
from pymlxc.nn.optim import global_norm


def clip_grad_norm(grads: Any, max_norm: float) -> tuple[Any, Array]:
    """The gradients scaled down to a joint L2 norm of at most `max_norm`, and their norm before.

    `grads` is an array, or dicts and lists of them. Each keeps its dtype.

    Example:
        >>> clipped, norm = mlx.clip_grad_norm({"w": mlx.array([3.0, 4.0])}, 2.5)
        >>> clipped["w"].tolist(), norm.item()
        ([1.5, 2.0], 5.0)
    """
    if not max_norm > 0:
        raise ValueError(f"max_norm must be positive, got {max_norm}")
    arrays = array_list(trees.leaves(grads), "the gradients")
    for a in arrays:
        if not a.dtype.is_inexact:
            raise TypeError(f"a gradient of {a.dtype} cannot be scaled")
    norm = global_norm([mx.abs(a) if a.dtype is mx.DTYPE_COMPLEX64 else a for a in arrays])
    scale = mx.minimum(max_norm / norm, 1.0)
    return trees.rebuilt(grads, [(a * scale).astype(a.dtype) for a in arrays]), norm
