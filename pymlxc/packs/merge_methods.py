"""The merge formulas, on one tensor of each model, a block of rows at a time."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from pymlxc.packs.source import DenseTensor, Floats

# Beyond this cosine the arc is as good as straight, and its sines are too small to divide by.
_NEARLY_PARALLEL = 0.9995


def linear(tensors: Sequence[DenseTensor], weights: Sequence[float]) -> Iterator[Floats]:
    """The weighted sum."""
    for blocks in _together(tensors):
        yield np.tensordot(np.asarray(weights, np.float32), blocks, 1)


def slerp(first: DenseTensor, second: DenseTensor, t: float) -> Iterator[Floats]:
    """sin((1 - t) w) / sin(w) * first + sin(t w) / sin(w) * second, at the angle w between them."""
    gram = np.zeros((2, 2))
    for blocks in _together([first, second]):
        flat = blocks.reshape(2, -1).astype(np.float64)
        gram += flat @ flat.T
    lengths = math.sqrt(gram[0, 0] * gram[1, 1])
    weights = [1 - t, t]
    if lengths > 0 and abs(gram[0, 1] / lengths) <= _NEARLY_PARALLEL:
        angle = math.acos(gram[0, 1] / lengths)
        weights = [math.sin(share * angle) / math.sin(angle) for share in weights]
    return linear([first, second], weights)


def ties(
    base: DenseTensor,
    tensors: Sequence[DenseTensor],
    weights: Sequence[float],
    density: float,
    scale: float,
) -> Iterator[Floats]:
    """TIES (Yadav et al., 2023): trim, elect a sign, and average the changes that agree with it.

    Each model keeps the largest `density` of its changes to this tensor. With equal weights the
    mean is the paper's; `scale` is its lambda.
    """
    thresholds = _per_model([_threshold(base, tensor, density) for tensor in tensors])
    factors = _per_model(weights)
    for blocks in _together([base, *tensors]):
        changes = blocks[1:] - blocks[0]
        changes = factors * changes * (np.abs(changes) >= thresholds)
        agrees = changes * np.sign(changes.sum(0)) > 0
        votes = (np.abs(factors) * agrees).sum(0)
        yield blocks[0] + scale * (changes * agrees).sum(0) / np.where(votes > 0, votes, 1)


def dare(
    base: DenseTensor,
    tensors: Sequence[DenseTensor],
    weights: Sequence[float],
    density: float,
    scale: float,
    seed: Sequence[int],
) -> Iterator[Floats]:
    """DARE (Yu et al., 2024): keep each change with probability `density`, rescale, and add."""
    generators = [np.random.default_rng([*seed, index]) for index in range(len(tensors))]
    factors = _per_model(weights) * (scale / density)
    for blocks in _together([base, *tensors]):
        kept = np.stack([generator.random(blocks[0].shape) < density for generator in generators])
        yield blocks[0] + (factors * (blocks[1:] - blocks[0]) * kept).sum(0)


def _together(tensors: Sequence[DenseTensor]) -> Iterator[Floats]:
    """The same rows of every tensor: [models, rows, width]."""
    return map(np.stack, zip(*(tensor.chunks() for tensor in tensors), strict=True))


def _per_model(values: Sequence[float]) -> Floats:
    return np.asarray(values, np.float32).reshape(-1, 1, 1)


def _threshold(base: DenseTensor, tensor: DenseTensor, density: float) -> float:
    """The size of the smallest change that is among the largest `density` of them."""
    sizes, filled = np.empty(math.prod(base.shape), np.float32), 0
    for before, after in _together([base, tensor]):
        sizes[filled : filled + before.size] = np.abs(after - before).ravel()
        filled += before.size
    position = sizes.size - max(round(density * sizes.size), 1)
    sizes.partition(position)
    return float(sizes[position])
