"""Native errors, exceptions in callbacks, Ctrl-C, and the limits of memory and stack."""

import traceback

import pytest

from pymlxc import core as mx
from pymlxc.common.errors import MLXError
from pymlxc.core import trace
from support.arrays import close, gradient, output_of, rand
from support.fuzz import failures


def only_backward(fn):
    return mx.custom_vjp(list, lambda xs, seeds, _: [fn(xs)[0] * 0 + seeds[0]])


WRAPPERS = {
    "grad": lambda fn: lambda xs: gradient(lambda x: fn([x])[0], *xs),
    "vjp": lambda fn: lambda xs: mx.vjp(fn, xs, xs)[1],
    "jvp": lambda fn: lambda xs: mx.jvp(fn, xs, xs)[1],
    "vmap": lambda fn: lambda xs: [mx.vmap(fn)([xs[0][None]])[0][0]],
    "checkpoint": mx.checkpoint,
    "compile": lambda fn: lambda xs, compiled=mx.compile_shapeless(fn): compiled(*xs),  # noqa: B008
    "custom rule": lambda fn: WRAPPERS["grad"](only_backward(fn)),
}


def test_a_native_error_carries_mlxs_message_and_the_next_call_works():
    with pytest.raises(MLXError, match=r"\(2,3\).*\(4,5\)"):
        rand(2, 3) @ rand(4, 5)
    with pytest.raises(MLXError, match="group size 7"):
        mx.quantize(rand(2, 64), 7)
    assert (mx.ones(2) @ mx.ones(2)).float() == 2


@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("inner", WRAPPERS)
@pytest.mark.parametrize("outer", ["grad", "jvp", "checkpoint", "compile"])
def test_a_callbacks_exception_reaches_the_caller_as_it_is(outer, inner, kind):
    pending = [kind("first"), kind("second")]

    def failing(xs):
        if pending:
            raise pending[0]
        return [xs[0] * xs[0]]

    fn = WRAPPERS[outer](WRAPPERS[inner](failing))
    while pending:
        with pytest.raises(kind) as caught:
            fn([mx.ones(2)])
        assert caught.value is pending.pop(0)
        assert traceback.extract_tb(caught.tb)[-1].name == "failing"
    assert not trace.is_tracing()
    assert fn([mx.ones(2)])[0].shape == (2,)


def test_an_exception_during_recomputation_reaches_the_caller():
    results = iter([1, 0])
    with pytest.raises(ZeroDivisionError):
        gradient(lambda x: mx.checkpoint(lambda xs: 1 / next(results) * xs[0])([x])[0], rand(2))


def test_a_callback_may_catch_an_inner_failure_and_free_its_inputs():
    def fn(x):
        with pytest.raises(MLXError):
            gradient(lambda y: y.reshape(7), x)
        square = x * x
        mx.free(x)
        return square

    close(gradient(fn, mx.ones(2)), [[2, 2]])


def test_every_real_interrupt_arrives_and_leaves_nothing_behind():
    program = """
        import os, random, signal, threading, time
        from pymlxc import core as mx
        from pymlxc.core import trace

        signal.signal(signal.SIGINT, signal.default_int_handler)
        x, armed = mx.array(3.0), threading.Semaphore(0)
        grad = mx.value_and_grad(lambda xs: mx.checkpoint(lambda ys: ys[0] * xs[0])(xs))

        def interrupt():
            while armed.acquire():
                time.sleep(random.uniform(0, 0.001))
                os.kill(os.getpid(), signal.SIGINT)

        threading.Thread(target=interrupt, daemon=True).start()
        for _ in range(300):
            try:
                armed.release()
                while True:
                    assert grad(x)[1][0].float() == 6
            except KeyboardInterrupt:
                assert not trace.is_tracing()
        slope = grad(x)[1][0].float()
        grad.free()
        print(slope, mx.registered_closures())
    """
    assert output_of(program) == "6.0 0"


def test_an_array_larger_than_memory_is_refused():
    with pytest.raises(MemoryError, match="GB does not fit in memory"):
        mx.zeros((2**24, 1)) + mx.zeros(2**24)


@pytest.mark.bundled_only
@pytest.mark.cpu_only
def test_an_intermediate_larger_than_memory_raises_at_evaluation():
    program = """
        from pymlxc import core as mx
        x = mx.ones((1, 1, 2**23, 1))
        try:
            mx.eval(mx.scaled_dot_product_attention(x, x, x, 1.0))
        except MemoryError:
            print(mx.ones(2).sum().float(), mx.get_active_memory() < 2**30)
    """
    assert output_of(program) == "2.0 True"


@pytest.mark.cpu_only
@pytest.mark.parametrize("evaluate", ["eval", "eval_async"])
def test_what_a_failed_evaluation_had_begun_can_still_be_read(evaluate):
    program = f"""
        from pymlxc import core as mx
        begun = mx.ones((2, 2, 2), mx.DTYPE_FLOAT64) * 2
        refused = mx.gather_mm(begun, begun, None, mx.array([0, 1]))
        try:
            mx.{evaluate}(refused)
        except RuntimeError:
            print(begun.numpy().sum())
    """
    assert output_of(program) == "16.0"


def test_a_chain_too_long_for_the_stack_is_refused():
    program = """
        import threading
        from pymlxc import core as mx

        def chain(xs):
            for _ in range(length):
                xs = [mx.sin(*xs)]
            return xs

        def derivative(fn):
            return lambda xs: mx.value_and_grad(fn)(*xs)[1]

        def attempts():
            global length
            first, compiled = derivative(chain), lambda xs: mx.compile_shapeless(chain)(*xs)
            fourth = derivative(derivative(derivative(first)))
            for fn, length in [(chain, 20000), (first, 900), (first, 20000), (compiled, 20000),
                               (fourth, 900)]:
                try:
                    mx.eval(*fn([mx.array(0.5)]))
                    print("ran")
                except RuntimeError as error:
                    print("refused" if "stack" in str(error) else error)

        threading.stack_size(2**20)
        threading.Thread(target=attempts).start()
    """
    assert output_of(program).split() == ["ran", "ran", "refused", "refused", "refused"]


@pytest.mark.bundled_only
def test_a_long_chain_of_plain_nodes_is_counted_and_runs():
    """By its ops alone, the compiled gradient of a deep model would seem too long."""
    program = """
        import threading
        from pymlxc import core as mx

        def chain(xs):
            for _ in range(2500):
                xs = [mx.negative(*xs)]
            return xs

        threading.stack_size(2**20)
        gradient = mx.value_and_grad(chain)
        threading.Thread(target=lambda: print(gradient(mx.array(0.5))[1][0].item())).start()
    """
    assert output_of(program) == "1.0"


@pytest.mark.cpu_only  # It fills the C heap, where a GPU build keeps no array.
def test_odd_arguments_crash_nothing():
    assert list(failures(0, 2000)) == []
