"""The memory of one micro-batch: a generous bound by arithmetic, and a measurement."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from pymlxc import core as mx
from pymlxc.core import kernels
from pymlxc.core.kernels.cpu import keep_pages
from pymlxc.models.batch import TokenRow
from pymlxc.models.decoder import Decoder
from pymlxc.train.loop.gradients import Gradients
from pymlxc.train.loop.memory import limited
from pymlxc.train.loop.objective import MicroBatch, Objective
from pymlxc.train.loop.splitting import Group, lengths_of
from pymlxc.tuning.trainable import Trainable


def ceiling(model: Decoder, tokens: int, longest: int) -> int:
    """More than the activations take of `tokens` in rows of up to `longest`, and their logits."""
    config, width = model.config, 0
    for name, site in model.sites().items():
        if ".layers." in name:
            used = config.experts.top_k if config.experts and site.weight.ndim == 3 else 1
            width += used * (site.in_features + site.out_features)
    scores = config.num_layers * config.num_heads * longest
    logits = min(tokens * config.vocab_size, kernels.choices().chunk_logits)
    return tokens * (4 * width + 2 * scores) * model.dtype.itemsize + 32 * logits


def cut(group: Group, share: float, targets: float) -> Group:
    """The first `share` of each row, of which the last `targets` share, or one, is in the loss."""
    rows = []
    for row in group:
        length = max(int((len(row.ids) - 1) * share), 1)
        weights = np.arange(length + 1) > length - max(math.ceil(length * targets), 1)
        rows.append(TokenRow(row.ids[: length + 1], weights.astype(np.float32)))
    return rows


class Gauge:
    """Runs stand-ins for a run's micro-batches, and changes nothing.

    `coming` is what the run will hold meanwhile and does not hold yet, such as AdamW's moments.
    With `accumulates`, a step has several batches, and so holds a sum of gradients.
    """

    def __init__(
        self,
        trainable: Trainable,
        objective: Objective[Any],
        gradients: Gradients,
        coming: int,
        accumulates: bool,
        check_cancel: Callable[[], None],
    ) -> None:
        self.model, self.objective = trainable.model, objective
        self.coming, self._accumulates, self._check_cancel = coming, accumulates, check_cancel
        self._trainable, self._masters = trainable, gradients.masters
        self._gradients: dict[bool, Gradients] = {}

    def peak(
        self, groups: Sequence[Group], training: bool, is_part: bool, bare: bool = False
    ) -> int:
        """The run's `peak_memory` if these rows are its worst, as a batch or as a part of one.

        `bare` leaves out the memory that the CPU's kernels keep, which grows in coarse steps.
        """
        # A sum of gradients is as large after the smallest rows as after any. It widens on adding.
        count = 1 if self._trainable.working_dtype() is mx.DTYPE_FLOAT32 else 2
        before = count if training and (is_part or self._accumulates) else 0
        passes = [*[[cut(groups[0], 0, 0)]] * before, groups]
        with limited(keep_pages, 0) as kept, ExitStack() as stack:  # 0 frees what is kept.
            stack.callback(keep_pages, 0)
            keep_pages(0 if bare else kept)
            for gradients in self._gradients.values():
                gradients.replays.forget()
            mx.clear_cache()
            mx.reset_peak_memory()
            with mx.random_stream(mx.random_key(0)):
                self.run((self._stand_in(each, training, is_part) for each in passes), training)
            return mx.get_peak_memory() + self.coming

    def run(self, micro_batches: Iterable[MicroBatch], training: bool) -> None:
        """Compute their loss, and in training its gradient, and drop both."""
        self._check_cancel()
        # One for each way of checkpointing, since a compiled one keeps its first.
        if (way := self.objective.checkpoint) not in self._gradients:
            on_gpu = self.model.device == mx.DEVICE_GPU
            self._gradients[way] = Gradients(self._trainable, self.objective, compiled=on_gpu)
            self._gradients[way].masters = self._masters
        if training:
            self._gradients[way].accumulate(micro_batches, lambda: mx.random_key(0))[2]()
        else:
            self._gradients[way].measure(micro_batches)
        mx.synchronize()

    def computed(self, groups: Sequence[Group]) -> int:
        """How many of these rows' tokens the model computes, since rows may share beginnings."""
        if self.model.layout.pads or self.objective.splitter.drops:
            return self.objective.splitter.size(groups)
        batch = self.model.make_batch([row for group in groups for row in group])
        return (batch.tokens if batch.distinct is None else batch.distinct).size

    def _stand_in(self, groups: Sequence[Group], training: bool, is_part: bool) -> MicroBatch:
        micro = self.objective.stand_in(groups, training)
        if is_part:
            (micro.places,) = self.objective.splitter.places([lengths_of(groups)])
        return micro
