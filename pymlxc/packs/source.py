"""A model opened for fusing, merging, quantising or export, and read as dense float32 rows."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pymlxc import core as mx
from pymlxc.common.records import StrPath
from pymlxc.core.tensorfile import TensorSpec
from pymlxc.packs.config import (
    DecoderConfig,
    QuantizationConfig,
    load_config,
    read_config,
    ties_embeddings,
)
from pymlxc.packs.families import FAMILIES
from pymlxc.packs.hub import resolve_model
from pymlxc.packs.layout import CONFIG_FILE, HEAD, TABLE, canonical_name, is_rotary_table
from pymlxc.packs.model_weights import ModelWeights
from pymlxc.packs.pack import checked, inspect_model_pack
from pymlxc.packs.pack_types import ModelPackIssueCode
from pymlxc.packs.weights import PackWeights

Floats = NDArray[np.float32]
QUANTIZATION_KEYS = ("quantization", "quantization_config")

_HEAD, _EMBEDDING = f"{HEAD}.weight", f"{TABLE}.weight"
# Small enough that a chunk's temporaries stay in the processor's cache.
_CHUNK_VALUES = 1 << 18
# Weights can be worked on without text, and a GGUF file beside them does no harm.
_TOLERATED = (
    ModelPackIssueCode.MISSING_TOKENIZER,
    ModelPackIssueCode.MISSING_CHAT_TEMPLATE,
    ModelPackIssueCode.MIXED_WEIGHT_FORMATS,
)


@dataclass(frozen=True)
class DenseTensor:
    """A tensor held as it is stored, and widened only a few rows at a time."""

    shape: tuple[int, ...]
    parts: list[mx.Array]  # the values, or a quantised layer's codes, scales and any biases
    quantization: QuantizationConfig | None = None

    def chunks(self) -> Iterator[Floats]:
        """Consecutive `[rows, last dimension]` blocks. Tensors of one shape are cut alike."""
        rows, width = math.prod(self.shape[:-1]), math.prod(self.shape[-1:])
        parts = [part.reshape(rows, math.prod(part.shape[-1:])) for part in self.parts]
        step = max(_CHUNK_VALUES // max(width, 1), 1)
        for start in range(0, rows, step):
            values, *factors = (part[start : start + step] for part in parts)
            if (form := self.quantization) is not None:
                # With 16-bit scales, MLX would round the result to 16 bits as well.
                layout = form.group_size, form.bits, mx.DTYPE_FLOAT32, form.mode
                biases = factors[1] if factors[1:] else None
                values = mx.dequantize(values, factors[0], biases, *layout)
            yield np.asarray(values.numpy(), np.float32)

    def whole(self) -> Floats:
        """All of the values at once."""
        return np.concatenate(list(self.chunks())).reshape(self.shape)


class SourceModel:
    """A validated model. In `specs`, a quantised layer is one floating `.weight`."""

    def __init__(self, name_or_path: StrPath, stacks: bool = True) -> None:
        self.root = Path(os.path.abspath(resolve_model(name_or_path)))  # a folder or a GGUF file
        if self.root.is_file():
            load_config(self.root)  # says why the file does not load, where its pack would not
        self.pack = checked(inspect_model_pack(self.root), _TOLERATED)
        self.family, self.raw_config = FAMILIES[self.pack.architecture], read_config(self.root)
        self.multimodal = self.family.is_nested(self.raw_config)
        self.quantized: dict[str, QuantizationConfig] = {}
        sections = (self.raw_config, self.raw_config.get("text_config") or {})
        declared = any(section.get(key) for section in sections for key in QUANTIZATION_KEYS)
        # Reading the config also refuses GPTQ and other schemes that we cannot decode.
        self.quantization = self._stated.quantization if declared else None
        self.weights = ModelWeights(PackWeights(self.root), self.family, self.raw_config, stacks)
        self.specs = dict(self.weights.specs)
        for name in self.weights.specs:
            if name.endswith(".scales"):
                self._join_quantized(name.removesuffix(".scales"))
        self.stored_names = {canonical_name(name): name for name in self.specs}

    @cached_property
    def config(self) -> DecoderConfig:
        """The parsed config, untied if the head is its own. Dense weights alone do not need it."""
        return (
            replace(self._stated, tie_word_embeddings=False) if self.has_own_head else self._stated
        )

    @cached_property
    def has_own_head(self) -> bool:
        """Whether the config ties the head to the embedding, and yet another head is stored.

        A fine-tune can leave that behind. The decoder and transformers use the stored head.
        """
        if not self._stores_tied_head():
            return False
        head, table = (self.load(self.stored_names[name]) for name in (_HEAD, _EMBEDDING))
        if head.shape != table.shape:
            return True
        return not all(map(np.array_equal, head.chunks(), table.chunks()))

    @property
    def head_name(self) -> str:
        """The name that a head of its own would be stored under."""
        is_nested = self.stored_names[_EMBEDDING].startswith("language_model.")
        return f"language_model.{_HEAD}" if is_nested else _HEAD

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Each tensor's dense shape, by canonical name."""
        return {name: tuple(self.specs[stored].shape) for name, stored in self.stored_names.items()}

    def needed_shapes(self) -> dict[str, tuple[int, ...]]:
        """As `shapes`, without rotary tables or a tied head that only repeats the embedding."""
        shapes = {name: shape for name, shape in self.shapes().items() if not is_rotary_table(name)}
        if self._stores_tied_head() and not self.has_own_head:
            del shapes[_HEAD]
        return shapes

    def layer_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the `.weight` tensors, by the layer keys that adapters use."""
        shapes = self.shapes().items()
        return {n.removesuffix(".weight"): shape for n, shape in shapes if n.endswith(".weight")}

    def read(self, stored: str) -> mx.Array:
        """Read a tensor as it is stored."""
        # Freed buffers of sizes that never recur would otherwise pile up in MLX's cache.
        mx.clear_cache()
        return self.weights.read(stored)

    def load(self, name: str) -> DenseTensor:
        """Read the tensor `name` of `specs`."""
        stored = quantized_parts(name, self.quantized[name]) if name in self.quantized else [name]
        parts = [self.read(part) for part in stored]
        return DenseTensor(tuple(self.specs[name].shape), parts, self.quantized.get(name))

    @cached_property
    def _stated(self) -> DecoderConfig:
        return load_config(self.root)

    def _stores_tied_head(self) -> bool:
        stores_both = {_HEAD, _EMBEDDING} <= self.stored_names.keys()
        return stores_both and ties_embeddings(self.raw_config, self.family)

    def _join_quantized(self, layer: str) -> None:
        settings = self._stated.quantization_for(layer)
        names = quantized_parts(f"{layer}.weight", settings) if settings else []
        if settings is None or not all(name in self.specs for name in names):
            raise ValueError(
                f"{layer} in {self.root} has scales, but it lacks its weight, its biases "
                f"or a quantization entry in {CONFIG_FILE}"
            )
        codes, (scales, *_) = self.specs[names[0]], [self.specs.pop(name) for name in names[1:]]
        width = math.prod(scales.shape[-1:]) * settings.group_size
        dtype = scales.dtype if scales.dtype.is_floating else mx.DTYPE_BFLOAT16
        dense = TensorSpec(dtype, (*scales.shape[:-1], width))
        if codes != quantized_specs(names[0], dense, settings)[names[0]]:
            raise ValueError(
                f"{layer} in {self.root} does not hold {settings.bits}-bit groups of "
                f"{settings.group_size}, as {CONFIG_FILE} says it does"
            )
        self.specs[names[0]], self.quantized[names[0]] = dense, settings


def quantized_parts(weight: str, settings: QuantizationConfig) -> list[str]:
    """The names of the codes, scales and any biases that stand for `<layer>.weight`."""
    layer = weight.removesuffix(".weight")
    return [weight, f"{layer}.scales", *[f"{layer}.biases"] * (settings.mode == "affine")]


def quantized_specs(
    weight: str, dense: TensorSpec, settings: QuantizationConfig
) -> dict[str, TensorSpec]:
    """The tensors that store `dense` in one of MLX's formats."""
    *leading, width = dense.shape
    codes = TensorSpec(mx.DTYPE_UINT32, (*leading, width * settings.bits // 32))
    dtype = dense.dtype if settings.mode == "affine" else mx.DTYPE_UINT8
    factors = TensorSpec(dtype, (*leading, width // settings.group_size))
    return dict(zip(quantized_parts(weight, settings), (codes, factors, factors), strict=False))
