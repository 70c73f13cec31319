"""A GGUF model's tensors, under transformers' names and in its order."""

import warnings
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pymlxc import core as mx
from pymlxc.common.records import errors_about
from pymlxc.core.tensorfile import TensorSpec
from pymlxc.packs.gguf_model import blocks
from pymlxc.packs.gguf_model.architectures import architecture_of
from pymlxc.packs.gguf_model.arrangement import reordered, reshaped, restored
from pymlxc.packs.gguf_model.config import gguf_config, tensor_names
from pymlxc.packs.gguf_model.delta_inputs import open_regrouped
from pymlxc.packs.gguf_model.names import bands

_NOTABLE_BYTES = 1 << 30


class GGUFTensors:
    """As `TensorFile`. A quantised matrix is a weight, scales and biases, as in MLX's packs."""

    def __init__(self, path: Path) -> None:
        self._model, self._config = open_regrouped(path), gguf_config(path)
        self._family = None if self._model.is_bare else architecture_of(self._model).family
        self.fp8: set[str] = set()
        self.specs: dict[str, TensorSpec] = {}
        self._origins: dict[str, tuple[str, list[str]]] = {}  # the file's name, and its parts'
        for name, ours in tensor_names(self._model).items():
            specs, parts = blocks.specs(self._model.tensors[name]), list[str]()
            own = bands(ours) if self._family else [ours]
            for band in own:
                layer = band.removesuffix(".weight")
                names = band, f"{layer}.scales", f"{layer}.biases"
                for part, spec in zip(names, specs, strict=False):
                    self.specs[part] = reshaped(band, spec, len(own)) if self._family else spec
                    parts.append(part)
            self._origins |= dict.fromkeys(parts, (name, parts))
        self._waiting: dict[str, mx.Array] = {}  # the other parts of the last tensor

    def read(self, name: str) -> mx.Array:
        """Read one tensor."""
        if name not in self._waiting:
            stored, parts = self._origins[name]
            with errors_about(stored):
                decoded = blocks.decoded(self._model.tensors[stored])
                experts, count = self.specs[name].shape[0], len(parts) // len(decoded)
                if count > 1:
                    joined = [each.reshape(experts, count, -1) for each in decoded]
                    decoded = [each[:, band] for band in range(count) for each in joined]
                arrays = [self._array(part, decoded.pop(0)) for part in parts]
            self._waiting = dict(zip(parts, arrays, strict=True))
        return self._waiting.pop(name)

    def warn_if_widened(self) -> None:
        """Say so before a model takes far more memory than its file would suggest."""
        widened = [tensor for tensor in self._model.tensors.values() if blocks.is_widened(tensor)]
        if sum(blocks.specs(tensor)[0].num_bytes for tensor in widened) > _NOTABLE_BYTES:
            kinds = ", ".join(sorted({tensor.kind.name for tensor in widened}))
            total = sum(spec.num_bytes for spec in self.specs.values())
            warnings.warn(
                f"MLX holds the {kinds} tensors of {self._model.path} exactly only in float32, so "
                f"its weights take {total / 1e9:.1f} GB; `pymlxc quantize` writes a smaller model",
                stacklevel=5,
            )

    def _array(self, name: str, data: NDArray[np.uint8]) -> mx.Array:
        spec, family = self.specs[name], self._family
        if family:
            data = reordered(name, data.reshape(spec.shape[0], -1), family, self._config)
        array = mx.view(mx.from_numpy(data.reshape(*spec.shape[:-1], -1)), spec.dtype)
        array = restored(name, array, family) if family else array
        mx.eval(array)
        return array
