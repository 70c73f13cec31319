"""Merge models of one shape into a new pack, tensor by tensor."""

import filecmp
import math
import threading
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from pymlxc import core as mx
from pymlxc.common.atomic import write_json
from pymlxc.common.options import choice, configured
from pymlxc.common.records import StrPath
from pymlxc.core.tensorfile import TensorSpec
from pymlxc.packs import merge_methods, output
from pymlxc.packs.hybrid_layouts import is_converted
from pymlxc.packs.layout import WEIGHT_FILE, listed
from pymlxc.packs.lineage import fused_adapters
from pymlxc.packs.merge_types import (
    MODEL_MERGE_LINEAR,
    MODEL_MERGE_SLERP,
    MODEL_MERGE_TIES,
    NEED_A_BASE,
    ModelMergeMethod,
    ModelMergeOptions,
    ModelMergeProvenance,
    ModelMergeResult,
    check_options,
    source_weights,
)
from pymlxc.packs.output import MODEL_MERGE_PROVENANCE_FILE, Piece
from pymlxc.packs.pack import inspect_model_pack
from pymlxc.packs.pack_types import ModelPack
from pymlxc.packs.renaming import for_transformers
from pymlxc.packs.source import DenseTensor, Floats, SourceModel
from pymlxc.packs.tokenizer import load_tokenizer


def merge_model_packs(
    opts: ModelMergeOptions | None = None,
    *,
    cancel: threading.Event | None = None,
    progress: bool = False,
    **keywords: Any,
) -> ModelMergeResult:
    """Write a model whose weights combine those of two or more models of one shape.

    It computes in float32 and rounds once. The config and tokenizer are the first source's, and
    quantised sources give a dense result.

    Args:
        opts: The options as one object.
        **keywords: Its fields, such as `sources`, `output_path` (a new folder) and `method`:
            "linear" (the default), "slerp", or with `base_path`, "ties" or "dare".

    Example:
        >>> base = mlx.ModelMergeSource("HuggingFaceTB/SmolLM2-135M", weight=0.25)
        >>> chat = mlx.ModelMergeSource("HuggingFaceTB/SmolLM2-135M-Instruct", weight=0.75)
        >>> result = mlx.merge_model_packs(sources=[chat, base], output_path="blend")
    """
    options = configured(ModelMergeOptions, opts, keywords)
    method = options.method = choice(ModelMergeMethod, options.method or "linear", "merge method")
    check_options(options)
    paths = [source.path for source in options.sources]
    paths += [options.base_path] if options.base_path else []
    target = output.check_output(options.output_path, *paths)
    merger = _Merger(_opened(paths), options)
    pieces, first = merger.pieces(), merger.models[0]
    written = for_transformers(first, pieces)

    provenance = ModelMergeProvenance(
        method=method,
        t=options.t,
        sources=options.sources,
        source_packs=[model.pack for model in merger.models[: len(options.sources)]],
        merged_tensors=len(pieces) - len(merger.skipped),
        copied_tensors=len(merger.skipped),
        skipped_tensors=merger.skipped,
        labels=options.labels,
    )
    if method in NEED_A_BASE:
        provenance.base_pack, provenance.seed = merger.models[-1].pack, options.seed
        provenance.density, provenance.scale = options.density, options.scale
    with output.new_pack(target, first, output.total_bytes(pieces)) as staging:
        output.write_weights(
            staging, written, "merging", index=False, cancel=cancel, progress=progress
        )
        held = [each for m in merger.models for each in fused_adapters(m.root, m.raw_config)]
        output.write_config(staging, first, merger.config_dtype, None, fused=held)
        write_json(staging / MODEL_MERGE_PROVENANCE_FILE, provenance)
    return ModelMergeResult(
        output_path=str(target),
        weight_path=str(target / WEIGHT_FILE),
        provenance_path=str(target / MODEL_MERGE_PROVENANCE_FILE),
        method=method,
        t=options.t,
        sources=provenance.source_packs,
        pack=inspect_model_pack(target),
        tensor_count=len(written),
        merged_tensors=provenance.merged_tensors,
        copied_tensors=provenance.copied_tensors,
        skipped_tensors=merger.skipped,
    )


def _opened(paths: Sequence[StrPath]) -> list[SourceModel]:
    """The formulas take a tensor as a whole, so experts stay as stored if all store them alike."""
    models = [SourceModel(path) for path in paths]
    stored, *others = {model.weights.restacked for model in models}
    if not stored or others or any(model.quantized for model in models):
        return models
    return [SourceModel(model.root, stacks=False) for model in models]


class _Merger:
    """Checks that the models fit together and plans the output. A base model comes last."""

    def __init__(self, models: list[SourceModel], options: ModelMergeOptions) -> None:
        self.models, self._options = models, options
        self._dtype = self.config_dtype = output.output_dtype(options.dtype)
        first, *others = models
        self._unmatched = {name for other in others for name in _compare(first, other, options)}
        unmatched = self._unmatched & first.needed_shapes().keys()
        self.skipped = sorted(first.stored_names[name] for name in unmatched)

    def pieces(self) -> list[Piece]:
        first, pieces = self.models[0], []
        for name in sorted(first.needed_shapes()):
            stored = first.stored_names[name]
            if not first.specs[stored].dtype.is_floating:
                raise ValueError(f"{stored} is {first.specs[stored].dtype}, so it cannot be merged")
            models = [first] if name in self._unmatched else self.models
            spec = TensorSpec(self._dtype_of(name, models), first.specs[stored].shape)
            compute = partial(self._compute, name, spec, models)
            pieces.append(Piece(WEIGHT_FILE, {stored: spec}, compute))
        return pieces

    def _dtype_of(self, name: str, models: list[SourceModel]) -> mx.DType:
        sources = models[: len(self._options.sources)]
        dtypes = {model.specs[model.stored_names[name]].dtype for model in sources}
        if self._dtype is None and len(dtypes) > 1:
            # Neither 16-bit type holds the other's values.
            self.config_dtype = mx.DTYPE_FLOAT32
            return mx.DTYPE_FLOAT32
        return self._dtype or dtypes.pop()

    def _compute(self, name: str, spec: TensorSpec, models: list[SourceModel]) -> list[mx.Array]:
        tensors = [model.load(model.stored_names[name]) for model in models]
        chunks = self._merged(name, tensors) if len(tensors) > 1 else tensors[0].chunks()
        return [output.assembled(name, spec, chunks)]

    def _merged(self, name: str, tensors: list[DenseTensor]) -> Iterator[Floats]:
        options = self._options
        if options.method == MODEL_MERGE_SLERP:
            return merge_methods.slerp(tensors[0], tensors[1], options.t)
        given = source_weights(options.sources)
        weights = [weight / math.fsum(given) for weight in given]
        if options.method == MODEL_MERGE_LINEAR:
            return merge_methods.linear(tensors, weights)
        *tuned, base = tensors
        if options.method == MODEL_MERGE_TIES:
            return merge_methods.ties(base, tuned, weights, options.density, options.scale)
        seed = [options.seed, zlib.crc32(name.encode())]
        return merge_methods.dare(base, tuned, weights, options.density, options.scale, seed)


def _compare(first: SourceModel, other: SourceModel, options: ModelMergeOptions) -> set[str]:
    """Raise for a difference that is not allowed, and return the tensors that do not match."""
    both = f"{first.root} and {other.root}"
    kinds = first.pack.architecture, other.pack.architecture
    if kinds[0] != kinds[1] and not options.allow_architecture_mismatch:
        raise ValueError(f"{both} differ in architecture: {kinds[0]} and {kinds[1]}")
    if not options.allow_tokenizer_mismatch and not _same_tokens(first.pack, other.pack):
        raise ValueError(f"{both} have different tokenizers, so their token ids differ in meaning")
    if is_converted(first.specs) != is_converted(other.specs):
        raise ValueError(
            f"of {both}, one has mlx-lm's layout of convolutions and norms; "
            "merge that one with itself first, which writes it in transformers' layout"
        )
    ours, theirs = first.needed_shapes(), other.needed_shapes()
    unmatched = {name for name in ours | theirs if ours.get(name) != theirs.get(name)}
    if unmatched and not options.allow_tensor_mismatch:
        raise ValueError(f"{both} differ in the tensors {listed(sorted(unmatched))}")
    return unmatched


def _same_tokens(first: ModelPack, other: ModelPack) -> bool:
    paths = first.tokenizer_path, other.tokenizer_path
    if not all(paths):
        return not any(paths)
    if filecmp.cmp(*paths, shallow=False):
        return True
    # Saving a tokenizer again changes the file's bytes, though not what it does.
    return len({load_tokenizer(path).fingerprint() for path in paths}) == 1
