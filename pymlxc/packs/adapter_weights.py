"""A LoRA adapter's matrices in memory, apart from any model or file format."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from pymlxc import core as mx
from pymlxc.packs.layout import listed
from pymlxc.packs.tokenizer_files import TokenizerFiles


@dataclass(frozen=True)
class AdapterWeights:
    """Each adapted layer, such as `model.layers.0.self_attn.q_proj`, gains `scale * B @ A`.

    `pairs` holds A `[rank, in]` and B `[out, rank]`. `rank` and `alpha` are the adapter's nominal
    values; a layer's own rank and its entry in `scales` may differ from them.
    """

    pairs: dict[str, tuple[mx.Array, mx.Array]]
    scales: dict[str, float]
    rank: int
    alpha: float
    dropout: float = 0.0
    multimodal: bool = False  # mlx-lm and PEFT name the layers of such a model differently
    base_model: str = ""
    carried: TokenizerFiles = field(default_factory=dict)

    def check_fits(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Raise ValueError unless each pair has a layer of its `(out, in)` shape in `shapes`."""
        if unknown := sorted(set(self.pairs) - set(shapes)):
            raise ValueError(f"the adapter is for layers that the model lacks: {listed(unknown)}")
        misfits = [
            f"{key} is {list(shapes[key])} but its update is {[b.shape[0], a.shape[1]]}"
            for key, (a, b) in sorted(self.pairs.items())
            if tuple(shapes[key]) != (b.shape[0], a.shape[1])
        ]
        if misfits:
            raise ValueError(f"the adapter is for a model of another shape: {listed(misfits, 3)}")

    def check_finite(self) -> None:
        """Raise ValueError if a matrix holds NaN or infinity, which would spoil every output."""
        spoiled = [
            key
            for key, pair in sorted(self.pairs.items())
            if not all(np.isfinite(m.astype(mx.DTYPE_FLOAT32).numpy()).all() for m in pair)
        ]
        if spoiled:
            raise ValueError(f"the adapter holds NaN or infinity in {listed(spoiled)}")

    def uniform(self) -> "AdapterWeights":
        """The same updates with one rank and one scale, which is all go-mlx and mlx-lm can state.

        Lower ranks are padded with zeros, and a layer's other scale moves into a float32 B.
        """
        rank = max(a.shape[0] for a, _ in self.pairs.values())
        scale = self.alpha / self.rank or 1.0
        pairs = {}
        for key, (a, b) in self.pairs.items():
            if not math.isclose(self.scales[key], scale, rel_tol=1e-7):
                a = a.astype(mx.DTYPE_FLOAT32)
                b = b.astype(mx.DTYPE_FLOAT32) * (self.scales[key] / scale)
            if spare := rank - a.shape[0]:
                a = mx.concatenate([a, mx.zeros([spare, a.shape[1]], a.dtype)], 0)
                b = mx.concatenate([b, mx.zeros([b.shape[0], spare], b.dtype)], 1)
            pairs[key] = a, b
        alpha = self.alpha if self.alpha and rank == self.rank else scale * rank
        scales = dict.fromkeys(pairs, scale)
        return replace(self, pairs=pairs, scales=scales, rank=rank, alpha=alpha)
