"""Threads, forks, exit and import."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pymlxc import core as mx, nn
from pymlxc.common.errors import MLXError
from pymlxc.core import loader
from pymlxc.core.native import BUILD
from support.arrays import close, gradient, output_of, rand, run_python


def in_threads(fn, *arguments):
    with ThreadPoolExecutor(len(arguments)) as pool:
        return list(pool.map(fn, arguments))


def train(weight):
    optimizer, params, x = nn.new_adamw(0.1), [weight], rand(8, 4)
    for _ in range(30):
        grads = gradient(lambda w: mx.checkpoint(lambda xs: mx.tanh(xs[0] @ w))([x])[0], *params)
        params = optimizer.step(params, grads)
    return params[0]


def test_load_on_one_thread_train_on_others_and_read_on_the_first():
    weights = [rand(4, 4, seed=seed) for seed in range(3)]
    close(in_threads(train, *weights), list(map(train, weights)), 0)


@pytest.mark.bundled_only
def test_lazy_arrays_cross_threads():
    (result,) = in_threads(lambda lazy: lazy * 3, mx.ones(2) * 2)
    assert result.tolist() == [6, 6]


def test_evaluating_while_another_thread_is_in_a_backward_rule():
    def backward(primals, seeds, outputs):
        assert in_threads(lambda n: (mx.ones(2) + n).tolist(), 1) == [[2, 2]]
        return seeds

    gradient(lambda x: mx.custom_vjp(list, backward)([x])[0], mx.ones(2))


def test_each_thread_gets_its_own_message():
    barrier = threading.Barrier(2)

    def messages(length):
        barrier.wait()
        for _ in range(500):
            with pytest.raises(MLXError, match=f"size {length} into"):
                mx.ones(length).reshape(2)

    in_threads(messages, 3, 5)


def test_freeing_an_array_that_another_thread_is_using():
    program = """
        import sys, threading
        from pymlxc import core as mx
        sys.setswitchinterval(1e-5)
        shared, done = mx.array([1.0] * 5000), threading.Event()

        def replace():
            while not done.is_set():
                mx.free(shared)
                shared.set(mx.array([1.0] * 5000))

        threading.Thread(target=replace).start()
        seen = set()
        for _ in range(300):
            try:
                seen.add(float((shared + shared).numpy().sum() + shared.numpy().sum()))
            except ValueError:
                pass
        done.set()
        print(seen - {15000.0})
    """
    assert output_of(program) == "set()"


def test_a_forked_child_raises_at_once_and_exits():
    program = """
        import os, sys
        from pymlxc import core as mx
        x = mx.ones(2) * 2
        mx.eval(x)
        if not os.fork():
            try:
                (x + x).tolist()
            except RuntimeError as error:
                sys.exit(7 if "spawn" in str(error) else 1)
        print(os.waitstatus_to_exitcode(os.wait()[1]), (x + x).tolist())
    """
    assert output_of(program) == "7 [4.0, 4.0]"


def test_a_child_forked_before_the_first_op_works():
    program = """
        import os
        from pymlxc import core as mx
        if os.fork():
            os.wait()
        else:
            print(mx.ones(2).sum().float())
    """
    assert output_of(program) == "2.0"


@pytest.mark.parametrize(
    "work",
    [
        "mx.eval(x @ x)",
        "mx.eval_async(x @ x); mx.synchronize()",
        "mx.value_and_grad(lambda xs: time.sleep(0.001) or xs[0].sum())(x)",
        "mx.value_and_grad(mx.checkpoint(lambda xs: (xs[0] * x).sum()))(x)",
    ],
)
def test_exit_with_daemon_threads_at_work(work):
    program = f"""
        import threading, time
        from pymlxc import core as mx

        def loop():
            x = mx.ones((100, 100))
            while True:
                {work}

        for _ in range(2):
            threading.Thread(target=loop, daemon=True).start()
        time.sleep(0.1)
    """
    done = run_python(program)
    assert (done.returncode, done.stderr) == (0, "")


def test_exit_with_work_under_way():
    program = """
        from pymlxc import core as mx
        x = mx.ones((300, 300))
        compiled = mx.compile_shapeless(lambda xs: xs[0] @ xs[0])
        mx.eval_async(*compiled(x @ x))
    """
    assert output_of(program) == ""


def test_import_loads_no_optional_dependency():
    program = """
        import sys, pymlxc
        pymlxc.new_adamw(), pymlxc.load_model, pymlxc.zeros(2).tolist()
        print(*sys.modules)
    """
    optional = {"tokenizers", "jinja2", "huggingface_hub", "tqdm", "gguf", "torch", "transformers"}
    assert not {*optional, "mlx.core"} & set(output_of(program).split())


@pytest.mark.bundled_only
def test_a_wrong_or_absent_libmlx_is_named_before_any_call(monkeypatch, tmp_path):
    with pytest.raises(ImportError, match=rf"needs libmlx 9\.9, but .*libmlx.* is {mx.version()}"):
        loader.load_extension({**BUILD, "mlx": "9.9"})
    with monkeypatch.context() as patch:
        patch.setattr("sys.path", [str(tmp_path)])
        with pytest.raises(ImportError, match=f"found none .tried {tmp_path}"):
            loader.load_extension(BUILD)
