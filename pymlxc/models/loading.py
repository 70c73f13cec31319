"""From a folder or a Hub name to a decoder."""

from __future__ import annotations

import os
import warnings
from dataclasses import dataclass

from pymlxc import core as mx
from pymlxc.common.checks import check_count
from pymlxc.common.records import StrPath
from pymlxc.core import DeviceType, DType
from pymlxc.models.adapter import load_adapter
from pymlxc.models.decoder import Decoder
from pymlxc.models.weights import WeightReader, float_dtype
from pymlxc.packs.config import load_config
from pymlxc.packs.hub import resolve_model
from pymlxc.packs.weights import PackWeights


@dataclass
class LoadConfig:
    """How `metal.load_and_init` loads a model."""

    context_len: int = 0  # above 0, generation attends to only the last so many positions
    adapter_path: StrPath = ""
    device: DeviceType | str = ""  # "cpu" or "gpu"; empty for the default device
    dtype: DType | str | None = None  # of activations; weights stay as they are stored


def load_decoder(path: StrPath, cfg: LoadConfig | None = None, bits: int = 0) -> Decoder:
    """Load a model. With `bits`, a quantised model of another width is refused."""
    cfg = cfg or LoadConfig()
    check_count("the context length", cfg.context_len)
    check_count("quantization", bits)
    device = _device(cfg.device)
    dtype = None if cfg.dtype is None else float_dtype("dtype", cfg.dtype)
    root = resolve_model(path).absolute()
    pack = PackWeights(root)  # first, since it can tell that the folder is an adapter
    config = load_config(root)
    if bits and config.quantization and config.quantization.bits != bits:
        raise ValueError(f"{root} is quantised to {config.quantization.bits} bits, not {bits}")
    with mx.using_device(device):
        try:
            decoder = Decoder(root, config, WeightReader(pack, config, dtype), cfg.context_len)
        except ValueError as error:
            raise ValueError(f"{root}: {error}") from None
    decoder.name = os.fspath(path)
    if cfg.adapter_path:
        load_adapter(decoder, cfg.adapter_path)
    return decoder


def _device(name: DeviceType | str) -> DeviceType:
    if not name:
        return mx.default_device()
    if not isinstance(name, str) or name.lower() not in ("cpu", "gpu"):
        raise ValueError(f"device must be 'cpu' or 'gpu', got {name!r}")
    if name.lower() == "gpu" and not mx.gpu_available():
        warnings.warn("no GPU is available, so the model runs on the CPU", stacklevel=4)
        return mx.DEVICE_CPU
    return DeviceType(name.lower())
