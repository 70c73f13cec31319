import http.server
import os
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest

from pymlxc.packs.hub import resolve_model
from support import packs, tiny

COMMIT = "a" * 40
RESOLVE = """
import sys
from pymlxc.packs.hub import resolve_model
for name in sys.argv[1:]:
    try:
        print(resolve_model(name))
    except OSError as error:
        print(type(error).__name__, error)
"""


class Hub(http.server.BaseHTTPRequestHandler):
    """Answers as the Hub does for a missing, gated or refused model, or else drops the line."""

    def do_GET(self):
        for name, code in (("absent", "RepoNotFound"), ("gated", "GatedRepo")):
            if name in self.path:
                self.send_response(401)
                self.send_header("X-Error-Code", code)
                self.end_headers()
        if "refused" in self.path:
            self.send_error(403)

    def log_message(self, *arguments):
        pass


@contextmanager
def serving():
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def cache(home, name):
    repository = home / "hub" / f"models--owner--{name}"
    folder = tiny.make_model(repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    return folder


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    """The client reads its settings on import, so the names are resolved in a new process."""
    home = tmp_path_factory.mktemp("hub")
    cache(home, "whole")
    next(packs.shard(cache(home, "partial")).glob("*.safetensors")).unlink()
    names = ["whole", f"whole@{COMMIT}", "partial", "absent", "gated", "refused", "unreachable"]
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    with serving() as endpoint:
        settings = {"HF_HOME": str(home), "HF_ENDPOINT": endpoint, "no_proxy": "127.0.0.1"}
        command = [sys.executable, "-c", RESOLVE, *(f"owner/{name}" for name in names)]
        lines = subprocess.check_output(command, env=inherited | settings, text=True).splitlines()
    return dict(zip(names, lines, strict=True))


def test_a_cached_model_needs_no_hub(answers):
    assert answers["whole"].endswith(f"models--owner--whole/snapshots/{COMMIT}")
    assert answers[f"whole@{COMMIT}"] == answers["whole"]


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("unreachable", "ConnectionError cannot reach the Hugging Face Hub for owner/unreachable"),
        ("absent", "FileNotFoundError owner/absent is neither a folder nor a model"),
        ("refused", "PermissionError the Hugging Face Hub refused access to owner/refused"),
        ("gated", "PermissionError owner/gated is gated"),
    ],
)
def test_each_hub_failure_is_one_clear_line(answers, name, start):
    assert answers[name].startswith(start)


def test_half_a_download_is_never_used(answers):
    """Without a connection, some versions of the client raise and others offer what they have."""
    assert answers["partial"].startswith(
        (
            "FileNotFoundError owner/partial lacks its config or safetensors weights",
            "ConnectionError cannot reach the Hugging Face Hub for owner/partial",
        )
    )


def test_a_folder_or_a_file_in_it_is_local(model):
    assert resolve_model(str(model)) == resolve_model(model / "config.json") == model


@pytest.mark.parametrize("name", ["modle", "./owner/name", "a/b/c", "model/mistyped"])
def test_a_mistyped_path_is_not_taken_for_a_hub_name(model, monkeypatch, name):
    monkeypatch.chdir(model.parent)
    monkeypatch.setattr("pymlxc.packs.hub._download", lambda *_: pytest.fail("asked the Hub"))
    with pytest.raises(FileNotFoundError, match="no model folder"):
        resolve_model(name)
