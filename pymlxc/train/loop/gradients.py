"""From micro-batches to the summed loss and gradient of one step."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

from pymlxc import core as mx
from pymlxc.core import Array, kernels
from pymlxc.core.arrays import dtypes_among
from pymlxc.core.deep_graphs import WithRoomOnTheStack
from pymlxc.core.dropout import drawn_at
from pymlxc.core.head_start import taking_head_starts
from pymlxc.core.kernels.cpu import eval_directly, in_use
from pymlxc.core.kernels.cuda_replay import Replays
from pymlxc.models.batch import TokenBatch
from pymlxc.nn.joined import Masters, flattened, part
from pymlxc.train.loop.objective import MicroBatch, Objective
from pymlxc.train.loop.report import Totals
from pymlxc.tuning.trainable import Trainable

ArrayFunction = Callable[[list[Array]], list[Array]]
Presence = tuple[bool, ...]
Wait = Callable[[], None]


class Gradients:
    """Takes an objective's loss, with or without its gradient for what is trained."""

    def __init__(self, trainable: Trainable, objective: Objective[Any], compiled: bool) -> None:
        self._trainable = trainable
        self._objective = objective
        self._compiled = compiled
        self.masters = Masters([], [])
        self._calls: dict[Presence, ArrayFunction] = {}
        self._losses: dict[Presence, ArrayFunction] = {}
        self.replays = Replays()
        # Other blocks have too many plain ops between their kernels to gain by `eval_directly`. The
        # choice must not depend on the batch, or small ones would not predict a large one's peak.
        kinds = {(layer.mixer, layer.feed_forward) for layer in trainable.model.config.layers}
        self._is_direct = not compiled and in_use() and kinds == {("attention", "mlp")}
        # A user's loss may read a value, for which MLX would compute the first layers again.
        self._starts_early = self._is_direct and not objective.calls_user
        #: Whether only a micro-batch's first layers run until it is waited for. Its other kernels
        #: need the calling thread, which can thus build the update while the first ones run.
        self.puts_off = self._starts_early and objective.is_independent

    def weights(self) -> list[Array]:
        """The parameters' float32 values as flat runs, which is the form of the gradients."""
        self.masters = self.masters.of(self._trainable.values())
        return self.masters.runs

    def accumulate(
        self, micro_batches: Iterable[MicroBatch], next_key: Callable[[], Array]
    ) -> tuple[Totals, list[Array], Wait]:
        """Sum the losses and their gradients. Nothing is divided by the weight yet.

        The last micro-batch may still be running. The totals have its counts, and gain its
        sums when the returned function has waited for it. Gradients are added in float32, and a
        lone micro-batch's stay in the working dtype. If it `puts_off`, evaluate none before then.
        """
        runs = self.weights()
        totals = self._no_totals()
        summed: list[Array] = []
        wait: Wait = mx.eval
        for micro in micro_batches:
            wait()  # One micro-batch at a time, or their activations would all be alive at once.
            values: list[Array] = []
            if micro.batch is not None:
                if not micro.continues:
                    key = next_key()
                draws = key if micro.places is None else mx.concatenate([key, micro.places])
                with taking_head_starts(eval_directly if self._starts_early else None):
                    outputs = self._call(micro.batch, runs, draws, micro.extras)
                values, grads = outputs[: -len(runs)], outputs[: -len(runs) - 1 : -1]
                summed = list(map(_add_wide, summed, grads)) if summed else grads
                if not self.puts_off:
                    self._start(values, summed)
            self._count_in(totals, micro)
            wait = cache(partial(self._sum_in, totals, micro, values, *summed))
        return totals, summed or [mx.zeros_like(run) for run in runs], wait

    def measure(self, micro_batches: Iterable[MicroBatch]) -> Totals:
        """Sum the losses alone, without dropout."""
        totals = self._no_totals()
        for micro in micro_batches:
            values = [] if micro.batch is None else self._loss_of(micro.batch, micro.extras)
            self._eval_directly(*values)
            self._count_in(totals, micro)
            self._sum_in(totals, micro, values)
        return totals

    def _call(
        self, batch: TokenBatch, runs: list[Array], key: Array, extras: list[Array]
    ) -> list[Array]:
        presence = tuple(array is not None for array in batch)
        if presence not in self._calls:
            call = _gradient_call(
                self._trainable, self._objective, presence, len(runs), self._compiled
            )
            # Splitting reads where the rows begin, which a compiled function cannot do.
            is_split = batch.first is not None and kernels.choices().splits_rows
            call = _compile(call) if self._compiled and not is_split else call
            self._calls[presence] = WithRoomOnTheStack(call)
        arrays = [*runs, key, *(a for a in batch if a is not None), *extras]
        if self._compiled:
            return self.replays.run(self._calls[presence], arrays)
        return self._calls[presence](arrays)

    def _loss_of(self, batch: TokenBatch, extras: list[Array]) -> list[Array]:
        """Recorded, it works in the steps' memory. Op by op, its peak would depend on timing."""
        is_recorded = self._compiled and self.replays.takes(self.weights())
        if not is_recorded or self._objective.calls_user:
            return self._objective.loss(batch, extras)
        params, key = self._trainable.values(), mx.random_key(0)
        arrays = [*params, key, *(a for a in batch if a is not None), *extras]
        presence = tuple(array is not None for array in batch)
        if presence not in self._losses:
            loss = partial(_loss, self._trainable, self._objective, presence, len(params))
            self._losses[presence] = WithRoomOnTheStack(_compile(loss))
        return self.replays.run(self._losses[presence], arrays)

    def _start(self, values: list[Array], gradients: Sequence[Array]) -> None:
        # Last layers first. Taken together, weights' gradients would all come at the end,
        # and keep every layer's activations until then.
        for run in reversed(gradients):
            self._eval_directly(*values, run)
            mx.eval_async(*values, run)

    def _eval_directly(self, *outputs: Array) -> None:
        if self._is_direct:
            eval_directly(*outputs)

    def _no_totals(self) -> Totals:
        names = ("loss", *self._objective.metrics, *self._objective.tallies)
        return Totals(dict.fromkeys(names, 0.0), dict.fromkeys(names, 0.0))

    def _sum_in(
        self, totals: Totals, micro: MicroBatch, values: list[Array], *gradients: Array
    ) -> None:
        if self.puts_off and values:
            self._start(values, gradients)
        mx.eval(*values, *gradients)
        names = ("loss", *self._objective.metrics)
        for name, value in zip(names, values, strict=False):
            totals.add(name, float(value.item()), 0.0)
        if micro.observe is not None:
            micro.observe(values[len(names) :])

    def _count_in(self, totals: Totals, micro: MicroBatch) -> None:
        for name in ("loss", *self._objective.metrics):
            totals.add(name, 0.0, micro.counts.get(name, micro.weight))
        for name, (total, count) in micro.tallies.items():
            totals.add(name, total, count)
        totals.tokens += micro.tokens
        totals.samples += micro.samples


def _add_wide(total: Array, grad: Array) -> Array:
    return total.astype(mx.DTYPE_FLOAT32) + grad


def _gradient_call(
    trainable: Trainable, objective: Objective[Any], presence: Presence, count: int, compiled: bool
) -> ArrayFunction:
    """`[*runs, key, *batch, *extras] -> [*sums, *gradients]`, a pure function of arrays.

    There are `count` runs, whose gradients come last first, as they are best computed.
    `presence` says which of the batch's optional arrays are present.
    The key of a part of a batch is followed by the part's `places`.
    """
    shapes = [param.shape for param in trainable.values()]
    loss = partial(_loss, trainable, objective, presence, len(shapes))
    grad = mx.value_and_grad(loss, *range(len(shapes)))

    def call(arrays: list[Array]) -> list[Array]:
        # A checkpointed layer runs again after `_loss` has returned. It is given the first run's
        # weights then, but only in place of arrays of the same dtype.
        dtype = trainable.working_dtype()
        params = trainable.values()
        needs_cast = dtypes_among(params) != {dtype}
        cast = (p if p.dtype is dtype else p.astype(dtype) for p in params)
        with trainable.using(list(cast)) if needs_cast else nullcontext():
            # Float32 parameters are the runs' parts already. The model would keep narrower copies.
            if compiled or needs_cast or dtype is not mx.DTYPE_FLOAT32:
                # One cast for all the weights, in place of one in each layer.
                params = part([run.astype(dtype) for run in arrays[:count]], shapes)
            key, *others = arrays[count:]
            key, places = mx.split(key, [2]) if key.size > 2 else (key, None)
            with drawn_at(places):
                values, grads = grad.apply(*params, key, *others)
        return [*values, *reversed(flattened(grads))]

    return call


def _loss(
    trainable: Trainable,
    objective: Objective[Any],
    presence: Presence,
    count: int,
    arrays: list[Array],
) -> list[Array]:
    key, *others = arrays[count:]
    remaining = iter(others)
    parts: list[Any] = [next(remaining) if present else None for present in presence]
    with trainable.using(arrays[:count]), mx.random_stream(key):
        return objective.loss(TokenBatch(*parts), list(remaining))


def _compile(function: ArrayFunction) -> ArrayFunction:
    compiled = mx.compile_shapeless(function, False)

    def call(arrays: list[Array]) -> list[Array]:
        with mx.random_stream(mx.random_key(0)):  # A compiled call draws a key, which goes unused.
            return compiled.call(*arrays)

    return call
