import signal
import threading

import numpy as np
import pytest

from pymlxc import core as mx
from pymlxc.core.native import live_handles
from pymlxc.train.job import Job, PlanInputSpec, PlanOutputSpec
from support.jobs import (
    EPOCH,
    INPUTS,
    OUTPUTS,
    PARAMETERS,
    START,
    X,
    Y,
    assert_close,
    by_numpy,
    make_job,
    step,
    train,
)

EVENTS = ("start", "epochStart", "batchStart", "batchEnd", "epochEnd", "end", "stop", "error")
LOSS = [{"type": "loss"}]


def arguments_of(inputs, job_config=None, **keywords):
    """What a plan with these input specs is called with, step by step."""
    calls = []
    job = make_job(lambda *arguments: calls.append(arguments) or 0.0, **job_config or {})
    train(job, plan_inputs=inputs, plan_outputs=LOSS, **keywords)
    return calls


def recorder(log):
    return dict.fromkeys(EVENTS, lambda e: log.append((e.name, e.epoch, e.batch, e.step)))


def test_training_matches_numpy_and_leaves_the_job_as_it_was():
    job = make_job()
    process = train(job, epochs=2)
    expected = by_numpy(EPOCH * 2)
    assert_close(process.model_parameters, expected)
    assert_close(job.model.parameters, START)
    assert_close(process.diff(), [old - new for old, new in zip(START, expected, strict=True)])
    assert (process.epoch, process.batch, process.step, process.finished) == (1, 2, 6, True)


def test_events_come_in_order_with_their_place():
    log = []
    train(epochs=2, batch_size=5, events=recorder(log))
    expected = [("start", None, None, None)]
    for epoch in range(2):
        expected.append(("epochStart", epoch, None, None))
        for batch in range(2):
            expected += [(name, epoch, batch, 2 * epoch + batch) for name in EVENTS[2:4]]
        expected.append(("epochEnd", epoch, None, None))
    assert log == [*expected, ("end", None, None, None)]


def test_index_zero_is_the_first_element_in_and_out():
    def plan(first, everything):
        assert first.shape == (3,) and len(everything) == 2
        return first + 1

    inputs = [PlanInputSpec("modelParams", 0), PlanInputSpec("model_parameter")]
    outputs = [PlanOutputSpec("modelParam", 0)]
    process = train(make_job(plan), plan_inputs=inputs, plan_outputs=outputs)
    # The parameter that the plan does not return is kept.
    assert_close(process.model_parameters, [START[0] + 3, START[1]])


def test_each_step_gets_a_new_batch_and_its_true_size():
    kinds = ("data", "target", "batch_size", "epoch", "step")
    calls = arguments_of([{"type": kind} for kind in kinds], epochs=2, data=mx.from_numpy(X))
    assert [call[2:] for call in calls[:4]] == [(4, 0, 0), (4, 0, 1), (2, 0, 2), (4, 1, 3)]
    for column, whole in enumerate((X, Y)):
        assert np.array_equal(np.concatenate([c[column].numpy() for c in calls[:3]]), whole)


@pytest.mark.parametrize(("limit", "steps"), [(2, 2), (9, 5)])
def test_steps_per_epoch_is_an_upper_limit(limit, steps):
    assert train(batch_size=2, steps_per_epoch=limit, epochs=2).step == 2 * steps


def test_defaults_come_from_the_client_config():
    config = {"batch_size": 3, "max_epochs": 2, "max_updates": 2, "lr": 0.5}
    inputs = [{"type": "batchSize"}, {"type": "clientConfigParam", "name": "lr"}]
    assert arguments_of(inputs, config, batch_size=None) == [(3, 0.5)] * 4
    assert arguments_of(inputs, config, batch_size=10, epochs=1) == [(10, 0.5)]


def test_the_proposals_dict_of_parameters_works():
    parameters = {"planInputs": INPUTS, "planOutputs": OUTPUTS, "data": X, "target": Y}
    process = make_job().train("train", parameters | {"batchSize": 4, "stepsPerEpoch": 2}, epochs=2)
    assert_close(process.model_parameters, by_numpy(EPOCH[:2] * 2))


@pytest.mark.parametrize("pack", [lambda x, y: (x, y), lambda x, y: {"data": x, "target": y}])
def test_an_iterable_of_batches_fills_every_epoch(pack):
    batches = [pack(X[list(rows)], Y[list(rows)]) for rows in EPOCH]
    process = train(data=batches, target=None, epochs=2)
    assert_close(process.model_parameters, by_numpy(EPOCH * 2))


def test_data_that_can_be_read_only_once_is_refused():
    batches = iter([(X, Y)])

    class SharedIterator:
        def __iter__(self):
            return batches

    with pytest.raises(TypeError, match="one-shot"):
        train(data=batches, target=None, epochs=2)
    with pytest.raises(ValueError, match="no batches in epoch 2"):
        train(data=SharedIterator(), target=None, epochs=2)


def test_no_target_and_data_of_several_arrays():
    assert len(arguments_of([{"type": "data"}], target=None)) == 3
    ((first,),) = arguments_of([{"type": "data", "index": 0}], data=[([X, Y], None)], target=None)
    assert np.array_equal(first.numpy(), X)


def test_metrics_are_kept_by_name():
    seen = []
    outputs = [{"type": "metric", "name": "a"}, *LOSS, {"type": "metric", "name": "b"}]
    job = make_job(lambda: (mx.array(1.5), mx.array(2.0), 7))
    train(job, plan_inputs=[], plan_outputs=outputs, events={"batch_end": seen.append})
    assert (seen[0].loss, seen[0].metrics) == (2.0, {"a": 1.5, "b": 7})


def test_shuffling_sees_every_row_in_a_new_seeded_order():
    def orders(seed):
        rows = np.arange(10)
        calls = arguments_of([{"type": "data"}], data=rows, shuffle=True, seed=seed, epochs=2)
        seen = [row for (batch,) in calls for row in batch.tolist()]
        return seen[:10], seen[10:]

    first, second = orders(0)
    assert sorted(first) == sorted(second) == list(range(10)) and first != second
    assert orders(0) == (first, second) != orders(1)


@pytest.mark.parametrize("culprit", ["plan", "batchStart", "batchEnd"])
def test_a_failure_fires_error_and_keeps_the_last_good_parameters(culprit):
    failure, errors, calls = KeyError("planted"), [], []

    def fail_on_second_call(*_):
        calls.append(1)
        if len(calls) == 2:
            raise failure

    def failing_plan(*arguments):
        fail_on_second_call()
        return step(*arguments)

    job = make_job(failing_plan if culprit == "plan" else step)
    events = {"error": errors.append} | (
        {} if culprit == "plan" else {culprit: fail_on_second_call}
    )
    with pytest.raises(KeyError) as raised:
        train(job, events=events)
    (event,) = errors
    assert raised.value is failure is event.error and event.process is job.process
    trained = 2 if culprit == "batchEnd" else 1
    assert_close(event.process.model_parameters, by_numpy(EPOCH[:trained]))
    assert_close(event.process.resume().model_parameters, by_numpy(EPOCH))


def test_a_failing_error_handler_does_not_hide_the_failure():
    with pytest.raises(ZeroDivisionError):
        train(make_job(lambda *_: 1 / 0), events={"error": lambda event: event.missing})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"events": {"batchDone": print}}, "batchDone.*start, epochStart, batchStart, batchEnd"),
        ({"plan_inputs": [{"type": "label"}]}, "label.*data, target, epoch"),
        ({"plan_outputs": [{"type": "data"}]}, "loss, metric, modelParameter"),
        ({"plan_inputs": [{"type": "modelParameter", "index": 2}]}, "index 2.*0 to 1"),
        ({"plan_outputs": [{"type": "modelParameter", "index": -1}]}, "index -1.*0 to 1"),
        ({"plan_inputs": [{"type": "data", "idx": 0}]}, "idx.*type, index, name, value"),
        ({"plan_inputs": [{"type": "clientConfigParam", "name": "rl"}]}, "'rl'.*lr"),
        ({"plan_inputs": [{"type": "value"}]}, "no value"),
        ({"plan_outputs": PARAMETERS * 2}, "model parameter 0 2 times"),
        ({"target": Y[:9]}, "10 and 9"),
        ({"target": None}, "asks for the target"),
        ({"data": X[:0], "target": Y[:0]}, "no rows"),
        ({"batch_size": 0}, "batch_size"),
    ],
)
def test_mistakes_raise_before_training(change, message):
    log = []
    with pytest.raises(ValueError, match=message):
        train(make_job(lr=1), **{"events": recorder(log)} | change)
    assert not log


def test_an_unknown_plan_lists_the_real_ones():
    with pytest.raises(ValueError, match="'fit'; choose from train"):
        make_job().train("fit", data=X)


def test_outputs_that_do_not_fit_the_specs():
    with pytest.raises(ValueError, match="returned 4 outputs, but plan_outputs names 3"):
        train(plan_outputs=OUTPUTS[:3])
    with pytest.raises(ValueError, match=r"shape \(\) for model parameter 0"):
        train(plan_outputs=OUTPUTS[:2] + PARAMETERS[::-1])


def stop_at(name, index):
    """Stop at the `index`-th event called `name`."""
    count = iter(range(99))
    return {name: lambda event: next(count) == index and event.process.stop()}


STOPS = [("start", 0, 0), ("batchEnd", 1, 2), ("epochEnd", 0, 3), ("batchStart", 5, 6)]


@pytest.mark.parametrize(("name", "index", "trained"), STOPS)
def test_stop_then_resume_trains_every_batch_once(name, index, trained):
    log = []
    events = {key: [handler] for key, handler in recorder(log).items()}
    events[name].append(stop_at(name, index)[name])
    process = train(epochs=2, events=events)
    assert process.stopped and process.step == trained and log[-1][0] == "stop"
    assert process.resume().resume().finished
    unbroken = []
    train(epochs=2, events=recorder(unbroken))
    assert [entry for entry in log if entry[0] not in ("start", "stop")] == unbroken[1:]
    assert_close(process.model_parameters, by_numpy(EPOCH * 2))


def noisy_step(key, *arguments):
    loss, rows, w, b = step(*arguments)
    keyed = mx.random_normal(0, 0.1, [3], mx.DTYPE_FLOAT32, key=key)
    return loss, rows, w + keyed, b + mx.random_normal(0, 0.1, [], mx.DTYPE_FLOAT32)


@pytest.mark.parametrize(("name", "index", "trained"), STOPS)
def test_a_checkpoint_keeps_the_place_the_order_and_the_randomness(tmp_path, name, index, trained):
    inputs, path = [{"type": "randomKey"}, *INPUTS], tmp_path / "job.checkpoint"
    run = {"plan_inputs": inputs, "epochs": 2, "shuffle": True, "seed": 3}
    train(make_job(noisy_step), events=stop_at(name, index), **run).save_checkpoint(path)
    steps = []
    events = {"batchEnd": lambda event: steps.append(event.step)}
    resumed = train(make_job(noisy_step), plan_inputs=inputs, checkpoint=path, events=events)
    assert steps == list(range(trained, 6))
    assert_close(resumed.diff(), train(make_job(noisy_step), **run).diff())


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"batch_size": 5}, "batch_size was 4"), ({"data": X + 1}, "the data changed")],
)
def test_a_checkpoint_refuses_other_data(tmp_path, change, reason):
    train(events=stop_at("batchEnd", 0)).save_checkpoint(tmp_path / "saved")
    with pytest.raises(ValueError, match=reason):
        train(checkpoint=tmp_path / "saved", **change)


def test_another_thread_can_stop_the_process():
    def from_thread(event):
        thread = threading.Thread(target=event.process.stop)
        thread.start()
        thread.join()

    assert train(epochs=50, events={"batchStart": from_thread}).step == 1


def test_a_stop_handler_may_resume():
    stops = []
    events = {
        "batchEnd": lambda event: event.process.stop(),
        "stop": [stops.append, lambda event: event.process.resume()],
    }
    assert_close(train(events=events).model_parameters, by_numpy(EPOCH))
    assert [event.step for event in stops] == [1, 2, 3]


@pytest.mark.parametrize(("presses", "trained"), [(1, 1), (2, 0)])
def test_ctrl_c_waits_for_the_batch_unless_it_is_pressed_twice(presses, trained):
    def press(event):
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)

    job, previous = make_job(), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            train(job, events={"batchStart": press, "stop": lambda event: event.process.resume()})
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous)
    assert_close(job.process.model_parameters, by_numpy(EPOCH[:trained]))


def test_five_thousand_steps_leave_nothing_behind():
    """The plan never reads one parameter, and nobody reads the loss."""
    seen = []

    def sample(event):
        if event.epoch in (0, 99):
            seen.append((live_handles(), mx.get_active_memory()))

    job = Job(params=START, plans={"train": lambda w, b: (w * 0.5, b + 1)})
    specs = {"plan_inputs": PARAMETERS, "plan_outputs": PARAMETERS}
    process = job.train(
        "train", data=np.zeros(50), batch_size=1, epochs=100, events={"epochEnd": sample}, **specs
    )
    assert process.model_parameters[1].item() == 5000.25
    assert seen[1][0] <= seen[0][0] and seen[1][1] <= seen[0][1] + 4096
