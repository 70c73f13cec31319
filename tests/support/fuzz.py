"""A seeded fuzz of the public array API: any call may raise, but none may crash or hang.

`PYTHONPATH=tests python -m support.fuzz FIRST LAST` runs those cases and lists the ones that fail.
Each case runs twice, on a heap filled with different bytes, so a result that holds uninitialised or
foreign memory shows as a difference.
"""

import ctypes
import os
import platform
import signal
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

from pymlxc import core as mx
from support.fuzz_cases import Case

SECONDS_PER_CASE = 20
MOST_ELEMENTS_READ = 100_000
REFUSALS = (ValueError, TypeError, LookupError, ArithmeticError, RuntimeError, MemoryError, OSError)
M_PERTURB = -6


def arrays_in(value):
    if isinstance(value, mx.Array):
        return [value]
    return [a for v in value for a in arrays_in(v)] if isinstance(value, list | tuple) else []


def transformed(case):
    """The case's results, through its transform of the array arguments that it varies."""
    if not case.transform:
        return arrays_in(case.function(*case.arguments))
    inputs = [case.arguments[i] for i in case.varied]

    def call(arrays):
        given = dict(zip(case.varied, arrays, strict=True))
        return arrays_in(case.function(*(given.get(i, a) for i, a in enumerate(case.arguments))))

    def backward(arrays, fn=call):
        return mx.vjp(fn, arrays, [mx.ones_like(output) for output in fn(arrays)])[1]

    def forward(fn):
        return mx.jvp(fn, inputs, [mx.ones_like(array) for array in inputs])[1]

    def exported():
        mx.export_function("f.mlxfn", mx.Closure(call), inputs)
        return mx.import_function("f.mlxfn")(*inputs)

    return {
        "vjp": lambda: backward(inputs),
        "jvp": lambda: forward(call),
        "vjp of vjp": lambda: backward(inputs, backward),
        "jvp of vjp": lambda: forward(backward),
        "checkpoint": lambda: backward(inputs, mx.checkpoint(call)),
        "vmap": lambda: mx.vmap(call, case.axis)([mx.stack([a, a], case.axis) for a in inputs]),
        "export": exported,
    }[case.transform]()


def outcome(number, filler):
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_PERTURB, filler)
    mx.seed(0)
    try:
        results = transformed(Case(number))
        small = [array for array in results if array.size <= MOST_ELEMENTS_READ]
        mx.eval(*small)
        return [array.bytes() for array in small]
    except REFUSALS:
        return None


def work(first, last):
    """Print each case's number before it runs, and a line for each that misbehaves."""
    warnings.simplefilter("ignore")
    mx.set_default_device("cpu")
    mx.set_cache_limit(0)
    for number in range(first, last):
        print(number, flush=True)
        signal.alarm(SECONDS_PER_CASE)
        try:
            if outcome(number, 0x55) != outcome(number, 0xBE):
                print(number, "depends on what was in memory")
        except Exception as error:
            print(number, f"raised {error!r}")


def failures(first, last):
    """Run the cases in child processes, going on after each crash."""
    search = os.pathsep.join([str(Path(__file__).parents[1]), *map(os.path.abspath, sys.path)])
    tunables = "glibc.malloc.tcache_count=0"  # That cache hands out memory without filling it.
    environment = {**os.environ, "PYTHONPATH": search, "GLIBC_TUNABLES": tunables}
    while first < last:
        program = f"from support.fuzz import work; work({first}, {last})"
        with tempfile.TemporaryDirectory() as folder:
            done = subprocess.run(
                [sys.executable, "-c", program],
                cwd=folder,
                env=environment,
                capture_output=True,
                text=True,
            )
        lines = [line.partition(" ") for line in done.stdout.splitlines() if line[:1].isdigit()]
        assert lines, done.stderr
        yield from (f"{Case(int(number))}: {fault}" for number, _, fault in lines if fault)
        reached = int(lines[-1][0])
        if done.returncode:
            yield f"{Case(reached)}: ended with {done.returncode} {done.stderr[:200]!r}"
        first = reached + 1


if __name__ == "__main__":
    for failure in failures(*map(int, sys.argv[1:])):
        print(failure, flush=True)
