"""From micro-batches to the summed loss and gradient of one step."""

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

from pymlxc import core as mx
from pymlxc.api.models.adapter import LoRAAdapter
from pymlxc.core import Array
from pymlxc.models.batch import TokenBatch
from pymlxc.nn.joined import Joiner, join, part
from pymlxc.nn.lora import working_dtype
from pymlxc.train.loop.objective import MicroBatch, Objective
from pymlxc.train.loop.report import Totals

ArrayFunction = Callable[[list[Array]], list[Array]]
Layout = tuple[bool, ...]
Wait = Callable[[], None]


class Gradients:
    """Takes an objective's loss, with or without its gradient for an adapter's weights."""

    def __init__(self, adapter: LoRAAdapter, objective: Objective[Any], compiled: bool) -> None:
        self._adapter = adapter
        self._objective = objective
        self._compiled = compiled
        self._joiner = Joiner()
        self._calls: dict[Layout, ArrayFunction] = {}

    def weights(self) -> list[Array]:
        """The adapter's weights as the flat runs of `join`, which is the form of the gradients."""
        return self._joiner.join(self._adapter.all_trainable_params())

    def parted(self, runs: list[Array]) -> list[Array]:
        """Flat runs as the adapter's own arrays."""
        return self._joiner.part(runs, self._adapter.all_trainable_params())

    def accumulate(
        self, micro_batches: Iterable[MicroBatch], next_key: Callable[[], Array]
    ) -> tuple[Totals, list[Array], Wait]:
        """Sum the losses and their float32 gradients. Nothing is divided by the weight yet.

        The last micro-batch is still being computed. The totals have its counts, and gain its
        sums when the returned function has waited for it.
        """
        runs = self.weights()
        totals = self._no_totals()
        summed: list[Array] = []
        wait: Wait = mx.eval
        for micro in micro_batches:
            wait()  # One micro-batch at a time, or their activations would all be alive at once.
            values: list[Array] = []
            if micro.batch is not None:
                outputs = self._call(micro.batch, runs, next_key(), micro.extras)
                values, grads = outputs[: -len(runs)], outputs[-len(runs) :]
                summed = [a + b for a, b in zip(summed, grads, strict=True)] if summed else grads
                mx.eval_async(*values, *summed)
            self._count_in(totals, micro)
            wait = cache(partial(self._sum_in, totals, micro, values, *summed))
        return totals, summed or [mx.zeros_like(run) for run in runs], wait

    def measure(self, micro_batches: Iterable[MicroBatch]) -> Totals:
        """Sum the losses alone, without dropout."""
        totals = self._no_totals()
        for micro in micro_batches:
            values = [] if micro.batch is None else self._objective.loss(micro.batch, micro.extras)
            self._count_in(totals, micro)
            self._sum_in(totals, micro, values)
        return totals

    def _call(
        self, batch: TokenBatch, runs: list[Array], key: Array, extras: list[Array]
    ) -> list[Array]:
        layout = tuple(array is not None for array in batch)
        if layout not in self._calls:
            call = _gradient_call(self._adapter, self._objective, layout, len(runs))
            self._calls[layout] = _compile(call) if self._compiled else call
        return self._calls[layout]([*runs, key, *(a for a in batch if a is not None), *extras])

    def _no_totals(self) -> Totals:
        names = ("loss", *self._objective.metrics, *self._objective.tallies)
        return Totals(dict.fromkeys(names, 0.0), dict.fromkeys(names, 0.0))

    def _sum_in(
        self, totals: Totals, micro: MicroBatch, values: list[Array], *gradients: Array
    ) -> None:
        mx.eval(*values, *gradients)
        names = ("loss", *self._objective.metrics)
        for name, value in zip(names, values, strict=False):
            totals.add(name, float(value.item()), 0.0)
        if micro.observe is not None:
            micro.observe(values[len(names) :])

    def _count_in(self, totals: Totals, micro: MicroBatch) -> None:
        for name in ("loss", *self._objective.metrics):
            totals.add(name, 0.0, micro.weight)
        for name, (total, count) in micro.tallies.items():
            totals.add(name, total, count)
        totals.tokens += micro.tokens
        totals.samples += micro.samples


def _gradient_call(
    adapter: LoRAAdapter, objective: Objective[Any], layout: Layout, count: int
) -> ArrayFunction:
    """`[*runs, key, *batch, *extras] -> [*sums, *gradients]`, a pure function of arrays.

    There are `count` runs. `layout` says which of the batch's optional arrays are present.
    """
    grad = mx.value_and_grad(partial(_loss, adapter, objective, layout, count), *range(count))

    def call(arrays: list[Array]) -> list[Array]:
        # A checkpointed layer runs again after `_loss` has returned. It is given the first run's
        # weights then, but only in place of arrays of the same dtype.
        dtype = working_dtype(adapter.model.dtype)
        own = adapter.all_trainable_params()
        with adapter.using([p if p.dtype is dtype else p.astype(dtype) for p in own]):
            values, grads = grad.apply(*arrays)
        return [*values, *grads]

    return call


def _loss(
    adapter: LoRAAdapter, objective: Objective[Any], layout: Layout, count: int, arrays: list[Array]
) -> list[Array]:
    key, *others = arrays[count:]
    remaining = iter(others)
    parts: list[Any] = [next(remaining) if present else None for present in layout]
    # One cast for all the weights, in place of one in each layer.
    runs = [run.astype(working_dtype(adapter.model.dtype)) for run in arrays[:count]]
    params = part(runs, [param.shape for param in adapter.all_trainable_params()])
    with adapter.using(params), mx.random_stream(key):
        return objective.loss(TokenBatch(*parts), list(remaining))


def _compile(function: ArrayFunction) -> ArrayFunction:
    compiled = mx.compile_shapeless(function, False)
    return lambda arrays: compiled.call(*arrays)


def add_penalty(
    params: list[Array], grads: list[Array], totals: Totals, strength: float
) -> list[Array]:
    """Add go-mlx's `lambda * sum of mean(p^2)` to a step's summed loss and gradients."""
    scale = strength * totals.weight
    wide = [param.astype(mx.DTYPE_FLOAT32) for param in params]
    penalty = mx.stack([(param * param).sum() / param.size for param in wide]).sum()
    totals.add("loss", scale * float(penalty.item()), 0.0)
    slopes = join([param * (2 * scale / param.size) for param in wide])
    return [grad + slope for grad, slope in zip(grads, slopes, strict=True)]
