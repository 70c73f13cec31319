"""Runs each case with one kernel of the table at a time, and compares it with plain ops."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from pymlxc import core as mx
from pymlxc.api.check.cases import CASES, Case, write_model
from pymlxc.api.check.work import Results, large_products, one_step, training_run
from pymlxc.common.precisions import PRECISIONS
from pymlxc.core.kernels import cpu, table

# Of a difference's norm, relative to the expected one's.
_LIMITS = {"float32": 1e-3, "bfloat16": 0.1, "int8": 0.05}
_RUN_LIMIT = 0.01


@dataclass(frozen=True)
class Comparison:
    """The largest relative difference of one path on one model. A failure to run is infinite."""

    path: str
    model: str
    difference: float
    limit: float
    where: str  # The result that differs most, or the error.

    @property
    def passed(self) -> bool:
        return self.difference <= self.limit


def compare_all(on_model: Callable[[str], None]) -> tuple[list[Comparison], list[float]]:
    """Every comparison on the default device, and the losses of a training run there."""
    found: list[Comparison] = []
    losses: list[float] = []
    with tempfile.TemporaryDirectory() as scratch:
        paths = {}
        for name, case in CASES.items():
            on_model(name)
            with _plainly():
                paths[name] = write_model(case, Path(scratch, name))
            found += _compare_paths(name, case, paths[name], {each.path for each in found})
        if _on_cpu_kernels():
            found += _compare_large_products()

        def train() -> Results:
            results = training_run(paths["dense"])
            losses.extend(results["the losses"].tolist())
            return results

        with _plainly():
            expected = training_run(paths["dense"])
        found.append(Comparison("training", "dense", *_differ(train, expected, _RUN_LIMIT)))
    return found, losses


def _compare_paths(model: str, case: Case, path: Path, seen: set[str]) -> Iterator[Comparison]:
    """A kernel runs alone on the first model that reaches it, and on any where all fail."""
    with _plainly():
        expected = one_step(path, case, "float32")
    reached: dict[str, None] = {}

    def compare(
        name: str, allows: Callable[[str], object], precision: str = case.dtype
    ) -> Comparison:
        with _choosing(allows), mx.cpu_precision(precision):
            run = partial(one_step, path, case, None)
            return Comparison(name, model, *_differ(run, expected, _LIMITS[precision]))

    # With every kernel turned down, each op is reached, and offers the kernel that it would run.
    yield compare("no kernel", reached.setdefault)
    yield (together := compare("all kernels", bool))
    for name in reached:
        if name not in seen or not together.passed:
            yield compare(name, name.__eq__)
    if case.bits == 4 and _on_cpu_kernels():
        yield compare("int8", bool, "int8")


def _on_cpu_kernels() -> bool:
    return cpu.in_use() and cpu.takes()


def _compare_large_products() -> Iterator[Comparison]:
    with _plainly():
        expected = large_products()
    for precision in PRECISIONS:
        with mx.cpu_precision(precision):
            found = _differ(large_products, expected, _LIMITS[precision])
        yield Comparison("large products", precision, *found)


def _differ(
    run: Callable[[], Results], expected: Results, limit: float
) -> tuple[float, float, str]:
    try:
        found = run()
        differences = {
            name: np.linalg.norm(found[name] - value) / np.linalg.norm(value)
            for name, value in expected.items()
        }
    except Exception as error:  # It belongs in the report, and the other paths still need trying.
        return np.inf, limit, f"{type(error).__name__}: {error}"
    worst = max(differences, key=lambda name: np.nan_to_num(differences[name], nan=np.inf))
    return float(differences[worst]), limit, worst


@contextlib.contextmanager
def _plainly() -> Iterator[None]:
    enabled, table.enabled = table.enabled, False
    try:
        with mx.using_device(mx.DEVICE_CPU):
            yield
    finally:
        table.enabled = enabled


@contextlib.contextmanager
def _choosing(allows: Callable[[str], object]) -> Iterator[None]:
    """Within the block, an op that would run a kernel first asks `allows`, by the op's name."""

    def run(name: str, entry: table.Entry, *inputs: object) -> object:
        return (entry if allows(name) else kept[name][-1]).run(*inputs)

    kept = {name: list(entries) for name, entries in table.TABLE.items()}
    try:
        for name, (*fast, _) in kept.items():
            table.TABLE[name][:-1] = [e._replace(run=partial(run, name, e)) for e in fast]
        yield
    finally:
        for name, entries in kept.items():
            table.TABLE[name][:] = entries
