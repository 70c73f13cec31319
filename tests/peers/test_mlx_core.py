"""Names, arguments and keyed draws against mlx.core, which shares this process's libmlx."""

import inspect
import re

import mlx.core as theirs
import numpy as np
import pytest

import pymlxc as ours
from pymlxc.core import extra
from support.arrays import close, normal


@pytest.mark.parametrize("name", ["linalg", "fft", "distributed", ""])
def test_arguments_have_mlx_cores_names_and_order(name):
    module, twin = (getattr(ours, name), getattr(theirs, name)) if name else (extra, theirs)
    functions = {n: getattr(module, n) for n in module.__all__}
    functions |= {} if name else {n: getattr(ours, n) for n in dir(ours) if n.startswith("conv")}
    functions.pop("conv2d", None)  # go-mlx's arguments come first.
    shared = [n for n, f in functions.items() if inspect.isfunction(f) and hasattr(twin, n)]
    assert len(shared) >= 10
    for each in shared:
        declared = re.findall(r"(\w+): ", getattr(twin, each).__doc__.partition("\n")[0])
        wanted = [p for p in declared if p not in ("stream", "argnames", "all_gather_factory")]
        assert list(inspect.signature(functions[each]).parameters) == wanted, each


@pytest.mark.parametrize(
    ("name", "arrays"),
    [
        ("gumbel", []),
        ("laplace", []),
        ("truncated_normal", [np.float32([-1, 0]), np.float32([1, 2])]),
        ("multivariate_normal", [normal(2), np.float32([[2, 1], [1, 3]])]),
        ("categorical", [normal(2, 5)]),
    ],
)
def test_a_key_gives_the_same_draws(name, arrays):
    draw, twin = getattr(ours, f"random_{name}"), getattr(theirs.random, name)
    with theirs.stream(theirs.cpu), ours.using_device("cpu"):
        expected = np.array(
            twin(*map(theirs.array, arrays), shape=(3, 2), key=theirs.random.key(5))
        )
        close(draw(*map(ours.array, arrays), shape=(3, 2), key=ours.random_key(5)), expected)
