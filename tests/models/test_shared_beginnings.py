"""Rows that begin alike are computed once, which must change neither loss nor gradient."""

import numpy as np
import pytest

import pymlxc as mlx
from pymlxc.models.batch import TokenRow, make_batch
from support import tiny
from support.arrays import close
from support.decoding import active_adapter

pytestmark = pytest.mark.cpu_only

SYSTEM = list(range(10, 22))
IDS = [
    [*SYSTEM, 5, 6, 7, 8],
    [9, 9, 9],
    [*SYSTEM, 4, 3],
    [*SYSTEM, 5, 6, 30, 31],
    SYSTEM[:5],
    SYSTEM[:5],
]
ROWS = [TokenRow(np.array(ids, np.int32), np.arange(len(ids), dtype=np.float32) / 9) for ids in IDS]


def test_each_distinct_beginning_is_kept_once():
    batch = make_batch(ROWS, 288)
    prefixes = {tuple(ids[:end]) for ids in IDS for end in range(1, len(ids))}
    assert batch.distinct.size == len(prefixes)
    assert batch.tokens[0][batch.distinct][batch.sources].tolist() == batch.tokens[0].tolist()
    assert make_batch(ROWS[:2], 288).distinct is None


@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_loss_and_gradients_equal_those_of_the_rows_alone(tmp_path, architecture, checkpoint):
    model = mlx.load_model(tiny.make_model(tmp_path / "model", architecture, tokenizer=False))
    net, adapter = mlx.training_model(model), active_adapter(model)
    params = adapter.all_trainable_params()

    def of(batches):
        def loss(arrays):
            with adapter.using(arrays):
                return [
                    sum(net.loss_sum(make_batch(rows, 288), checkpoint) for rows in batches) / 40
                ]

        values, grads = mlx.value_and_grad(loss, *range(len(params))).apply(*params)
        return [*values, *grads]

    close(of([ROWS]), of([[row] for row in ROWS]), 5e-5)
