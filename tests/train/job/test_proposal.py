"""The proposal's own spellings."""

import copy
import functools
import pickle
import socket
import threading
import time
from contextlib import suppress

import numpy as np
import pytest

import pymlxc as mlx


def plan(x, batch, step):
    return x.sum(), batch, step


SPECS = {
    "planInputs": [{"type": "data"}, {"type": "batch"}, {"type": "step"}],
    "planOutputs": [{"type": "loss"}, {"type": "metric"}, {"type": "metric", "name": "step"}],
}
DATA = np.arange(4.0)


def new_job():
    return mlx.Job(params=[np.zeros(1)], plans={"p": plan}, client_config={"batch_size": 2})


def train(events, job=None):
    given = SPECS | {"data": DATA, "epochs": 2, "events": events}
    return (job or new_job()).start().train("p", parameters=given)


@pytest.mark.parametrize("published", [False, True])
def test_handlers_take_the_proposals_arguments(tmp_path, published):
    job, seen = new_job(), []
    if published:
        inputs, outputs = SPECS.values()
        job = mlx.Job(job.publish(tmp_path, plan_inputs=inputs, plan_outputs=outputs, data=DATA))
    events = {
        "start": lambda: seen.append("start"),
        "epochStart": lambda i: seen.append(copy.deepcopy(i + 10)),
        "batchStart": lambda i, j: seen.append((i, j)),
        "batchEnd": lambda i, j, status: seen.append((status.loss, status["step"])),
    }
    train(events, job)
    assert seen == [
        *("start", 10, (0, 0), (1, 0), (0, 1), (5, 1)),
        *(11, (1, 0), (1, 2), (1, 1), (5, 3)),
    ]
    assert job.plans["p"].execute(np.ones(2), 0, 0)[0].item() == 2


def test_batch_starts_again_in_each_epoch_and_step_does_not():
    seen = []
    train({"batchEnd": lambda event: seen.append(tuple(event.metrics.values()))})
    assert seen == [(0, 0), (1, 1), (0, 2), (1, 3)]


def test_a_handler_of_one_event_keeps_it_under_any_name():
    seen = []

    @functools.wraps(lambda one, two, three, four: None)
    def decorated(event):
        seen.append(event.name)

    handlers = [lambda epoch: seen.append(epoch.name), lambda e, k=1: seen.append(e.name * k)]
    train({"epochEnd": [*handlers, decorated, lambda *given: seen.append(given[0].name)]})
    assert seen == ["epochEnd"] * 8


@pytest.mark.parametrize(
    "listed",
    [
        lambda f: [f],
        lambda f: [("epoch_end", f)],
        lambda f: [{"epochEnd": [f]}],
        lambda f: [None, None, None, lambda i: f(i), None, None, None],
    ],
)
def test_events_as_a_list(listed):
    seen = []

    def on_epoch_end(i):
        seen.append(i)

    train(listed(on_epoch_end))
    assert seen == [0, 1]


def test_a_job_with_handlers_can_be_sent_to_another_process():
    job = pickle.loads(pickle.dumps(new_job().on("accepted", repr)))
    assert train({}, job).step == 4


async def never_runs(event):
    pass


@pytest.mark.parametrize(
    ("events", "message"),
    [
        ({"end": lambda a, b: None}, r"takes \(a, b\), but must take \(event\)"),
        ({"batchEnd": lambda i, j, status, more: None}, r"or \(i, j, status\)"),
        ({"end": lambda event, *, key: None}, "must take"),
        ({"end": never_runs}, "would never run"),
        ([lambda event: None], "cannot tell which event"),
    ],
)
def test_a_handler_that_cannot_be_called_is_refused_before_training(events, message):
    job = new_job()
    with pytest.raises(TypeError, match=message):
        train(events, job)
    assert job.process is None


@pytest.mark.parametrize(
    "opening",
    [
        b"HTTP/1.1 200 OK\r\nX-Slow: ",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n",
        b"HTTP/1.1 302 Found\r\nLocation: /%d\r\n\r\n",
    ],
    ids=["headers", "chunk size", "redirects"],
)
def test_the_time_out_covers_a_server_that_keeps_answering(monkeypatch, opening):
    """Each wait is shorter than the time-out, and only their sum is longer."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def serve(server):
        with suppress(OSError):
            for number in range(10):
                with server.accept()[0] as client:
                    client.recv(4096)
                    time.sleep(0.1)
                    client.sendall(opening.replace(b"%d", b"%d" % number))
                    for _ in range(0 if b"302" in opening else 100):
                        time.sleep(0.05)
                        client.sendall(b"0")

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve, args=(server,), daemon=True).start()
        with pytest.raises(TimeoutError, match=r"timed out after 0\.3 s"):
            mlx.Job(f"http://127.0.0.1:{server.getsockname()[1]}/j").request(timeout=0.3)
