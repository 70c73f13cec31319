"""Metal's choices. It has no kernel of ours, so they lead to MLX's own fused ones."""

import functools

from pymlxc.core import device, memory
from pymlxc.core.kernels import gpu
from pymlxc.core.kernels.table import Choices


def in_use() -> bool:
    return gpu.in_use() and device.metal_available()


@functools.cache
def _wire_memory() -> None:
    """Keep macOS from paging out the weights, unless the program has set a limit of its own."""
    recommended = device.get_device_info().max_recommended_working_set_size
    if own := memory.set_wired_limit(recommended):
        memory.set_wired_limit(own)


CHOICES: Choices = gpu.CHOICES._replace(
    multiplies_codes=lambda *_: True,  # MLX has a tiled kernel for each direction.
    stack_multiple=1,
    pad_multiple=32,  # Attention needs no plan for each length.
    splits_rows=True,  # The fused backward pass of attention takes no mask.
    prepare=_wire_memory,
)
