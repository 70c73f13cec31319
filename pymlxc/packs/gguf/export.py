"""Export a model as a GGUF file that llama.cpp runs."""

import math
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pymlxc.common.cancel import check_cancel
from pymlxc.common.extras import require
from pymlxc.common.options import choice, configured
from pymlxc.common.progress import progress_bar
from pymlxc.common.records import OMITEMPTY, StrPath
from pymlxc.packs import output
from pymlxc.packs.config import DecoderConfig
from pymlxc.packs.gguf import architecture
from pymlxc.packs.gguf.architecture import gguf_form
from pymlxc.packs.gguf.kquants import encode_q4_k, encode_q6_k
from pymlxc.packs.gguf.tensors import ExportedTensor, exported_tensors
from pymlxc.packs.gguf.vocabulary import write_vocabulary
from pymlxc.packs.gguf_info import GGUFInfo, read_gguf_info
from pymlxc.packs.pack import inspect_model_pack
from pymlxc.packs.pack_types import ModelPack
from pymlxc.packs.source import Floats, SourceModel
from pymlxc.packs.tokenizer import load_tokenizer

GGUF_FILE = "model.gguf"


class GGUFQuantizeFormat(str, Enum):
    """llama.cpp's file types, each with the mix of tensor types that its own quantiser uses."""

    Q8_0 = "q8_0"
    Q4_0 = "q4_0"
    Q4_K_M = "q4_k_m"
    F16 = "f16"


GGUF_QUANTIZE_Q8_0 = GGUFQuantizeFormat.Q8_0
GGUF_QUANTIZE_Q4_0 = GGUFQuantizeFormat.Q4_0
GGUF_QUANTIZE_Q4_K_M = GGUFQuantizeFormat.Q4_K_M
GGUF_QUANTIZE_F16 = GGUFQuantizeFormat.F16

# Biases, routers and convolutions.
_ALWAYS_WIDE = (".bias", "_inp.weight", "_inp_shexp.weight", "conv1d.weight", ".conv.weight")
_OWN_ENCODERS = {"Q4_K": encode_q4_k, "Q6_K": encode_q6_k}
# What llama.cpp writes instead when a row does not divide into a type's blocks.
_FALLBACKS = {"Q4_K": "Q5_0", "Q6_K": "Q8_0", "Q5_0": "F16", "Q4_0": "F16", "Q8_0": "F16"}


@dataclass
class QuantizeGGUFOptions:
    """Which model to export, to which folder, in which format."""

    model_path: StrPath = ""
    output_path: StrPath = ""
    format: GGUFQuantizeFormat | str = field(default=GGUF_QUANTIZE_Q8_0, metadata=OMITEMPTY)
    labels: dict[str, str] = field(default_factory=dict, metadata=OMITEMPTY)


@dataclass
class QuantizeGGUFResult:
    """The exported file. `tensor_types` counts its tensors by type, such as `Q4_K`."""

    output_path: str
    weight_path: str
    requested_format: GGUFQuantizeFormat
    format: GGUFQuantizeFormat
    source_pack: ModelPack
    pack: ModelPack
    info: GGUFInfo
    tensor_count: int
    quantized_tensors: int
    notes: list[str] = field(metadata=OMITEMPTY)
    tensor_types: dict[str, int]


def quantize_model_pack_to_gguf(
    opts: QuantizeGGUFOptions | None = None,
    *,
    cancel: threading.Event | None = None,
    progress: bool = False,
    **keywords: Any,
) -> QuantizeGGUFResult:
    """Write `model.gguf`, with the tokenizer and chat template inside, one tensor at a time.

    Options come as `opts` or as keywords. The source may be dense or MLX-quantised.
    """
    options = configured(QuantizeGGUFOptions, opts, keywords)
    format = choice(GGUFQuantizeFormat, options.format or GGUF_QUANTIZE_Q8_0, "GGUF format")
    gguf = require("gguf", "gguf")
    target = output.check_output(options.output_path, options.model_path)
    source = SourceModel(options.model_path)
    gguf_form(source.pack.architecture)  # refuses the family before its config is read
    architecture.check_exportable(source.config)
    tensors = exported_tensors(source)
    writer, notes = _describe(gguf, source, target.name, format, options.labels)

    wanted = [_wanted_type(tensor, format, source.config) for tensor in tensors]
    plan = [_Planned(gguf, tensor, kind) for tensor, kind in zip(tensors, wanted, strict=True)]
    if fallen := sum(entry.kind.name != kind for entry, kind in zip(plan, wanted, strict=True)):
        notes.append(f"{fallen} tensors whose rows do not divide into blocks use a wider type")
    with output.new_pack(target, source, sum(entry.num_bytes for entry in plan)) as staging:
        _write(writer, staging / GGUF_FILE, plan, cancel, progress)
        output.write_config(staging, source, None, None)
        settings = {"format": format.value}
        output.write_quantize_provenance(staging, source, [GGUF_FILE], settings, options.labels)

    types = Counter(entry.kind.name for entry in plan)
    return QuantizeGGUFResult(
        output_path=str(target),
        weight_path=str(target / GGUF_FILE),
        requested_format=format,
        format=format,
        source_pack=source.pack,
        pack=inspect_model_pack(target),
        info=read_gguf_info(target),
        tensor_count=len(plan),
        quantized_tensors=len(plan) - types["F32"] - types["F16"],
        notes=notes,
        tensor_types=dict(sorted(types.items())),
    )


def _describe(
    gguf: Any, source: SourceModel, name: str, format: GGUFQuantizeFormat, labels: dict[str, str]
) -> tuple[Any, list[str]]:
    """A GGUFWriter that holds all of the metadata, and notes for the user."""
    writer = gguf.GGUFWriter(None, gguf_form(source.config.architecture).architecture)
    writer.add_name(name)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{format.name}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    notes = architecture.write_settings(writer, gguf, source.config)
    notes += write_vocabulary(writer, gguf, load_tokenizer(source.root), source.config.vocab_size)
    for key, value in sorted(labels.items()):
        writer.add_string(f"go_mlx.label.{key}", str(value))
    is_recoded = any(own.mode != "mxfp4" for own in source.quantized.values())
    if is_recoded and format != GGUF_QUANTIZE_F16:
        notes.append("the source is already quantised, so the errors add up")
    return writer, notes


def _wanted_type(tensor: ExportedTensor, format: GGUFQuantizeFormat, config: DecoderConfig) -> str:
    if len(tensor.shape) == 1 or tensor.name.endswith(_ALWAYS_WIDE):
        return "F32"
    if tensor.is_mxfp4:
        return "MXFP4"
    if format in (GGUF_QUANTIZE_F16, GGUF_QUANTIZE_Q8_0):
        return format.name
    if tensor.name == ("token_embd.weight" if config.tie_word_embeddings else "output.weight"):
        return "Q6_K"
    if format == GGUF_QUANTIZE_Q4_0:
        return "Q4_0"
    # The M of q4_k_m: six bits for these two in the outer eighths and in every third layer between.
    first, last = config.num_layers // 8, 7 * config.num_layers // 8
    is_chosen = not first <= tensor.layer < last or (tensor.layer - first) % 3 == 2
    is_sensitive = tensor.name.endswith(
        ("attn_v.weight", "attn_qkv.weight", "ffn_down.weight", "ffn_down_exps.weight")
    )
    return "Q6_K" if is_chosen and is_sensitive else "Q4_K"


class _Planned:
    """A tensor with the type that its rows allow."""

    def __init__(self, gguf: Any, tensor: ExportedTensor, wanted: str) -> None:
        types = gguf.GGMLQuantizationType
        while tensor.shape[-1] % gguf.GGML_QUANT_SIZES[types[wanted]][0]:
            wanted = _FALLBACKS[wanted]
        self.tensor, self.kind = tensor, types[wanted]
        block_values, block_bytes = gguf.GGML_QUANT_SIZES[self.kind]
        self.num_bytes: int = math.prod(tensor.shape) // block_values * block_bytes
        self._encode: Callable[[Floats], Any] = _OWN_ENCODERS.get(wanted) or partial(
            gguf.quants.quantize, qtype=self.kind
        )

    def encoded(self) -> Iterator[bytes]:
        for chunk in self.tensor.chunks():
            output.check_range(self.tensor.name, chunk, float16=self.kind.name != "F32")
            yield self._encode(chunk).tobytes()


def _write(
    writer: Any, path: Path, plan: list[_Planned], cancel: threading.Event | None, progress: bool
) -> None:
    for entry in plan:
        name, shape = entry.tensor.name, entry.tensor.shape
        writer.add_tensor_info(name, shape, np.dtype(np.float32), entry.num_bytes, entry.kind)
    with closing(writer):
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    # The writer's own method wants each tensor whole, and hides the cause of a failed write.
    total = sum(entry.num_bytes for entry in plan)
    with path.open("ab") as stream, progress_bar(total, "exporting", "B", progress) as bar:
        writer.write_padding(stream, stream.tell())
        for entry in plan:
            for block in entry.encoded():
                check_cancel(cancel)
                bar.update(stream.write(block))
            writer.write_padding(stream, entry.num_bytes)
