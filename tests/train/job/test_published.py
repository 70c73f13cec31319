import json
import shutil
import subprocess
import sys
import threading
import time
from email.utils import formatdate
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from pymlxc import core as mx
from pymlxc.core.export import Closure, export_function
from pymlxc.train.job import Job
from support.jobs import (
    EPOCH,
    INPUTS,
    PARAMETERS,
    SPECS,
    START,
    X,
    Y,
    assert_close,
    by_numpy,
    make_job,
    train,
)
from support.tiny import edit_json

DATA = {"data": X, "target": Y}
LOSS = [{"type": "loss"}]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site") / "job"
    return make_job(batch_size=4, max_epochs=2).publish(folder, **SPECS, **DATA)


@pytest.fixture
def copy(published, tmp_path):
    return shutil.copytree(published, tmp_path / "job")


class Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.tokens.append(self.headers.get("Authorization"))
        if not self.server.answer(self):
            super().do_GET()

    def reply(self, status, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        return True

    def log_message(self, *arguments):
        pass


@pytest.fixture
def serve(published):
    """Starts loopback servers for the job. `answer(handler)` may reply in their place."""
    servers = []

    def start(answer=lambda handler: False):
        server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=published.parent))
        server.answer, server.tokens = answer, []
        server.root = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        servers.append(server)
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def refusal(job, kind, message, **limits):
    events = []
    job.on("error", events.append).on("accepted", events.append)
    with pytest.raises(kind, match=message) as raised:
        job.request(**limits)
    assert [event.error for event in events] == [raised.value]


def test_a_served_job_trains_like_its_python_plan(serve):
    server, accepted, sizes = serve(), [], []
    job = Job(f"{server.root}/job", auth_token="secret").on("accepted", accepted.append).request()
    assert accepted[0].client_config == {"batch_size": 4, "max_epochs": 2}
    assert_close(accepted[0].model.parameters, START)
    assert server.tokens == ["Bearer secret"] * 3
    events = {"batchEnd": lambda event: sizes.append(event.metrics["rows"])}
    process = job.train("train", events=events, **DATA)
    assert sizes == [4, 4, 2] * 2
    assert_close(process.model_parameters, by_numpy(EPOCH * 2))


def test_a_worker_needs_only_the_core_dependencies(serve, tmp_path):
    np.savez(tmp_path / "rows.npz", **DATA)
    script = """if True:
        import json, sys
        sys.modules.update(dict.fromkeys(["tokenizers", "jinja2", "tqdm", "huggingface_hub"]))
        import numpy, pymlxc
        job = pymlxc.Job(sys.argv[1]).request(progress=True)
        process = job.train("train", progress=True, **numpy.load(sys.argv[2]))
        print(json.dumps(process.model_parameters[0].tolist()))
    """
    command = [sys.executable, "-c", script, f"{serve().root}/job/", tmp_path / "rows.npz"]
    trained = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    np.testing.assert_allclose(trained, by_numpy(EPOCH * 2)[0], atol=1e-5)


def test_values_are_not_frozen_into_an_export(published):
    inputs = [*INPUTS[:3], {"type": "value", "value": 0}, *PARAMETERS]
    process = train(Job(published).request(), plan_inputs=inputs, data=X.astype(np.float64))
    assert_close(process.model_parameters, START)


def test_lists_of_parameters_and_random_keys_cross_an_export(tmp_path):
    def plan(x, key, params):
        noise = mx.random_normal(0, 1, [], mx.DTYPE_FLOAT32, key=key)
        keyless = mx.random_uniform(0, 1, [], mx.DTYPE_FLOAT32)
        return [p + noise + keyless + x.sum() for p in params], noise

    specs = {
        "plan_inputs": [{"type": kind} for kind in ("data", "randomKey", "modelParams")],
        "plan_outputs": [{"type": "modelParams"}, *LOSS],
    }
    job, losses = make_job(plan, batch_size=4), set()
    worker = Job(job.publish(tmp_path / "first", data=X, **specs)).request()
    # A downloaded job can be published again as it is.
    worker = Job(worker.publish(tmp_path / "second")).request()
    process = worker.train("train", data=X, events={"batchEnd": lambda e: losses.add(e.loss)})
    assert len(losses) == 3
    assert_close(process.model_parameters, job.train("train", data=X, **specs).model_parameters)


def test_a_plan_whose_randomness_would_freeze_is_not_published(tmp_path):
    job = make_job(lambda x: x.sum() + mx.random_normal(0, 1, [], mx.DTYPE_FLOAT32), batch_size=2)
    with pytest.raises(ValueError, match="randomKey"):
        job.publish(tmp_path / "job", plan_inputs=[{"type": "data"}], data=X)
    assert not list(tmp_path.iterdir())


def test_the_example_data_is_not_published(tmp_path):
    secret = np.full((4, 3), 1234.5678, np.float32)
    make_job(batch_size=4).publish(tmp_path, data=secret, target=Y[:4], **SPECS)
    assert not any(secret[0, :1].tobytes() in path.read_bytes() for path in tmp_path.iterdir())


def test_a_plan_may_be_a_file_exported_by_hand(tmp_path):
    path = tmp_path / "double.mlxfn"
    export_function(path, Closure(lambda a: [a[0] * 2]), [mx.from_numpy(START[0])])
    process = train(make_job(path), plan_inputs=PARAMETERS[:1], plan_outputs=PARAMETERS[:1])
    assert_close(process.model_parameters, [START[0] * 8, START[1]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batch_size": 5}, "up to 4 rows, not 5"),
        ({"data": X[:, :2]}, r"shape \[4, 3\], but got \[4, 2\]"),
        ({"plan_inputs": INPUTS[:5]}, "takes 6 arrays"),
        ({"plan_inputs": [*INPUTS[:2], {"type": "step"}, *INPUTS[3:]]}, "is the batchSize"),
    ],
)
def test_what_an_export_was_not_traced_for_is_refused(published, change, message):
    with pytest.raises(ValueError, match=message):
        train(Job(published).request(), **change)


@pytest.mark.parametrize(
    ("status", "after", "timeout"),
    [(429, "30", 30), (503, "in an hour", pytest.approx(3600, abs=120)), (503, "soon", None)],
)
def test_a_busy_server_rejects_with_its_retry_time(serve, status, after, timeout):
    after = formatdate(time.time() + 3600, usegmt=True) if after == "in an hour" else after
    server, events = serve(lambda handler: handler.reply(status, Retry_After=after)), []
    job = Job(f"{server.root}/job").on("rejected", events.append).request()
    assert [event.timeout for event in events] == [timeout]
    with pytest.raises(RuntimeError, match=r"rejected the request; call request\(\) again"):
        train(job)


@pytest.mark.parametrize(
    ("status", "kind"), [(401, PermissionError), (404, FileNotFoundError), (500, ConnectionError)]
)
def test_http_failures_fire_error_and_raise(serve, status, kind):
    server = serve(lambda handler: handler.reply(status))
    refusal(Job(f"{server.root}/job"), kind, f"job.json answered HTTP {status}")


def test_the_token_follows_a_redirect_only_within_its_origin(serve):
    other = serve()

    def redirect(handler):
        if handler.path.startswith("/old"):
            return handler.reply(302, Location=handler.path.replace("old", "moved"))
        return handler.reply(307, Location=other.root + handler.path.replace("moved", "job"))

    first = serve(redirect)
    assert_close(Job(f"{first.root}/old", auth_token="secret").request().model.parameters, START)
    assert first.tokens == ["Bearer secret"] * 6 and other.tokens == [None] * 3


@pytest.mark.parametrize("trickle", [b"", b" "])
def test_a_silent_or_trickling_server_times_out(serve, trickle):
    done = threading.Event()

    def stall(handler):
        handler.reply(200)
        while not done.wait(0.02):
            handler.wfile.write(trickle)
        return True

    try:
        refusal(Job(f"{serve(stall).root}/job"), TimeoutError, "timed out", timeout=0.15)
    finally:
        done.set()


def test_size_limits(copy):
    refusal(Job(copy), ValueError, "over the limit of 100", max_bytes=100)
    with (copy / "plan-0.mlxfn").open("ab") as plan:
        plan.write(b"\0")
    refusal(Job(copy), ValueError, "plan-0.mlxfn is larger")


@pytest.mark.parametrize("name", ["parameters.safetensors", "plan-0.mlxfn"])
def test_a_changed_file_fails_its_hash(copy, name):
    content = (copy / name).read_bytes()
    (copy / name).write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    refusal(Job(copy), ValueError, f"{name} does not match its SHA-256")


def test_no_path_leads_out_of_the_job(copy):
    outside = shutil.move(copy / "parameters.safetensors", copy.parent)
    (copy / "parameters.safetensors").symlink_to(outside)
    refusal(Job(copy), ValueError, "outside the job")
    entry = json.loads((copy / "job.json").read_text())["parameters"]
    for path in ("../parameters.safetensors", str(outside), "%2e%2e/parameters.safetensors"):
        edit_json(copy / "job.json", parameters=entry | {"path": path})
        refusal(Job(copy), ValueError, "not a file inside the job")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mlx_version": "0.1.0"}, "MLX 0.1.0.*publish the job again"),
        ({"version": 2}, "format version 2"),
        ({"format": "other"}, "not describe a pymlxc job"),
        ({"plans": ["train"]}, "plans"),
    ],
)
def test_a_manifest_that_cannot_be_used(copy, change, message):
    edit_json(copy / "job.json", **change)
    refusal(Job(copy), ValueError, message)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_saved_by_a_windows_editor(copy, encoding):
    text = (copy / "job.json").read_text()
    (copy / "job.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert Job(copy / "job.json").request().client_config["batch_size"] == 4


def test_a_token_with_a_line_break_is_refused_without_being_quoted(serve):
    server = serve()
    refusal(
        Job(f"{server.root}/job", auth_token="a\r\nb"), ValueError, "^auth_token must be[^\\\\]*$"
    )
    assert not server.tokens


def test_an_input_of_the_wrong_type_is_named(published):
    worker = Job(published, client_config={"lr": "0.1"}).request()
    for spec, message in [
        ({"type": "clientConfigParam", "name": "lr"}, r"got '0\.1' for lr"),
        ({"type": "modelParameter", "index": 0.0}, r"must be a whole number, got 0\.0"),
    ]:
        with pytest.raises(TypeError, match=message):
            worker.train("train", plan_inputs=[*INPUTS[:3], spec, *PARAMETERS], **DATA)
