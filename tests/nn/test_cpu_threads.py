"""How many threads the CPU's kernels get."""

import pytest

from pymlxc import core as mx
from support.arrays import output_of, run_python

pytestmark = [
    pytest.mark.cpu_only,
    pytest.mark.skipif(mx.provider_info()["kernels"] == "off", reason="there are no CPU kernels"),
]


def test_the_environment_and_affinity_choose_kernels_and_threads():
    report = """
        import os, pymlxc
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        info = pymlxc.provider_info()
        print(info["kernels"] == "off", info["threads"], info["blas"].split()[0])
    """
    assert output_of(report, PYMLXC_NUM_THREADS="") == "False 1 OpenBLAS"
    assert output_of(report, PYMLXC_KERNELS="0", PYMLXC_NUM_THREADS="3") == "True 3 OpenBLAS"


@pytest.mark.parametrize(("setting", "threads"), [("", "1"), ("3", "3")])
def test_a_quota_limits_only_the_default(setting, threads):
    program = """
        from pymlxc.core.kernels import cpu
        cpu.cpu_quota = lambda: 1
        cpu._start()  # The count is fixed only at its first use.
        print(cpu.provider_info()["threads"])
    """
    assert output_of(program, PYMLXC_NUM_THREADS=setting) == threads


@pytest.mark.parametrize("setting", [64, 65])
def test_asking_for_more_than_the_most_is_reported(setting):
    program = "import pymlxc; print(pymlxc.provider_info()['threads'])"
    done = run_python(program, PYMLXC_NUM_THREADS=str(setting))
    assert done.stdout.strip() == "64"
    assert ("at most 64 threads are used" in done.stderr) == (setting > 64)


def test_kernels_make_do_with_the_threads_that_would_start():
    program = """
        import ctypes, resource, numpy as np
        from pymlxc import core as mx, nn
        x = mx.from_numpy(np.ones((300, 300), np.float32))
        mx.eval(mx.ones(2))  # MLX starts its own thread.
        libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(256)
        libc.pthread_attr_init(attributes)
        libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(2**30))
        libc.pthread_setattr_default_np(attributes)
        with open("/proc/self/statm") as sizes:
            used = int(sizes.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 3 * 2**30 - 2**26,) * 2)  # for two stacks
        print({float(nn.Linear(x).forward(x).numpy().mean()) for _ in range(20)})
    """
    done = run_python(program, PYMLXC_NUM_THREADS="8")
    assert (done.returncode, done.stdout.strip()) == (0, "{300.0}"), done.stderr
    assert done.stderr.count("using 3 of 8 CPU threads") == 1
