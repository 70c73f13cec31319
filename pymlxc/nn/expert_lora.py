"""Low-rank adaptation of a stack of experts, each with matrices of its own."""

from typing import Any

from pymlxc import core as mx
from pymlxc.core import Array
from pymlxc.nn.lora import LoRALinear, dropped, kept_share, working_dtype


class LoRAExperts(LoRALinear):
    """On a `SwitchLinear`, with a [experts, rank, in] and b [experts, out, rank]."""

    def apply(self, site: Any, /, *inputs: Any) -> Array:
        x, chosen, sorted = inputs
        dtype = working_dtype(x.dtype)
        a, b = (mx.swapaxes(matrix.astype(dtype), 1, 2) for matrix in (self.a, self.b))
        low = mx.gather_mm(dropped(x.astype(dtype), kept_share(self)), a, None, chosen, sorted)
        update = mx.gather_mm(low * self.scale, b, None, chosen, sorted)
        output: Array = site.base_forward(x, chosen, sorted)
        return (output.astype(dtype) + update).astype(x.dtype)
