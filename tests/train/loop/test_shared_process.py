"""A run shares MLX's limits, and its one report of a failure, with the rest of the process."""

import itertools
import resource
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from pymlxc import core as mx
from pymlxc.common.errors import MLXError
from pymlxc.core.arrays import ops
from pymlxc.core.kernels.cpu import in_use, keep_pages
from pymlxc.train.loop.gradients import Gradients
from pymlxc.train.loop.memory import bounded_cache
from pymlxc.train.loop.sizing.room import held_to
from support.runs import NextToken, make_trainer, weights

needs_kernels = pytest.mark.skipif(not in_use(), reason="there are no CPU kernels")


def limits():
    def read(setter):
        setter(found := setter(0))
        return found

    return [read(mx.set_cache_limit), read(mx.set_memory_limit), read(keep_pages)]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_runs_that_overlap_may_end_in_any_order(order):
    before, runs = limits(), [ExitStack() for _ in order]
    for run, size in zip(runs, ("900GB", "800GB", "700GB"), strict=True):
        run.enter_context(bounded_cache(0, on_gpu=False))
        run.enter_context(held_to(size))
    for index in order:
        cache, _, kept = limits()
        assert cache <= 128 << 20
        assert kept == sys.maxsize or not in_use()
        runs[index].close()
    assert limits() == before


@pytest.mark.parametrize("fault", [MemoryError, MLXError])
def test_a_failure_that_surfaces_in_preparing_the_next_batch_undoes_the_step(model, fault):
    calls = itertools.count()

    class Told(NextToken):
        is_independent = True

        def prepare(self, items, training):
            if next(calls) == 2:  # the third batch, while the second step runs
                raise fault("of the running step")
            return super().prepare(items, training)

    unbroken, trainer = make_trainer(model).run(), make_trainer(model, objective=Told)
    with pytest.raises(fault, match="of the running step"):
        trainer.run()
    assert trainer.step == trainer.report.updates == 1
    np.testing.assert_allclose(weights(trainer.resume()), weights(unbroken), atol=1e-6)


def fail_in_a_kernel():
    """Leaves no room for the gigabyte into which the kernel copies its input."""
    total = ops.pymlxc_square_sum(mx.broadcast_to(mx.ones(1), (2**14, 2**14)))
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    usual = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + 2**28, usual[1]))
    try:
        with pytest.raises(MemoryError):
            mx.eval(total)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, usual)


@needs_kernels
@pytest.mark.cpu_only
def test_a_step_is_undone_if_another_caller_took_a_kernels_failure(model, monkeypatch):
    unbroken, accumulate, calls = make_trainer(model).run(), Gradients.accumulate, itertools.count()

    def beside_a_bystander(*call):
        result = accumulate(*call)
        if next(calls) == 1:
            fail_in_a_kernel()
        return result

    monkeypatch.setattr(Gradients, "accumulate", beside_a_bystander)
    trainer = make_trainer(model)
    with pytest.raises(MemoryError, match="in a CPU kernel"):
        trainer.run()
    assert trainer.step == trainer.report.updates == 1
    np.testing.assert_array_equal(weights(trainer.resume()), weights(unbroken))
