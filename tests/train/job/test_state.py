"""What a plan keeps or changes outside its outputs, and numbers that job.json cannot hold."""

import math

import numpy as np
import pytest

import pymlxc as mlx

X = np.random.default_rng(0).normal(size=(8, 3))
PARAMS = {"type": "modelParameter"}
SPECS = {"data": X, "plan_inputs": [{"type": "data"}, PARAMS], "plan_outputs": [PARAMS]}


def job_of(plan, params, **config):
    return mlx.Job(params=params, plans={"t": plan}, client_config={"batch_size": 2} | config)


def stateful():
    optimizer = mlx.new_adamw(0.1)
    return job_of(lambda x, w: [optimizer.step(w, [w[0] - x.mean(0)])], [np.zeros(3)]), optimizer


def paused(job, **specs):
    return job.train("t", events={"batchEnd": lambda e: e.step == 1 and e.process.stop()}, **specs)


def test_a_pure_optimiser_survives_publishing_and_a_checkpoint(tmp_path):
    def plan(x, arrays):
        w, state = arrays[:1], arrays[1:]
        w, state = mlx.adamw_update(w, [w[0] - x.mean(0)], state, learning_rate=0.1)
        return [w + state]

    start = [mlx.zeros(3)]
    worker = mlx.Job(job_of(plan, start + mlx.adamw_init(start)).publish(tmp_path, **SPECS))
    paused(worker.request(), data=X).save_checkpoint(tmp_path / "saved")
    found = worker.train("t", data=X, checkpoint=tmp_path / "saved").model_parameters
    (expected,) = stateful()[0].train("t", **SPECS).model_parameters
    np.testing.assert_allclose(found[0].numpy(), expected.numpy(), atol=1e-6)


def test_an_optimiser_kept_in_python_is_never_lost_in_silence(tmp_path):
    job, optimizer = stateful()
    with pytest.raises(ValueError, match="keeps an AdamW in Python"):
        job.publish(tmp_path / "site", **SPECS)
    assert optimizer.state().step == 0
    with pytest.warns(RuntimeWarning, match="saved does not hold its state"):
        paused(job, **SPECS).save_checkpoint(tmp_path / "saved")
    with pytest.warns(RuntimeWarning, match="starts afresh"):
        stateful()[0].train("t", checkpoint=tmp_path / "saved", **SPECS)


def test_assignments_stand_only_if_the_step_does_and_never_reach_the_model(tmp_path):
    failures = [KeyError()]

    def plan(x, w):
        x.set(x * 2)
        w[0][0] += x.sum()
        if failures:
            raise failures.pop()
        return [w]

    job = job_of(plan, [np.zeros(3)])
    with pytest.raises(KeyError):
        job.train("t", **SPECS)
    assert job.process.model_parameters[0].tolist() == [0, 0, 0]
    assert job.process.resume().model_parameters[0].tolist() == pytest.approx([2 * X.sum(), 0, 0])
    job.publish(tmp_path, **SPECS)
    assert mlx.Job(tmp_path).request().model.parameters[0].tolist() == [0, 0, 0]


@pytest.mark.parametrize("value", [math.nan, [-math.inf], np.float32("inf"), np.array([math.nan])])
def test_a_number_that_is_not_finite_is_not_published(tmp_path, value):
    with pytest.raises(ValueError, match="client config holds NaN or infinity"):
        job_of(lambda x, w: [w], [np.zeros(3)], lr=value).publish(tmp_path, **SPECS)
    specs = SPECS | {"plan_inputs": [{"type": "value", "value": math.inf}, PARAMS]}
    with pytest.raises(ValueError, match="plan 't' holds NaN or infinity"):
        job_of(lambda x, w: [w], [np.zeros(3)]).publish(tmp_path, **specs)


@pytest.mark.parametrize("number", ["NaN", "-Infinity", "1e999"])
def test_a_number_that_is_not_finite_is_not_accepted(tmp_path, number):
    job_of(lambda x, w: [w], [np.zeros(3)], lr=0.125).publish(tmp_path, **SPECS)
    manifest = tmp_path / "job.json"
    manifest.write_text(manifest.read_text().replace("0.125", number))
    with pytest.raises(ValueError, match=f"{number} is not finite"):
        mlx.Job(tmp_path).request()
