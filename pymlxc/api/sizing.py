"""Whether a run can fit, from its model's headers."""

from typing import Any

from pymlxc import core as mx
from pymlxc.api.config import RunConfig
from pymlxc.common.checks import check_type
from pymlxc.common.records import StrPath
from pymlxc.core import DeviceType
from pymlxc.train.loop.sizing.weights import check_weights_fit


def check_model_fits(
    model_path: StrPath,
    cfg: Any = None,
    *,
    teacher_path: StrPath = "",
    device: DeviceType | str = "",
) -> int:
    """Raise `MemoryError` if a model is too large to train here, without loading it.

    It reads only the files' headers, and returns the bytes that the run holds before any batch.

    Args:
        model_path: A folder, a GGUF file, or a Hugging Face name, which is downloaded once.
        cfg: Any method's config, such as an `SFTConfig`, for its `memory_limit` and what it trains.
        teacher_path: A second model that will be in memory too.
        device: "cpu" or "gpu"; by default the GPU if there is one.

    Example:
        >>> config = mlx.SFTConfig(memory_limit="8GB")
        >>> mlx.check_model_fits("HuggingFaceTB/SmolLM2-135M-Instruct", config) < 8e9
        True
        >>> model = mlx.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    """
    cfg = cfg or RunConfig()
    check_type("cfg", cfg, RunConfig, "give the config of a run, such as SFTConfig")
    cfg.check()
    # Loading says that there is no GPU, and takes the CPU.
    is_absent = device == mx.DEVICE_GPU and not mx.gpu_available()
    with mx.using_device(mx.default_device() if is_absent or not device else device):
        lora = cfg.lora
        is_whole = lora.method == "full" and not (lora.layers or lora.freeze)
        return check_weights_fit(model_path, teacher_path, is_whole, cfg.memory_limit)
