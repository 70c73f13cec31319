"""The fast paths: one table of ops, and a module for each backend with its kernels and choices."""

from pymlxc.core import device
from pymlxc.core.dtype import DType
from pymlxc.core.kernels import (  # noqa: F401
    cpu,
    cpu_step,
    cuda,
    cuda_attention,
    delta_rule,
    gpu,
    metal,
)
from pymlxc.core.kernels.table import Choices, op, suit, training

__all__ = ["choices", "op", "skips_other_rows", "suit", "training"]


def skips_other_rows(dtype: DType, head_dim: int) -> bool:
    """Whether a GPU's attention on joined rows does no work for pairs of tokens from two rows."""
    return cuda_attention.serves(dtype, head_dim)


def choices() -> Choices:
    """Those of the backend that serves the default device."""
    if device.on_cpu():
        return cpu.CHOICES
    return metal.CHOICES if metal.in_use() else cuda.CHOICES if cuda.in_use() else gpu.CHOICES
