"""go-mlx's token batch, and the gradient of its loss."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from pymlxc import core as mx
from pymlxc.core import Array
from pymlxc.models.batch import ShiftedRow
from pymlxc.models.decoder import Decoder
from pymlxc.nn.loss import masked_cross_entropy_loss
from pymlxc.tuning.step import penalty
from pymlxc.tuning.trainable import Trainable

Targets = Sequence[Sequence[int]]


@dataclass
class Batch:
    """Rows of input ids. A positive `length[i]` cuts row i; `loss_mask` weighs each target."""

    tokens: list[list[int]] = field(default_factory=list)
    length: list[int] = field(default_factory=list)
    loss_mask: list[list[float]] = field(default_factory=list)


def shifted_rows(batch: Batch, targets: Targets) -> list[ShiftedRow]:
    """Each row, cut to the shortest of its tokens, its targets and its stated length."""
    count = len(batch.tokens)
    if len(targets) != count:
        raise ValueError(f"the batch has {count} rows of tokens and {len(targets)} of targets")
    for name, given in (("length", len(batch.length)), ("loss_mask", len(batch.loss_mask))):
        if given not in (0, count):
            raise ValueError(f"the batch has {count} rows of tokens and {given} of {name}")
    rows = []
    for index, (inputs, expected) in enumerate(zip(batch.tokens, targets, strict=True)):
        length = min(len(inputs), len(expected))
        if len(batch.length) and batch.length[index] > 0:
            length = min(length, batch.length[index])
        weights = batch.loss_mask[index][:length] if len(batch.loss_mask) else [1.0] * length
        if any(weight < 0 for weight in weights):
            raise ValueError(f"row {index} of loss_mask has a negative weight")
        rows.append(ShiftedRow(inputs[:length], expected[:length], weights))
    return rows


def mean_loss_and_gradient(
    trainable: Trainable, batches: Sequence[Batch], targets: Sequence[Targets]
) -> list[Array]:
    """The loss and then each gradient, in float32, as if the batches were one."""
    if len(batches) != len(targets):
        raise ValueError(f"there are {len(batches)} batches and {len(targets)} sets of targets")
    groups = [shifted_rows(*pair) for pair in zip(batches, targets, strict=True)]
    totals = [sum(float(np.sum(np.asarray(row.weights))) for row in rows) for rows in groups]
    if not any(totals):
        raise ValueError("the batch has no token in the loss")

    def share_of_loss(loss_sum: Callable[[], Array], params: list[Array]) -> list[Array]:
        with trainable.using(params):
            return [loss_sum() / sum(totals)]

    params = trainable.values()
    sums: list[Array] = []
    if trainable.penalty():
        cost, slopes = penalty(params, trainable.penalty())
        sums = [cost, *slopes]
    for rows in compress(groups, totals):
        share = partial(share_of_loss, _loss_sum(trainable.model, rows))
        values, grads = mx.value_and_grad(share, *range(len(params))).apply(*params)
        parts = [part.astype(mx.DTYPE_FLOAT32) for part in (*values, *grads)]
        sums = [a + b for a, b in zip(sums, parts, strict=True)] if sums else parts
        mx.eval(*sums)  # so that only one batch's activations are alive
    return sums


def _loss_sum(model: Any, rows: list[ShiftedRow]) -> Callable[[], Array]:
    """The rows' weighted loss. A caller's own `InternalModel` is asked as go-mlx asks it."""
    if isinstance(model, Decoder):
        return partial(model.loss_sum, model.make_shifted_batch(rows))
    lengths = np.array([np.size(row.inputs) for row in rows])
    places = np.arange(lengths.max())
    tokens, targets, weights = (
        mx.array(np.array([[*row, *[0] * (len(places) - len(row))] for row in column], dtype))
        for column, dtype in zip(
            zip(*rows, strict=True), ("int32", "int32", "float32"), strict=True
        )
    )
    seen = (places <= places[:, None]) & (places < np.maximum(lengths, 1)[:, None, None, None])
    mask = mx.array(np.where(seen, 0, -np.inf).astype(np.float32))

    def loss_sum() -> Array:
        logits = model.forward_masked(tokens, mask, model.new_cache())
        return masked_cross_entropy_loss(logits, targets, weights) * mx.sum(weights)

    return loss_sum
