"""go-mlx's token batch, and one optimiser step on an adapter."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from pymlxc import core as mx
from pymlxc.common.probe import ProbeTraining, emit_training
from pymlxc.core import Array
from pymlxc.models.batch import ShiftedRow, TokenBatch, make_shifted_batch
from pymlxc.nn.optim import AdamW, global_norm

if TYPE_CHECKING:
    from pymlxc.api.models.adapter import LoRAAdapter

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


def take_step(
    adapter: LoRAAdapter, batches: Sequence[Batch], targets: Sequence[Targets], optimizer: AdamW
) -> Array:
    """Update the adapter once, as if the batches were one, and return the loss before it."""
    if len(batches) != len(targets):
        raise ValueError(f"there are {len(batches)} batches and {len(targets)} sets of targets")
    groups = [shifted_rows(*pair) for pair in zip(batches, targets, strict=True)]
    totals = [sum(float(np.sum(np.asarray(row.weights))) for row in rows) for rows in groups]
    if not any(totals):
        raise ValueError("the batch has no token in the loss")

    params = adapter.all_trainable_params()
    sums: list[Array] = []  # the loss, then each gradient
    for rows, total in zip(groups, totals, strict=True):
        if not total:
            continue
        batch = make_shifted_batch(rows, adapter.model.config.vocab_size)
        share = partial(_share_of_loss, adapter, batch, total, sum(totals))
        values, grads = mx.value_and_grad(share, *range(len(params))).apply(*params)
        parts = [part.astype(mx.DTYPE_FLOAT32) for part in (*values, *grads)]
        sums = [a + b for a, b in zip(sums, parts, strict=True)] if sums else parts
        mx.eval(*sums)  # so that only one batch's activations are alive

    loss, *grads = sums
    value, norm = loss.float(), global_norm(grads).float()
    if not np.isfinite([value, norm]).all():
        raise FloatingPointError(
            f"the loss is {value} and the gradient's norm is {norm}; the adapter is unchanged"
        )
    adapter.set_all_params(optimizer.step(params, grads))
    step = optimizer.state().step
    event = ProbeTraining(step=step, loss=value, learning_rate=optimizer.lr, grad_norm=norm)
    emit_training(adapter.config.probe_sink, event)
    return loss


def _share_of_loss(
    adapter: LoRAAdapter, batch: TokenBatch, weight: float, total: float, params: list[Array]
) -> list[Array]:
    with adapter.using(params):
        loss = adapter.model.loss_sum(batch) / total
    if adapter.config.lambda_:
        squares = [mx.mean_all(mx.square(param.astype(mx.DTYPE_FLOAT32))) for param in params]
        loss = loss + mx.sum_all(mx.stack(squares)) * (adapter.config.lambda_ * weight / total)
    return [loss]
