"""The shapes of batches where attention skips other rows."""

import numpy as np
import pytest

from pymlxc.models.batch import Layout, ShiftedRow, arranged, make_shifted_batch


@pytest.mark.parametrize(
    ("lengths", "shape", "starts"),
    [
        ([70, 300, 10], (1, 512), [0, 70, 370]),
        ([900, 1000, 950], (1, 3072), [0, 900, 1900]),
        ([100], (1, 128), [0]),
        ([1024] * 3, (3, 1024), [0, 1024, 2048]),
        ([383] * 3, (3, 384), [0, 384, 768]),
        ([130] * 3, (1, 512), [0, 130, 260]),
        ([4000, 3900], (2, 4096), [0, 4096]),
        ([4000, 100], (1, 5120), [0, 4000]),
    ],
)
def test_rows_are_joined_unless_they_are_long_or_equal(lengths, shape, starts):
    assert arranged(lengths, 0, Layout.RAGGED) == (shape, starts)


def test_chats_of_any_length_make_few_shapes():
    rng, shapes = np.random.default_rng(0), set()
    for _ in range(200):
        lengths = np.exp(rng.uniform(np.log(64), np.log(1024), 4)).astype(int)
        rows = [ShiftedRow([3] * n, [4] * n, np.arange(n) >= 0.6 * n) for n in lengths]
        batch = make_shifted_batch(rows, 10, layout=Layout.RAGGED)
        assert batch.weights.sum().float() == sum(row.weights.sum() for row in rows)
        shapes.add((batch.tokens.shape, batch.targets.shape))
    assert len(shapes) <= 8
