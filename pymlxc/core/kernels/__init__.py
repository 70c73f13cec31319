"""The fast paths: one table of ops, and a module for each backend with its kernels and choices."""

from pymlxc.core import device
from pymlxc.core.kernels import cpu, cpu_step, cuda, delta_rule, gpu, metal  # noqa: F401
from pymlxc.core.kernels.table import Choices, op, suit, training

__all__ = ["choices", "op", "suit", "training"]


def choices() -> Choices:
    """Those of the backend that serves the default device."""
    if device.on_cpu():
        return cpu.CHOICES
    return metal.CHOICES if metal.in_use() else cuda.CHOICES if cuda.in_use() else gpu.CHOICES
