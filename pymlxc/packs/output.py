"""The output rules and the streaming writer that fusing, merging, quantising and export share."""

import copy
import errno
import os
import shutil
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pymlxc import core as mx
from pymlxc.common.atomic import atomic_folder, write_json
from pymlxc.common.cancel import check_cancel
from pymlxc.common.extras import MissingExtraError
from pymlxc.common.progress import progress_bar
from pymlxc.common.records import StrPath, read_json
from pymlxc.core.dtype import float_dtype
from pymlxc.core.tensorfile import TensorSpec, write_tensors
from pymlxc.packs import layout, lineage
from pymlxc.packs.gguf_model.text import gguf_tokenizer_files
from pymlxc.packs.source import QUANTIZATION_KEYS, DenseTensor, Floats, SourceModel
from pymlxc.packs.tokenizer import Tokenizer
from pymlxc.packs.tokenizer_files import TokenizerFiles, write_carried

LORA_FUSE_PROVENANCE_FILE = layout.FUSE_PROVENANCE_FILE
MODEL_MERGE_PROVENANCE_FILE = "model_merge_provenance.json"
QUANTIZE_PROVENANCE_FILE = "quantize_provenance.json"
PROVENANCE_VERSION = 1

_WEIGHT_SUFFIXES = (".safetensors", ".gguf")
_COPIED_SUFFIXES = (".json", ".model", ".txt", ".jinja")
# These describe one particular set of weights, so they are neither copied nor left standing.
_NOT_INHERITED = (
    LORA_FUSE_PROVENANCE_FILE,
    MODEL_MERGE_PROVENANCE_FILE,
    QUANTIZE_PROVENANCE_FILE,
    layout.ADAPTER_CONFIG_FILE,
    layout.INDEX_FILE,
    "hf_quant_config.json",  # NVIDIA's word that the weights are FP8
)


@dataclass(frozen=True)
class Piece:
    """Tensors that are computed together, such as a layer's codes, scales and biases."""

    file: str
    specs: Mapping[str, TensorSpec]
    compute: Callable[[], Sequence[mx.Array]]


def output_dtype(dtype: mx.DType | str | None) -> mx.DType | None:
    """Check a caller's choice of dtype; None keeps each tensor's own."""
    return None if dtype is None else float_dtype("the output dtype", dtype)


def check_output(output_path: StrPath, *sources: StrPath) -> Path:
    """Apply go-mlx's output rules, which keep any weights from being overwritten."""
    if not os.fspath(output_path):
        raise ValueError("an output path is required")
    output = Path(os.path.abspath(os.path.expanduser(output_path)))
    if output.name.lower().endswith(_WEIGHT_SUFFIXES):
        raise ValueError(f"the output must be a folder, not a weight file: {output_path}")
    if any(os.path.realpath(output) == os.path.realpath(source) for source in sources):
        raise ValueError(f"the output {output_path} is one of the inputs; choose another folder")
    if output.is_dir() and any(layout.files_ending(output, end) for end in _WEIGHT_SUFFIXES):
        raise FileExistsError(f"{output_path} already holds weights; choose another folder")
    return output


@contextmanager
def new_pack(
    output: Path, source: SourceModel, num_bytes: int, carried: TokenizerFiles | None = None
) -> Iterator[Path]:
    """Give a folder with the source's metadata, to be published as `output` once it is whole."""
    stale = (*_NOT_INHERITED, layout.CHAT_TEMPLATE_FILE, layout.GENERATION_CONFIG_FILE)
    with atomic_folder(output, stale) as staging:
        free = shutil.disk_usage(staging).free
        if free < num_bytes:
            message = f"No space left on device: {num_bytes:,} bytes needed, {free:,} free"
            raise OSError(errno.ENOSPC, message, str(output))
        if source.root.is_file():
            write_json(staging / layout.CONFIG_FILE, source.raw_config)
            write_carried(staging, gguf_tokenizer_files(source.root))
        else:
            _copy_metadata(source.root, staging)
        write_carried(staging, carried or {})
        _record_stop_tokens(source.root, staging, carried)
        yield staging


def write_config(
    staging: Path,
    source: SourceModel,
    dtype: mx.DType | None,
    quantization: Mapping[str, Any] | None,
    changes: Mapping[str, Any] | None = None,
    fused: Iterable[lineage.FusedAdapter] | None = None,
) -> None:
    """Make config.json state the weights' dtype, if given, their quantisation and any `changes`.

    `fused` are the adapters that the weights hold, if they are not just the source's.
    """
    if fused is None:
        fused = lineage.fused_adapters(source.root, source.raw_config)
    config = copy.deepcopy(source.raw_config) | lineage.as_config(fused)
    for section in filter(None, (config, config.get("text_config"))):
        for key in QUANTIZATION_KEYS:
            section.pop(key, None)
        section.update(changes or {})
        if source.has_own_head:
            section["tie_word_embeddings"] = False
        if dtype is not None:
            # transformers casts to this on loading, which would undo a wider output.
            keys = [key for key in ("dtype", "torch_dtype") if key in section] or ["torch_dtype"]
            section.update(dict.fromkeys(keys, str(dtype)))
    if quantization:
        is_mlx = "quant_method" not in quantization  # mlx-lm takes "quantization" for its own
        config.update(
            dict.fromkeys(QUANTIZATION_KEYS if is_mlx else ["quantization_config"], quantization)
        )
    if config != source.raw_config:
        write_json(staging / layout.CONFIG_FILE, config)


def write_quantize_provenance(
    staging: Path,
    source: SourceModel,
    files: list[str],
    quantization: Mapping[str, Any],
    labels: Mapping[str, str],
    adapter: object = None,
) -> None:
    """Record which model, and which adapter if any, a quantised or GGUF pack came from."""
    record = {
        "version": PROVENANCE_VERSION,
        "source_model": source.pack,
        "quantization": quantization,
        "output_weights": files,
    }
    optional = {key: value for key, value in (("labels", labels), ("adapter", adapter)) if value}
    write_json(staging / QUANTIZE_PROVENANCE_FILE, record | optional)


def total_bytes(pieces: Iterable[Piece]) -> int:
    """The size of the pieces' tensors."""
    return sum(spec.num_bytes for piece in pieces for spec in piece.specs.values())


def shard_of(source: SourceModel, name: str) -> str:
    """The output file for a source's tensor: shards keep their names."""
    is_sharded = len(source.weights.files) > 1
    return source.weights.file_of[name].name if is_sharded else layout.WEIGHT_FILE


def copied(source: SourceModel, name: str, dtype: mx.DType | None = None) -> Piece:
    """A stored tensor as it is, or cast to `dtype` if it is floating."""
    spec = source.weights.specs[name]
    if dtype is None or dtype == spec.dtype or not spec.dtype.is_floating:
        return Piece(shard_of(source, name), {name: spec}, lambda: [source.read(name)])
    cast = TensorSpec(dtype, spec.shape)

    def compute() -> list[mx.Array]:
        return [assembled(name, cast, DenseTensor(spec.shape, [source.read(name)]).chunks())]

    return Piece(shard_of(source, name), {name: cast}, compute)


def dense(source: SourceModel, name: str, dtype: mx.DType | None = None) -> Piece:
    """A source's floating or quantised tensor, written dense."""
    spec = TensorSpec(dtype or source.specs[name].dtype, source.specs[name].shape)

    def compute() -> list[mx.Array]:
        return [assembled(name, spec, source.load(name).chunks())]

    return Piece(shard_of(source, name), {name: spec}, compute)


def check_range(name: str, values: Floats, float16: bool) -> None:
    """Refuse values that are not finite, or that would not be once written."""
    largest = np.abs(values).max(initial=0)
    if not np.isfinite(largest):
        raise ValueError(f"{name} holds NaN or infinity")
    if float16 and largest > np.finfo(np.float16).max:
        raise ValueError(f"{name} holds {largest:g}, which is too large for float16")


def rounded(name: str, values: Floats, dtype: mx.DType) -> mx.Array:
    """Round float32 values once."""
    check_range(name, values, float16=dtype == mx.DTYPE_FLOAT16)
    result = mx.from_numpy(values).astype(dtype)
    mx.eval(result)
    return result


def assembled(name: str, spec: TensorSpec, chunks: Iterable[Floats]) -> mx.Array:
    """One tensor from its float32 rows."""
    return joined([[rounded(name, chunk, spec.dtype)] for chunk in chunks], [spec])[0]


def joined(blocks: Sequence[Sequence[mx.Array]], specs: Iterable[TensorSpec]) -> list[mx.Array]:
    """Whole tensors from consecutive blocks, each of which holds some rows of every tensor."""
    return [
        mx.concatenate([block[index] for block in blocks], 0).reshape(*spec.shape)
        for index, spec in enumerate(specs)
    ]


def write_weights(
    staging: Path,
    pieces: Sequence[Piece],
    description: str,
    *,
    index: bool,
    cancel: threading.Event | None,
    progress: bool,
) -> list[str]:
    """Compute and write the pieces one at a time, and return the names of the files."""
    owners = {name: piece for piece in pieces for name in piece.specs}
    files = sorted({piece.file for piece in pieces})
    metadata = {"format": "mlx" if any(name.endswith(".scales") for name in owners) else "pt"}
    waiting: dict[str, mx.Array] = {}

    def produce(advance: Callable[[int], None], name: str) -> mx.Array:
        check_cancel(cancel)
        piece = owners[name]
        if name not in waiting:
            waiting.update(zip(piece.specs, piece.compute(), strict=True))
        advance(piece.specs[name].num_bytes)
        return waiting.pop(name)

    with progress_bar(total_bytes(pieces), description, "B", progress) as bar:
        for file in files:
            specs = {name: own.specs[name] for name, own in owners.items() if own.file == file}
            with (staging / file).open("wb") as stream:
                write_tensors(stream, specs, partial(produce, bar.update), metadata)
    if index or len(files) > 1:
        weight_map = {name: owners[name].file for name in sorted(owners)}
        content = {"metadata": {"total_size": total_bytes(pieces)}, "weight_map": weight_map}
        write_json(staging / layout.INDEX_FILE, content)
    return files


def _copy_metadata(root: Path, staging: Path) -> None:
    for path in sorted([*root.iterdir(), *root.glob("additional_chat_templates/*")]):
        name = path.name.lower()
        about_weights = any(part in name for part in (*_WEIGHT_SUFFIXES, ".index.json"))
        wanted = name.endswith(_COPIED_SUFFIXES) and not name.startswith(".") and path.is_file()
        if not wanted or about_weights or name in (*_NOT_INHERITED, layout.RUN_FILE):
            continue
        # A link that calls a private file "notes.txt" must not carry it into a pack to be shared.
        if not layout.stays_inside(root, path) and path.resolve().name != path.name:
            warnings.warn(f"{path} is a link out of the model's folder; not copied", stacklevel=2)
            continue
        target = staging / path.relative_to(root)
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, target)


def _record_stop_tokens(root: Path, staging: Path, carried: TokenizerFiles | None) -> None:
    """Tell other runtimes to stop on the token that ends a turn, as we do."""
    if not (staging / layout.TOKENIZER_FILE).exists():
        return
    with suppress(MissingExtraError):
        stops = Tokenizer(root, carried).stop_ids()
        path = staging / layout.GENERATION_CONFIG_FILE
        settings = read_json(path) if path.exists() else {}
        stated = (settings or read_json(staging / layout.CONFIG_FILE)).get("eos_token_id")
        if set(stops).difference(stated if isinstance(stated, list) else [stated]):
            write_json(path, settings | {"eos_token_id": stops})
