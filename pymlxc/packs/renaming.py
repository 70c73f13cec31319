"""Give a model's tensors the names and the layout of experts that transformers reads.

mlx-lm reads both spellings. transformers would pass over mlx-lm's and start from random weights.
"""

import re
from collections.abc import Sequence

from pymlxc import core as mx
from pymlxc.core import Array, DType
from pymlxc.core.tensorfile import TensorSpec
from pymlxc.packs.experts import JOINED
from pymlxc.packs.hybrid_layouts import is_converted, is_convolution, is_offset_norm
from pymlxc.packs.layout import is_other_modality
from pymlxc.packs.output import Piece
from pymlxc.packs.source import SourceModel

_MLX_BODY, _BODY = "language_model.model.", "model.language_model."


def for_transformers(source: SourceModel, pieces: Sequence[Piece]) -> list[Piece]:
    """Pieces that are dense or MXFP4, renamed, with the experts as their family saves them."""
    form = source.family.experts
    stack = re.compile(rf"(.*layers\.\d+\.){re.escape(form.stacks)}\.(\w+_proj)\.(\w+)")
    tensors = {name: _alone(piece, name) for piece in pieces for name in piece.specs}
    if is_converted(source.specs):
        tensors = {name: _relaid(source, piece, -1) for name, piece in tensors.items()}
    result = []
    for name, piece in tensors.items():
        if not (found := stack.fullmatch(name)):
            result.append(piece)
            continue
        module, part, suffix = found[1] + form.module, found[2], found[3]
        if form.layout == "apart":
            result.append(_apart(piece, f"{module}.{{}}.{part}.{suffix}"))
            continue
        for joined, parts in JOINED.items():
            if part == parts[0]:
                names = [name.replace(f".{part}.", f".{each}.") for each in parts]
                if names[-1] not in tensors:
                    raise ValueError(f"{source.root} has {name} without its up_proj")
                halves = [tensors[each] for each in names]
                by_turns = form.layout == "interleaved"
                result.append(_joined(halves, f"{module}.{joined}", suffix, by_turns))
    if not source.family.renamed_by_mlx_lm:
        return result
    return [Piece(p.file, {_renamed(n): p.specs[n] for n in p.specs}, p.compute) for p in result]


def _renamed(name: str) -> str:
    return name.replace(_MLX_BODY, _BODY).replace("language_model.lm_head.", "lm_head.")


def for_mlx_lm(source: SourceModel, pieces: Sequence[Piece]) -> list[Piece]:
    """Pieces whose experts are stacked, in a layout that mlx-lm reads rightly.

    It takes a Qwen3-Next with stacked experts to be converted already. Others it converts itself.
    """
    if source.family.experts.layout != "apart" or is_converted(source.specs):
        return list(pieces)
    return [_relaid(source, piece, 1) for piece in pieces]


def _relaid(source: SourceModel, piece: Piece, direction: int) -> Piece:
    """A convolution turned, or a norm with its offset added (1) or taken off (-1)."""
    (name, spec), *_ = piece.specs.items()
    if is_convolution(name):
        turned = TensorSpec(spec.dtype, (spec.shape[0], *spec.shape[:0:-1]))
        return Piece(piece.file, {name: turned}, lambda: [piece.compute()[0].reshape(turned.shape)])
    offset = source.family.norm_offset * direction
    if offset and is_offset_norm(name) and not is_other_modality(name):
        return Piece(piece.file, piece.specs, lambda: [piece.compute()[0] + offset])
    return piece


def _alone(piece: Piece, name: str) -> Piece:
    place = list(piece.specs).index(name)
    return Piece(piece.file, {name: piece.specs[name]}, lambda: [piece.compute()[place]])


def _apart(stack: Piece, pattern: str) -> Piece:
    (spec,) = stack.specs.values()
    count, one = spec.shape[0], TensorSpec(spec.dtype, spec.shape[1:])
    specs = {pattern.format(expert): one for expert in range(count)}
    return Piece(
        stack.file, specs, lambda: [x[0] for x in mx.split(stack.compute()[0], count, axis=0)]
    )


def _joined(halves: list[Piece], name: str, suffix: str, by_turns: bool) -> Piece:
    (spec,) = halves[0].specs.values()
    dtype, (count, rows, *rest) = spec.dtype, spec.shape
    shape = joined = (count, rows * len(halves), *rest)
    is_codes, is_turned = dtype is DType.UINT32, by_turns and suffix == "weight"
    if suffix != "weight":
        name += f"_{suffix}"
    elif is_codes:
        name, dtype, shape = f"{name}_blocks", DType.UINT8, (*shape[:2], rest[0] // 4, 16)
    elif is_turned:
        shape = (count, rest[0], shape[1])

    def compute() -> list[Array]:
        both = mx.stack([half.compute()[0] for half in halves], 2 if by_turns else 1)
        if is_codes:
            return [mx.view(both, dtype).reshape(*shape)]
        return [mx.swapaxes(both.reshape(*joined), 1, 2) if is_turned else both.reshape(*joined)]

    return Piece(halves[0].file, {name: TensorSpec(dtype, shape)}, compute)
