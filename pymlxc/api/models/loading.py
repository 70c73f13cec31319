"""metal's `LoadConfig`, to which the other two packages' are reduced."""

from dataclasses import dataclass

from pymlxc.api.models.adapter import AdaptableDecoder, load_adapter
from pymlxc.common.records import StrPath
from pymlxc.core import DeviceType, DType
from pymlxc.models.loading import load_decoder


@dataclass
class LoadConfig:
    """How `metal.load_and_init` loads a model."""

    context_len: int = 0  # above 0, generation attends to only the last so many positions
    adapter_path: StrPath = ""
    device: DeviceType | str = ""  # "cpu" or "gpu"; empty for the default device
    dtype: DType | str | None = None  # of activations; weights stay as they are stored


def load_internal(path: StrPath, cfg: LoadConfig | None = None, bits: int = 0) -> AdaptableDecoder:
    """Load a model with its adapter. With `bits`, a quantised one of another width is refused."""
    cfg = cfg or LoadConfig()
    decoder = load_decoder(AdaptableDecoder, path, cfg.context_len, cfg.device, cfg.dtype, bits)
    if cfg.adapter_path:
        load_adapter(decoder, cfg.adapter_path)
    return decoder
