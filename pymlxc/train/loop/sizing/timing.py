"""How long a run would take, from the times of a few of its own batches."""

import time
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from pymlxc import core as mx
from pymlxc.nn.adamw import Moments
from pymlxc.train.loop.objective import Item
from pymlxc.train.loop.sizing.run import Run
from pymlxc.train.loop.sizing.survey import Survey
from pymlxc.tuning.step import Step

_MOST_BATCHES = 3
_ENOUGH_SECONDS = 5.0


class _Times(NamedTuple):
    """Seconds for one batch."""

    first: float  # to prepare it, with a reference or a teacher to ask
    again: float  # to prepare it in a later epoch
    compute: float
    compile: float  # what a GPU spends once on each shape


def training_seconds(run: Run[Item]) -> float:
    """Of the steps that are left."""
    found, steps = run.training, run.remaining.steps
    if not steps:
        return 0.0
    batches = len(found.batches) * steps / run.remaining.steps_read
    times = _typical(run, found, training=True)
    new = min(batches, len(run.data.epoch(0)))
    passes = run.objective.passes
    preparing = new * times.first + (batches - new) * times.again
    computing = passes * (batches * times.compute + steps * _update_seconds(run))
    return preparing + computing + len(set(found.sizes)) * times.compile


def validation_seconds(run: Run[Item], validations: int) -> float:
    """Of so many validations."""
    found = run.validation
    if not (validations and found.batches):
        return 0.0
    times = _typical(run, found, training=False)
    once = times.first + (validations - 1) * times.again + validations * times.compute
    return len(found.batches) * once + len(set(found.sizes)) * times.compile


def _typical(run: Run[Item], found: Survey[Item], training: bool) -> _Times:
    """Those of the mean batch, from the ones nearest to it. All ranks take the same ones."""
    mean, first_epoch = fmean(found.tokens), run.data.epoch(0) if training else run.data.validation
    # A reference scores each row in the batch in which the first epoch has it.
    nearby = [first_epoch[at] for at in range(min(len(first_epoch), 64))]
    nearby.sort(key=lambda items: abs(run.objective.tokens_in(items) - mean))
    began, taken, tokens = time.perf_counter(), [], 0
    for items in nearby[:_MOST_BATCHES]:
        taken.append(_times(run, items, training))
        tokens += run.objective.tokens_in(items)
        if run.ranks.any(time.perf_counter() - began > _ENOUGH_SECONDS):
            break
    first, again, compute, compiling = map(sum, zip(*taken, strict=True))
    scale = mean / tokens if tokens else 1 / len(taken)
    return _Times(first * scale, again * scale, compute * scale, compiling / len(taken))


def _times(run: Run[Item], items: Sequence[Item], training: bool) -> _Times:
    def timed(computes: bool) -> tuple[float, float]:
        began = time.perf_counter()
        prepared = list(run.prepare([items], training))
        ready = time.perf_counter()
        if computes:
            run.gauge.run(prepared, training)
        return ready - began, time.perf_counter() - ready

    first, compute = timed(True)
    if run.model.device == mx.DEVICE_GPU:
        again, warm = timed(True)
        return _Times(first, again, warm, max(compute - warm, 0))
    return _Times(first, timed(False)[0] if run.objective.remembers else first, compute, 0.0)


def _update_seconds(run: Run[Item]) -> float:
    """From an update of a quarter of the parameters, which takes the memory of their gradient."""
    size = max(min(run.parameters // 4, 2**24), 1)
    step = Step(run.settings.adamw, run.settings.max_grad_norm)
    params, grads = [mx.zeros((size,))], [mx.ones((size,))]
    state = Moments.of(params)
    for _ in range(2):  # The first also makes the arrays.
        began = time.perf_counter()
        params, state, *_ = step(params, state, grads, 0.0, mx.array(1.0))
        mx.eval(*params, *state.m, *state.v)
    return (time.perf_counter() - began) * run.parameters / size
