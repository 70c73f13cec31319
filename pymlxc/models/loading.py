"""From a folder, a GGUF file or a Hub name to a decoder."""

import warnings
from typing import TypeVar

from pymlxc import core as mx
from pymlxc.common.checks import check_count
from pymlxc.common.records import StrPath, errors_about
from pymlxc.core import DeviceType, DType, kernels
from pymlxc.core.dtype import float_dtype
from pymlxc.core.kernels import cuda
from pymlxc.models.decoder import Decoder
from pymlxc.models.weights import WeightReader
from pymlxc.packs.config import load_config
from pymlxc.packs.hub import resolve_model
from pymlxc.packs.references import model_reference
from pymlxc.packs.weights import PackWeights

_Decoder = TypeVar("_Decoder", bound=Decoder)
_SLOW_ON_CUDA = (
    "on the CPU, a CUDA build of pymlxc can be several times slower than a CPU build, which "
    "is what an install without PYMLXC_BACKEND=cuda gives"
)


def load_decoder(
    kind: type[_Decoder],
    path: StrPath,
    context_limit: int = 0,
    device: DeviceType | str = "",
    dtype: DType | str | None = None,
    bits: int = 0,
) -> _Decoder:
    """Load a model. With `bits`, a quantised model of another width is refused."""
    check_count("the context length", context_limit)
    check_count("quantization", bits)
    device = _device(device)
    if device == mx.DEVICE_CPU and cuda.is_the_build() and mx.gpu_available():
        warnings.warn(_SLOW_ON_CUDA, stacklevel=4)
    dtype = None if dtype is None else float_dtype("dtype", dtype)
    root = resolve_model(path).absolute()
    pack = PackWeights(root)  # first, since it can tell that the folder is an adapter
    config = load_config(root)
    if bits and config.quantization and config.quantization.bits != bits:
        raise ValueError(f"{root} is quantised to {config.quantization.bits} bits, not {bits}")
    if pack.gguf:
        pack.gguf.warn_if_widened()
    with mx.using_device(device), errors_about(root):
        kernels.choices().prepare()
        decoder = kind(root, config, WeightReader(pack, config, dtype), context_limit)
    decoder.name = model_reference(root)
    return decoder


def _device(name: DeviceType | str) -> DeviceType:
    if not name:
        return mx.default_device()
    if not isinstance(name, str) or name.lower() not in ("cpu", "gpu"):
        raise ValueError(f"device must be 'cpu' or 'gpu', got {name!r}")
    if name.lower() == "gpu" and not mx.gpu_available():
        warnings.warn("no GPU is available, so the model runs on the CPU", stacklevel=5)
        return mx.DEVICE_CPU
    return DeviceType(name.lower())
