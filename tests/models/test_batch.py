import numpy as np
import pytest

import pymlxc as mlx
from pymlxc.models import batch as batches
from support import tiny


def row(ids, weights):
    return mlx.TokenRow(np.array(ids, np.int32), np.array(weights, np.float32))


ROWS = [
    row([5, 6, 7, 8], [0, 0, 1, 2]),
    row([9, 9], [0, 0]),
    row([10, 11, 12, 13], [0, 3, 0, 0]),
    row([14, 15, 16], [0, 1, 1]),
]


@pytest.mark.cpu_only
def test_a_cpu_gets_one_sequence_of_only_what_the_loss_needs():
    batch = mlx.make_batch(ROWS, tiny.VOCAB_SIZE)
    assert batch.tokens.tolist() == [[5, 6, 7, 10, 14, 15]]
    assert batch.first.tolist() == [[0, 0, 0, 3, 4, 4]]
    assert batch.positions.tolist() == [1, 2, 3, 4, 5]
    assert batch.targets.tolist() == [7, 8, 11, 15, 16]
    assert batch.weights.tolist() == [1, 2, 3, 1, 1]


not_metal = pytest.mark.skipif(mlx.metal_available(), reason="Metal has other shapes")


@not_metal
@pytest.mark.parametrize(("pack_length", "rows"), [(0, 3), (4, 2), (64, 1)])
def test_a_gpus_padding_and_packing_change_no_loss(model, pack_length, rows):
    net = mlx.training_model(model)
    net.layout = batches.Layout.choose(mlx.DEVICE_GPU)
    batch = net.make_batch(ROWS, pack_length)
    assert batch.tokens.shape == (rows, 128)
    assert batch.weights.tolist() == [1, 2, 3, 1, 1] + [0] * 123
    assert (batch.first is None) == (pack_length == 0)
    alone = [net.loss_sum(mlx.make_batch([r], 288)).float() for r in ROWS if r.weights.any()]
    assert net.loss_sum(batch).float() == pytest.approx(sum(alone), rel=1e-5)


def test_row_log_probs_are_those_of_the_rows_as_given(model, layout):
    net = mlx.training_model(model)
    batch = net.make_batch([*ROWS, ROWS[1]], by_row=True)
    alone = [-net.loss_sum(net.make_batch([r])).float() if r.weights.any() else 0 for r in ROWS]
    assert net.row_log_probs(batch, 5).tolist() == pytest.approx([*alone, 0], rel=1e-5)
    with pytest.raises(IndexError, match="row 3"):
        net.row_log_probs(batch, 3)
    with pytest.raises(ValueError, match="by_row=True"):
        net.row_log_probs(net.make_batch(ROWS), 4)


@not_metal
def test_buckets_are_few_and_tight():
    sizes = {size: batches.bucket(size) for size in range(1, 8193)}
    assert all(size <= rounded < max(1.25 * size, size + 128) for size, rounded in sizes.items())
    assert len(set(sizes.values())) == 20


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (row([5, 300], [0, 1]), IndexError, "token id 300"),
        (row([-2, 5], [0, 1]), IndexError, "token id -2"),
        (row([5, 6], [0, 0]), ValueError, "no token in the loss"),
        (row([5, 6], [0, np.nan]), ValueError, "not finite"),
        (row([5, 6, 7], [0, 1]), ValueError, "one weight for each token"),
    ],
)
def test_bad_rows_are_refused(bad, error, message):
    with pytest.raises(error, match=message):
        mlx.make_batch([bad], tiny.VOCAB_SIZE)
