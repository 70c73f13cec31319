"""Hypothesis strategies that pair a strided Array with the NumPy array that it should equal."""

import numpy as np
from hypothesis import HealthCheck, settings, strategies as st
from hypothesis.extra import numpy as hnp

from pymlxc import core as mx
from support.arrays import normal

shapes = hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4)
filled_shapes = hnp.array_shapes(min_dims=1, max_dims=3, min_side=1, max_side=4)


def seeded(examples):
    """The same examples on every run."""
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


@st.composite
def views(draw, shape):
    """(Array, ndarray) of this shape, as a stepped, reversed, permuted or broadcast view."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 2, -1, -2, 0])) for _ in shape]
    lengths = [shape[order[i]] * abs(step) if step else 1 for i, step in enumerate(steps)]
    base = normal(*lengths, seed=draw(st.integers(0, 3)))
    key = tuple(slice(None, None, step or 1) for step in steps)
    undo = np.argsort(order).tolist()
    ours = mx.broadcast_to(mx.from_numpy(base)[key].transpose(undo), shape)
    return ours, np.broadcast_to(base[key].transpose(undo), shape)
