"""MLX's collectives over its ring, MPI and NCCL back ends."""

import os

from pymlxc.core import device
from pymlxc.core.arrays import Array, ops
from pymlxc.core.native import lib

BACKENDS = ("any", "ring", "mpi", "nccl", "jaccl")


class Group:
    """The processes of one launch. Made by `init`."""

    def __init__(self, backend: str) -> None:
        if backend not in BACKENDS:
            raise ValueError(f"the back end must be one of {', '.join(BACKENDS)}, got {backend!r}")
        self._handle = lib.join_group(backend.encode())
        self.rank: int = lib.mlx_distributed_group_rank(self._handle)
        self.size: int = lib.mlx_distributed_group_size(self._handle)
        # Only NCCL communicates from the GPU's stream.
        is_nccl = backend == "nccl" or (backend == "any" and "NCCL_HOST_IP" in os.environ)
        self._device = device.DEVICE_GPU if is_nccl else device.DEVICE_CPU

    def all_sum(self, x: Array) -> Array:
        """The sum of every rank's `x`. All ranks must evaluate it."""
        with device.using_device(self._device):
            return ops.mlx_distributed_all_sum(x, self._handle)


def init(backend: str = "any") -> Group:
    """Join the launch that the environment describes. Raises if there is none."""
    return Group(backend)
