"""A linear regression as a job, and the same training in NumPy."""

import numpy as np

from pymlxc import core as mx
from pymlxc.train.job import Job

RATE = 0.1
X = np.random.default_rng(0).normal(size=(10, 3)).astype(np.float32)
Y = X @ np.array([1, -2, 0.5], np.float32) + 1
START = [np.array([0.5, 0.5, -1], np.float32), np.array(0.25, np.float32)]

PARAMETERS = [{"type": "modelParameter", "index": 0}, {"type": "modelParameter", "index": 1}]
BATCH = [{"type": "data"}, {"type": "target"}, {"type": "batchSize"}]
INPUTS = [*BATCH, {"type": "value", "value": RATE}, *PARAMETERS]
OUTPUTS = [{"type": "loss"}, {"type": "metric", "name": "rows"}, *PARAMETERS]
SPECS = {"plan_inputs": INPUTS, "plan_outputs": OUTPUTS}


def step(x, y, batch_size, rate, w, b):
    def loss(params):
        error = (x * params[0]).sum(1) + params[1] - y
        return [(error * error).sum() / batch_size]

    (value,), (dw, db) = mx.value_and_grad(loss, 0, 1).apply(w, b)
    return value, batch_size, w - dw * rate, b - db * rate


def make_job(plan=step, **client_config):
    return Job(params=START, plans={"train": plan}, client_config=client_config)


def train(job=None, **keywords):
    defaults = SPECS | {"data": X, "target": Y, "batch_size": 4}
    return (job or make_job()).train("train", **defaults | keywords)


def by_numpy(batches):
    """The parameters after a step on each list of row numbers."""
    w, b = (array.astype(np.float64) for array in START)
    for rows in map(list, batches):
        error = X[rows] @ w + b - Y[rows]
        w, b = w - RATE * 2 * X[rows].T @ error / len(rows), b - RATE * 2 * error.mean()
    return [w, b]


EPOCH = [range(4), range(4, 8), range(8, 10)]


def assert_close(arrays, expected):
    for array, wanted in zip(arrays, expected, strict=True):
        wanted = wanted.numpy() if isinstance(wanted, mx.Array) else wanted
        np.testing.assert_allclose(array.numpy(), wanted, atol=1e-5)
