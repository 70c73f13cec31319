"""Memory, native handles and the closure registry stay flat, without the cycle collector's help."""

import contextlib
import ctypes
import gc
import mmap
import os
import weakref
from pathlib import Path

import pytest

from pymlxc import core as mx, linalg, nn
from pymlxc.core import extra
from support.arrays import gradient

STATM = Path("/proc/self/statm")
# AddressSanitizer holds on to freed memory.
MEASURES_MEMORY = STATM.exists() and "asan" not in os.environ.get("LD_PRELOAD", "")
MOST_BYTES = 2**20
PR_SET_THP_DISABLE, PR_GET_THP_DISABLE = 41, 42


def prctl(option, value=0):
    return ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


@contextlib.contextmanager
def only_used_pages():
    """Make the resident size grow by just the memory that is newly used."""
    # Linux fills a heap's gaps with huge pages in its own time, even while the process sleeps.
    were_off = prctl(PR_GET_THP_DISABLE) > 0
    prctl(PR_SET_THP_DISABLE, True)
    # A leak could hide in memory that earlier tests freed and the process still holds.
    mx.synchronize(), mx.clear_cache()
    ctypes.CDLL(None).malloc_trim(0)
    yield
    prctl(PR_SET_THP_DISABLE, were_off)


@pytest.fixture(autouse=True)
def on_the_cpu_without_the_collector():
    gc.collect()
    gc.disable()
    with only_used_pages() if MEASURES_MEMORY else contextlib.nullcontext(), mx.using_device("cpu"):
        yield
    gc.enable()


def usage():
    mx.synchronize()
    pages = int(STATM.read_text().split()[1]) if MEASURES_MEMORY else 0
    return mx.live_handles(), mx.registered_closures(), pages * os.sysconf("SC_PAGE_SIZE")


def leaks(step, count):
    """Which of the three grow over `count` calls."""
    for _ in range(200):
        step()
    before = usage()
    for _ in range(count):
        step()
    growth = zip(
        ("handles", "closures", "memory"), before, usage(), (0, 0, MOST_BYTES), strict=True
    )
    return [name for name, old, new, allowed in growth if new - old > allowed]


def test_a_hundred_thousand_gradients():
    grad, x = mx.value_and_grad(lambda xs: [xs[0] * xs[0]]), mx.array(3.0)
    assert leaks(lambda: mx.eval(*grad.apply(x)[1]), 100_000) == []


def raising(xs):
    raise ValueError(xs[0] * 2)


def through_a_checkpoint(xs):
    return mx.checkpoint(lambda ys: [ys[0] * xs[0]])(xs)


@pytest.mark.parametrize(
    "fn",
    [
        raising,
        lambda xs: xs[0].reshape(7),
        lambda xs: None,
        mx.checkpoint(raising),
        through_a_checkpoint,
        mx.custom_vjp(list, lambda xs, *_: raising(xs)),
        lambda xs: mx.jvp(through_a_checkpoint, xs, xs)[1],
        mx.vmap(raising),
    ],
)
def test_error_paths_and_nested_transforms(fn):
    def step():
        with contextlib.suppress(ValueError, TypeError, RuntimeError):
            mx.eval(*gradient(lambda x: fn([x])[0], mx.ones(256)))

    assert leaks(step, 1500) == []


def test_gradients_of_trees_and_ops_with_several_results():
    def step():
        grads = extra.grad(lambda tree: extra.kron(*tree.values(), mx.ones(1)).sum())(
            {"x": mx.ones(4)}
        )
        mx.eval(*linalg.qr(extra.diag(grads["x"])), *linalg.svd(mx.eye(2)))
        extra.MetalKernelConfig().add_output_arg([1] * 64, mx.DTYPE_BOOL)
        with contextlib.suppress(linalg.LinAlgError):
            linalg.inv(mx.zeros((2, 2)))

    assert leaks(step, 1000) == []


def test_compiled_functions_go_with_their_traces():
    assert leaks(lambda: mx.compile_shapeless(lambda xs: -xs[0])(mx.ones(2)), 1500) == []


def test_a_loop_that_never_reads_and_has_an_unused_parameter():
    optimizer, params = nn.new_adamw(0.01), [mx.ones(256), mx.ones(256)]

    def step():
        params[:] = optimizer.step(params, gradient(lambda w, unused: w * w, *params))

    assert leaks(step, 2000) == []


@pytest.mark.parametrize("transform", [mx.value_and_grad, mx.compile_shapeless])
def test_a_function_that_refers_to_its_own_transform_is_collected(transform):
    class Owner:
        def loss(self, xs):
            self.kept = through_a_checkpoint(xs)
            return self.kept

    owner = Owner()
    owner.transformed = transform(owner.loss)
    owner.transformed(mx.array(1.0))
    owner = weakref.ref(owner)
    mx.gc()
    assert owner() is None


def test_a_planted_leak_is_seen():
    kept = []

    def step():
        gradient(lambda x: kept.extend(through_a_checkpoint([x])) or x, mx.array([1.0] * 4096))

    assert leaks(step, 2000)[:2] == ["handles", "closures"]
    assert leaks(lambda: kept.append(mx.from_bytes(bytes(2**20), [2**20], "uint8")), 100) == (
        ["handles", "memory"] if MEASURES_MEMORY else ["handles"]
    )


@pytest.mark.skipif(not MEASURES_MEMORY, reason="needs Linux's figure for resident memory")
def test_huge_pages_are_not_taken_for_a_leak():
    with mmap.mmap(-1, 2**29, mmap.MAP_PRIVATE) as region:
        with contextlib.suppress(OSError):  # This kernel has none.
            region.madvise(mmap.MADV_HUGEPAGE)
        places = iter(range(0, len(region), 2**21))

        def touch_a_page():
            region[next(places)] = 1

        assert leaks(touch_a_page, 8) == []
