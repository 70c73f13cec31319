"""The precision in which a run on a CPU multiplies."""

from contextlib import AbstractContextManager, nullcontext

from pymlxc import core as mx
from pymlxc.core.kernels import cpu
from pymlxc.models.decoder import Decoder


def precision_for(setting: str, model: Decoder, resumed: str | None) -> str:
    """What the setting comes to. `resumed` is the precision of the checkpoint, if there is one."""
    if setting == "auto":
        has_choice = model.device == mx.DEVICE_CPU and not model.is_float32
        return resumed or (cpu.fastest_precision() if has_choice else "float32")
    if model.device != mx.DEVICE_CPU:
        raise ValueError(f"precision is for a CPU. On a GPU, load the model with dtype {setting}")
    if setting == "bfloat16" and not cpu.in_use():
        raise ValueError("precision bfloat16 needs the CPU kernels, which are absent or off here")
    return setting


def as_teacher(model: Decoder) -> AbstractContextManager[None]:
    """Within the block, a float32 model keeps its arithmetic in a run of another precision."""
    return mx.cpu_precision("float32") if model.is_float32 else nullcontext()
