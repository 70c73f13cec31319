"""MLX's collectives over its ring, MPI and NCCL back ends.

Each is lazy, and every rank must evaluate the same ones in the same order. Without a `group` they
use the one that `init` returned last.
"""

import operator
import os
from collections.abc import Callable, Sequence

from pymlxc.core import device
from pymlxc.core.arrays import Array, ops
from pymlxc.core.dtype import DType, code
from pymlxc.core.native import Handle, ints, lib
from pymlxc.core.shaping import checked_shape

BACKENDS = ("any", "ring", "mpi", "nccl", "jaccl")


class Group:
    """The processes of one launch. Made by `init`."""

    def __init__(self, handle: Handle, place: device.DeviceType) -> None:
        self._handle, self._device = handle, place

    def rank(self) -> int:
        """This process's number, from 0."""
        return int(lib.mlx_distributed_group_rank(self._handle))

    def size(self) -> int:
        """How many processes there are."""
        return int(lib.mlx_distributed_group_size(self._handle))

    def split(self, color: int, key: int = -1) -> "Group":
        """The group of the ranks that give the same `color`, ordered by `key`. Not for the ring."""
        return Group(lib.mlx_distributed_group_split(self._handle, color, key), self._device)


_joined: Group | None = None


def _backend(name: str) -> bytes:
    if name not in BACKENDS:
        raise ValueError(f"the back end must be one of {', '.join(BACKENDS)}, got {name!r}")
    return name.encode()


def is_available(backend: str = "any") -> bool:
    """Whether this MLX was built with the back end."""
    return bool(lib.mlx_distributed_is_available(_backend(backend)))


def init(strict: bool = False, backend: str = "any") -> Group:
    """Join the launch that the environment describes.

    If there is none, the group is this process alone, or with `strict`, this raises.
    """
    global _joined
    # Only NCCL communicates from the GPU's stream.
    is_nccl = backend == "nccl" or (backend == "any" and "NCCL_HOST_IP" in os.environ)
    place = device.DEVICE_GPU if is_nccl else device.DEVICE_CPU
    _joined = Group(lib.join_group(strict, _backend(backend)), place)
    return _joined


def _chosen(group: Group | None) -> Group:
    if group is not None and not isinstance(group, Group):
        raise TypeError(f"expected a Group, got {type(group).__name__}")
    return group or _joined or init()


def _within(group: Group | None, function: Callable[..., Array], *arguments: object) -> Array:
    group = _chosen(group)
    with device.using_device(group._device):
        return function(*arguments, group._handle)


def _peer(rank: int, group: Group | None) -> int:
    """MLX would find a bad one only on its worker thread."""
    group = _chosen(group)
    if operator.index(rank) == group.rank() or not 0 <= rank < group.size():
        raise ValueError(f"rank {rank} is not another process of this group of {group.size()}")
    return rank


def all_sum(x: Array, *, group: Group | None = None) -> Array:
    """The sum of every rank's `x`."""
    return _within(group, ops.mlx_distributed_all_sum, x)


def all_max(x: Array, *, group: Group | None = None) -> Array:
    """The largest of every rank's `x`, element by element."""
    return _within(group, ops.mlx_distributed_all_max, x)


def all_min(x: Array, *, group: Group | None = None) -> Array:
    """The smallest of every rank's `x`, element by element."""
    return _within(group, ops.mlx_distributed_all_min, x)


def all_gather(x: Array, *, group: Group | None = None) -> Array:
    """Every rank's `x`, joined along the first axis."""
    return _within(group, ops.mlx_distributed_all_gather, x)


def sum_scatter(x: Array, *, group: Group | None = None) -> Array:
    """This rank's share of the first axis of `all_sum(x)`. The ring lacks it."""
    return _within(group, ops.mlx_distributed_sum_scatter, x)


def send(x: Array, dst: int, *, group: Group | None = None) -> Array:
    """`x`, which goes to rank `dst` when this result is evaluated."""
    return _within(group, ops.mlx_distributed_send, x, _peer(dst, group))


def recv(shape: Sequence[int], dtype: DType, src: int, *, group: Group | None = None) -> Array:
    """The array that rank `src` sends."""
    described = *ints(checked_shape(shape)), code(dtype)
    return _within(group, ops.mlx_distributed_recv, *described, _peer(src, group))


def recv_like(x: Array, src: int, *, group: Group | None = None) -> Array:
    """`recv` with the shape and dtype of `x`."""
    return _within(group, ops.mlx_distributed_recv_like, x, _peer(src, group))
