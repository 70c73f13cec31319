"""An objective over pairs of rows, which no batching may part."""

import numpy as np
import pytest

import pymlxc as mlx
from pymlxc.models.batch import TokenRow
from pymlxc.train.data.examples import Example, micro_batch, plan_examples
from pymlxc.train.loop.objective import Objective
from pymlxc.train.loop.settings import RunSettings
from pymlxc.train.loop.trainer import fit
from support.fixtures import layout, model, pack  # noqa: F401
from support.runs import make_rows


class Pairwise(Objective):
    """`-log sigmoid(label * (first's log-probability - second's))`, for each pair."""

    def __init__(self, decoder, pack_length):
        self.decoder, self.pack_length = decoder, pack_length

    def prepare(self, items, training):
        micro = micro_batch(self.decoder, items, self.pack_length)
        micro.weight, micro.extras = len(items), [mlx.array([item.label for item in items])]
        return micro

    def loss(self, batch, extras):
        both = self.decoder.row_log_probs(batch, 2 * extras[0].size).reshape(-1, 2)
        return [mlx.log1p(mlx.exp(extras[0] * (both[:, 1] - both[:, 0]))).sum()]


def log_probability(decoder, row):
    logits = decoder.forward(mlx.array(row.ids[None, :-1])).numpy()[0].astype(np.float64)
    log_probs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    return log_probs[np.arange(len(logits)), row.ids[1:]] @ row.weights[1:]


@pytest.mark.usefixtures("layout")
@pytest.mark.parametrize("packing", [False, True])
def test_a_pairwise_loss_with_an_empty_reply_is_numpys(model, packing):  # noqa: F811
    decoder, rows = model.internal(), make_rows(10)
    rows[3] = TokenRow(rows[3].ids, np.zeros_like(rows[3].weights))
    pairs = [Example(rows[at : at + 2], (-1.0) ** at / (at + 1)) for at in range(0, 10, 2)]
    scores = np.reshape([log_probability(decoder, row) for row in rows], (-1, 2))
    margins = [pair.label for pair in pairs] * (scores[:, 0] - scores[:, 1])

    batching = mlx.DatasetBatchConfig(2, 12, packing)
    settings = RunSettings(adamw=mlx.AdamWConfig(1e-2), gradient_accumulation_steps=5, epochs=4)
    data = plan_examples(decoder, pairs, [], batching, settings)
    report = fit(mlx.new_lora(model), Pairwise(decoder, batching.pack_length()), data, settings)
    assert report.history[0].loss == pytest.approx(np.logaddexp(0, -margins).mean(), rel=1e-5)
    assert report.samples == 20 and report.last_loss < report.history[0].loss
