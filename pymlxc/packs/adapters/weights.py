"""A LoRA adapter's matrices in memory, apart from any model or file format."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from pymlxc import core as mx
from pymlxc.packs.layout import TABLES, listed
from pymlxc.packs.source import Floats
from pymlxc.packs.tokenizer_files import TokenizerFiles


def wide(array: mx.Array) -> Floats:
    """The values in float32."""
    return array.astype(mx.DTYPE_FLOAT32).numpy()


class Rows(NamedTuple):
    """New `values` for a table's rows `ids`, or without ids for all of them."""

    ids: list[int] | None
    values: mx.Array

    def put_in(self, block: Floats, start: int) -> Floats:
        """A copy of the table's rows from `start` on, with those among these replaced."""
        if self.ids is None:
            return wide(self.values[start : start + len(block)])
        places, result = np.array(self.ids) - start, block.copy()
        inside = (places >= 0) & (places < len(block))
        result[places[inside]] = wide(self.values)[inside]
        return result


@dataclass(frozen=True)
class AdapterWeights:
    """Each adapted layer, such as `model.layers.0.self_attn.q_proj`, gains `scale * B @ A`.

    `pairs` holds A `[rank, in]` and B `[out, rank]`. `rank` and `alpha` are the adapter's nominal
    values; a layer's own rank and its entry in `scales` may differ from them. With DoRA, the sum's
    rows are then scaled to the lengths in `magnitudes`. The embedding table counts as a layer
    `[vocabulary, features]`, like the head. `rows` replace some of theirs before a pair is added.
    The pair of a stack of experts has the experts as a first axis.
    """

    pairs: dict[str, tuple[mx.Array, mx.Array]]
    scales: dict[str, float]
    rank: int
    alpha: float
    dropout: float = 0.0
    multimodal: bool = False  # mlx-lm and PEFT name the layers of such a model differently
    base_model: str = ""
    carried: TokenizerFiles = field(default_factory=dict)
    rank_stabilised: bool = False  # PEFT then states alpha / sqrt(rank) as the scale
    magnitudes: dict[str, mx.Array] = field(default_factory=dict)
    rows: dict[str, Rows] = field(default_factory=dict)
    saved_tables: dict[str, mx.Array] = field(default_factory=dict)  # the base's, perhaps resized
    vocab_size: int = 0  # if it is not the model's
    head_follows: bool = False  # a head that is tied to the table shares the table's changes
    base_is_tied: bool | None = None  # None until the adapter has been fitted to a model

    @property
    def changes_tables(self) -> bool:
        """Whether it holds anything for the embedding table or the head."""
        return not self.arrays().keys().isdisjoint(TABLES)

    def arrays(self) -> dict[str, list[mx.Array]]:
        """All that it holds, by layer."""
        found = {key: list(pair) for key, pair in self.pairs.items()}
        rows = {key: each.values for key, each in self.rows.items()}
        for key, array in (*self.magnitudes.items(), *rows.items(), *self.saved_tables.items()):
            found.setdefault(key, []).append(array)
        return found

    def without(self, *keys: str) -> "AdapterWeights":
        """The adapter with those layers left as they are."""
        kept = {
            name: {key: value for key, value in vars(self)[name].items() if key not in keys}
            for name in ("pairs", "scales", "magnitudes", "rows")
        }
        return replace(self, **kept)  # type: ignore[arg-type]

    def change(self, key: str, block: Floats, start: int) -> Floats:
        """What the adapter adds to a block of a layer's rows, the first of which is `start`."""
        span, change = slice(start, start + len(block)), np.zeros_like(block)
        if key in self.rows:
            change = self.rows[key].put_in(block, start) - block
        if key in self.pairs:
            a, b = self.pairs[key]
            a, b, height = a.reshape(-1, *a.shape[-2:]), b.reshape(-1, b.dim(-1))[span], b.dim(-2)
            for expert in range(start // height, (span.stop - 1) // height + 1):
                own = slice(max(expert * height - start, 0), (expert + 1) * height - start)
                change[own] += np.float32(self.scales[key]) * (wide(b[own]) @ wide(a[expert]))
        if key in self.magnitudes:
            lengths = np.maximum(np.linalg.norm(block + change, axis=1), 1e-12)
            gains = wide(self.magnitudes[key][span]) / lengths
            change = (block + change) * gains[:, None] - block
        return change

    def check_fits(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Raise ValueError unless each pair has a layer of its `(out, in)` shape in `shapes`."""
        if unknown := sorted(set(self.pairs) - set(shapes)):
            raise ValueError(f"the adapter is for layers that the model lacks: {listed(unknown)}")
        misfits = [
            f"{key} is {list(shapes[key])} but its update is {[*b.shape[:-1], a.shape[-1]]}"
            for key, (a, b) in sorted(self.pairs.items())
            if tuple(shapes[key]) != (*b.shape[:-1], a.shape[-1])
        ]
        if misfits:
            raise ValueError(f"the adapter is for a model of another shape: {listed(misfits, 3)}")

    def check_finite(self) -> None:
        """Raise ValueError if a matrix holds NaN or infinity, which would spoil every output."""
        spoiled = [
            key
            for key, arrays in sorted(self.arrays().items())
            if not all(np.isfinite(wide(array)).all() for array in arrays)
        ]
        if spoiled:
            raise ValueError(f"the adapter holds NaN or infinity in {listed(spoiled)}")

    def uniform(self) -> "AdapterWeights":
        """The same updates with one rank and one scale, which is all go-mlx and mlx-lm can state.

        Lower ranks are padded with zeros, and a layer's other scale moves into a float32 B.
        """
        rank = max(a.dim(-2) for a, _ in self.pairs.values())
        scale = self.alpha / self.rank or 1.0
        pairs = {}
        for key, (a, b) in self.pairs.items():
            if not math.isclose(self.scales[key], scale, rel_tol=1e-7):
                a = a.astype(mx.DTYPE_FLOAT32)
                b = b.astype(mx.DTYPE_FLOAT32) * (self.scales[key] / scale)
            if spare := rank - a.dim(-2):
                a = mx.concatenate([a, mx.zeros([*a.shape[:-2], spare, a.dim(-1)], a.dtype)], -2)
                b = mx.concatenate([b, mx.zeros([*b.shape[:-1], spare], b.dtype)], -1)
            pairs[key] = a, b
        alpha = self.alpha if self.alpha and rank == self.rank else scale * rank
        scales = dict.fromkeys(pairs, scale)
        return replace(self, pairs=pairs, scales=scales, rank=rank, alpha=alpha)
