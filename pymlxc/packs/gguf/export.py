"""Export a model as a GGUF file that llama.cpp runs."""

import json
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
from pymlxc.packs import lineage, output
from pymlxc.packs.adapted import Adaptation, AdaptedModel, Rounding
from pymlxc.packs.adapters.files import LoRAAdapterInfo
from pymlxc.packs.base_model import adapter_base
from pymlxc.packs.config import DecoderConfig
from pymlxc.packs.gguf import architecture
from pymlxc.packs.gguf.architecture import gguf_form
from pymlxc.packs.gguf.kquants import encode_q4_k, encode_q6_k
from pymlxc.packs.gguf.modelfile import modelfile_for, write_modelfile
from pymlxc.packs.gguf.tensors import ExportedTensor, exported_tensors
from pymlxc.packs.gguf.vocabulary import write_vocabulary
from pymlxc.packs.gguf_info import GGUFInfo, read_gguf_info
from pymlxc.packs.layout import TABLES
from pymlxc.packs.pack import inspect_model_pack
from pymlxc.packs.pack_types import ModelPack
from pymlxc.packs.source import Floats, SourceModel
from pymlxc.packs.tokenizer import Tokenizer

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
_SLICE_VALUES = 1 << 18
_OWN_ENCODERS = {"Q4_K": encode_q4_k, "Q6_K": encode_q6_k}
# What llama.cpp writes instead when a row does not divide into a type's blocks.
_FALLBACKS = {"Q4_K": "Q5_0", "Q6_K": "Q8_0", "Q5_0": "F16", "Q4_0": "F16", "Q8_0": "F16"}


@dataclass
class QuantizeGGUFOptions:
    """Which model to export, to which folder, in which format.

    The adapter at `adapter_path` is fused in on the way, by default into the model that it names.
    `system` is the system prompt that Ollama uses for a chat that has none.
    """

    model_path: StrPath = ""
    output_path: StrPath = ""
    format: GGUFQuantizeFormat | str = field(default=GGUF_QUANTIZE_Q8_0, metadata=OMITEMPTY)
    labels: dict[str, str] = field(default_factory=dict, metadata=OMITEMPTY)
    adapter_path: StrPath = field(default="", metadata=OMITEMPTY)
    system: str = field(default="", metadata=OMITEMPTY)


@dataclass
class QuantizeGGUFResult:
    """The exported file. `tensor_types` counts its tensors by type, such as `Q4_K`.

    `adapter` and `update_kept` are as in `FuseLoRAResult`, or None without an adapter.
    """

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
    modelfile_path: str = ""
    adapter: LoRAAdapterInfo | None = field(default=None, metadata=OMITEMPTY)
    update_kept: float | None = field(default=None, metadata=OMITEMPTY)


def quantize_model_pack_to_gguf(
    opts: QuantizeGGUFOptions | None = None,
    *,
    cancel: threading.Event | None = None,
    progress: bool = False,
    **keywords: Any,
) -> QuantizeGGUFResult:
    """Write `model.gguf` for llama.cpp, one tensor at a time, and a `Modelfile` for Ollama.

    The source may be dense, MLX-quantised or a GGUF file. An adapter's update is added in float32,
    so each weight is rounded once, to the file's type. It needs the extra `gguf`.

    Args:
        opts: The options as one object.
        **keywords: Its fields, such as `model_path`, `adapter_path` or both, `output_path` (a new
            folder) and `format`: "q8_0" (the default), "q4_k_m", "q4_0" or "f16".

    Example:
        >>> mlx.new_lora(mlx.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")).save("adapter")
        >>> result = mlx.quantize_model_pack_to_gguf(adapter_path="adapter", output_path="tuned")
        >>> exported = mlx.load_model("tuned/model.gguf")
    """
    options = configured(QuantizeGGUFOptions, opts, keywords)
    format = choice(GGUFQuantizeFormat, options.format or GGUF_QUANTIZE_Q8_0, "GGUF format")
    gguf = require("gguf", "gguf")
    if options.adapter_path and not options.model_path:
        options.model_path = adapter_base(options.adapter_path)
    inputs = filter(None, (options.model_path, options.adapter_path))
    target = output.check_output(options.output_path, *inputs)
    change = Adaptation(options.model_path, options.adapter_path) if options.adapter_path else None
    base = change.source if change else SourceModel(options.model_path)
    gguf_form(base.pack.architecture)  # refuses the family before its config is read
    architecture.check_exportable(base.config)
    source, carried = (AdaptedModel(change), change.adapter.carried) if change else (base, {})
    fused = change.fused if change else lineage.fused_adapters(base.root, base.raw_config)
    tensors, tokenizer = exported_tensors(source), Tokenizer(base.root, carried)

    writer, notes = _describe(gguf, source.config, format, options.labels, fused)
    notes += write_vocabulary(
        writer, gguf, tokenizer, source.config.vocab_size, carried, target.name
    )
    if format != GGUF_QUANTIZE_F16 and any(q.mode != "mxfp4" for q in base.quantized.values()):
        notes.append("the source is already quantised, so the errors add up")
    modelfile = modelfile_for(GGUF_FILE, tokenizer, options.system, notes)

    wanted = [_wanted_type(tensor, format, source.config) for tensor in tensors]
    plan = [_Planned(gguf, tensor, kind) for tensor, kind in zip(tensors, wanted, strict=True)]
    if fallen := sum(entry.kind.name != kind for entry, kind in zip(plan, wanted, strict=True)):
        notes.append(f"{fallen} tensors whose rows do not divide into blocks use a wider type")
    if change:
        _compare_with_base(plan, change)
    with output.new_pack(target, base, sum(entry.num_bytes for entry in plan), carried) as staging:
        _write(writer, staging / GGUF_FILE, plan, cancel, progress)
        changes = change.config_changes() if change else None
        output.write_config(staging, base, None, None, changes, fused)
        settings, adapter = {"format": format.value}, change.info if change else None
        output.write_quantize_provenance(
            staging, base, [GGUF_FILE], settings, options.labels, adapter
        )
        modelfile_name = write_modelfile(staging, target, modelfile, notes)

    rounding = sum((entry.rounding for entry in plan), Rounding())
    rounding.warn_if_lost(wider_format(format))
    types = Counter(entry.kind.name for entry in plan)
    return QuantizeGGUFResult(
        output_path=str(target),
        weight_path=str(target / GGUF_FILE),
        requested_format=format,
        format=format,
        source_pack=base.pack,
        pack=inspect_model_pack(target),
        info=read_gguf_info(target),
        tensor_count=len(plan),
        quantized_tensors=len(plan) - types["F32"] - types["F16"],
        notes=notes,
        tensor_types=dict(sorted(types.items())),
        modelfile_path=str(target / modelfile_name),
        adapter=adapter,
        update_kept=rounding.kept if change else None,
    )


def wider_format(format: str) -> str:
    """The advice for an export in `format` that lost too much."""
    if format == GGUF_QUANTIZE_F16:
        return "fuse in float32 (pymlxc fuse --dtype float32)"
    return f"export with --format {'f16' if format == GGUF_QUANTIZE_Q8_0 else 'q8_0 or f16'}"


def _describe(
    gguf: Any,
    config: DecoderConfig,
    format: GGUFQuantizeFormat,
    labels: dict[str, str],
    fused: list[lineage.FusedAdapter],
) -> tuple[Any, list[str]]:
    """A GGUFWriter that holds the metadata but the tokenizer and name, and notes for the user."""
    writer = gguf.GGUFWriter(None, gguf_form(config.architecture).architecture)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{format.name}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    notes = architecture.write_settings(writer, gguf, config)
    for key, value in sorted(labels.items()):
        writer.add_string(f"go_mlx.label.{key}", str(value))
    for key, record in lineage.as_config(fused).items():
        writer.add_string(key, json.dumps(record))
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
        self._decode: Callable[[Any], Floats] = partial(gguf.quants.dequantize, qtype=self.kind)
        self.base: ExportedTensor | None = None  # the same tensor without the adapter
        self.rounding = Rounding()

    def encoded(self) -> Iterator[bytes]:
        before = _in_slices(self.base) if self.base else None
        for chunk in _in_slices(self.tensor):
            output.check_range(self.tensor.name, chunk, float16=self.kind.name != "F32")
            block = self._encode(chunk)
            if before:
                base = next(before)
                self.rounding.add(base, chunk - base, self._decode(block))
            yield block.tobytes()


def _in_slices(tensor: ExportedTensor) -> Iterator[Floats]:
    """A reordered tensor comes whole, and encoding and measuring each make several copies."""
    for chunk in tensor.chunks():
        yield from np.array_split(chunk, min(math.ceil(chunk.size / _SLICE_VALUES), len(chunk)))


def _compare_with_base(plan: list[_Planned], change: Adaptation) -> None:
    """Have the changed layers measure their rounding. A table may have had another size."""
    bases = {tensor.stored_name: tensor for tensor in exported_tensors(change.source)}
    for entry in plan:
        if change.layers.get(name := entry.tensor.stored_name) not in (None, *TABLES):
            entry.base = bases[name]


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
