"""Give a dense Gemma 4 that came through mlx-lm the tensor names that transformers reads.

mlx-lm reads both spellings. transformers would pass over mlx-lm's and start from random weights.
"""

from collections.abc import Sequence
from functools import partial

from pymlxc import core as mx
from pymlxc.core.tensorfile import TensorSpec
from pymlxc.packs.output import Piece
from pymlxc.packs.source import SourceModel

_MLX_BODY, _BODY = "language_model.model.", "model.language_model."
_GATE, _UP, _DOWN = (f"switch_glu.{part}_proj.weight" for part in ("gate", "up", "down"))


def for_transformers(source: SourceModel, pieces: Sequence[Piece]) -> list[Piece]:
    """Pieces of one dense tensor each, renamed, with the experts' gate and up rows joined."""
    if not source.family.renamed_by_mlx_lm:
        return list(pieces)
    by_name = {name: piece for piece in pieces for name in piece.specs}
    renamed = []
    for name, piece in by_name.items():
        if name.endswith(_UP):
            continue
        spec, compute = piece.specs[name], piece.compute
        if name.endswith(_GATE):
            up = by_name.get(name.replace(_GATE, _UP))
            if up is None:
                raise ValueError(f"{source.root} has {name} without its up_proj")
            experts, rows, width = spec.shape
            spec = TensorSpec(spec.dtype, (experts, 2 * rows, width))
            compute = partial(_gate_and_up, piece, up)
        new_name = name.replace(_GATE, "gate_up_proj").replace(_DOWN, "down_proj")
        renamed.append(Piece(piece.file, {new_name.replace(_MLX_BODY, _BODY): spec}, compute))
    return renamed


def _gate_and_up(gate: Piece, up: Piece) -> list[mx.Array]:
    return [mx.concatenate([*gate.compute(), *up.compute()], 1)]
