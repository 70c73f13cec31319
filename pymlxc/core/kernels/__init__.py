"""The fast paths: one table of ops, and a module for each backend with its kernels and choices."""

from pymlxc.core import device
from pymlxc.core.kernels import cpu, cuda, delta_rule, gpu  # noqa: F401
from pymlxc.core.kernels.table import Choices, op, suit, training

__all__ = ["choices", "op", "suit", "training"]


def choices() -> Choices:
    """Those of the backend that serves the default device."""
    return cpu.CHOICES if device.on_cpu() else cuda.CHOICES if cuda.in_use() else gpu.CHOICES
