import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from pymlxc.packs.hub import resolve_model
from support import packs, tiny

COMMIT = "a" * 40
RESOLVE = """
import sys, warnings
from pymlxc.packs.hub import resolve_model
warnings.showwarning = lambda message, *_: print(message, end=" ")
for name in sys.argv[1:]:
    try:
        print(resolve_model(name))
    except (OSError, ValueError) as error:
        print(type(error).__name__, error)
"""


TEMPLATE = {"chat_template.jinja": "{{ messages[0].content }}"}
EXTRA = {"additional_chat_templates/tool_use.jinja": "tools"}
BASE = {"config.json": '{"model_type": "llama"}', "tokenizer.json": "{}", "model.safetensors": "w"}
BASE |= {"tokenizer_config.json": "{}"}
PARTS = [f"F16/m-F16-0000{number}-of-00002.gguf" for number in (1, 2)]
REPOSITORIES = {
    "new": BASE | TEMPLATE | EXTRA | {"onnx/config.json": "{}", "pytorch_model.bin": "w"},
    "untemplated": BASE | TEMPLATE | EXTRA,
    "base": BASE,
    "foreign": BASE | {"config.json": '{"model_type": "bert"}'},
    "single": {"m.gguf": "w", "mmproj-m.gguf": "w"},
    "several": dict.fromkeys(["m-BF16.gguf", "m-Q4_0.gguf", *PARTS], "w"),
}


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves REPOSITORIES, answers as the Hub does for a refused model, or else drops the line."""

    asked = []  # noqa: RUF012

    def serve(self, files, rest):
        if rest[:1] == ["resolve"]:
            body = files["/".join(rest[2:])]
        elif rest[:1] == ["tree"]:
            entries = [{"path": name, "size": len(text)} for name, text in files.items()]
            body = json.dumps([entry | {"type": "file", "oid": COMMIT} for entry in entries])
        else:
            names = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "owner/name", "sha": COMMIT, "siblings": names})
        self.send_response(200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1((self.path + body).encode()).hexdigest())
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body.encode() if self.command == "GET" else b"")

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        self.asked.append(self.path)
        name, *rest = self.path.partition("?")[0].partition("owner/")[2].split("/")
        if name in REPOSITORIES:
            self.serve(REPOSITORIES[name], rest)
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
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def cache(home, name, files=None):
    repository = home / "hub" / f"models--owner--{name}"
    folder = repository / "snapshots" / COMMIT
    folder.mkdir(parents=True) if files else tiny.make_model(folder)
    for file, text in (files or {}).items():
        (folder / file).write_text(text)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    return folder


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    """The client reads its settings on import, so the names are resolved in a new process."""
    home = tmp_path_factory.mktemp("hub")
    cache(home, "whole", BASE | TEMPLATE)
    for name in ("untemplated", "base", "stranded"):
        cache(home, name, BASE)
    next(packs.shard(cache(home, "partial")).glob("*.safetensors")).unlink()
    names = ["whole", f"whole@{COMMIT}", "partial", "absent", "gated", "refused", "unreachable"]
    names += [
        *REPOSITORIES,
        "stranded",
        "base@main",
        "several:f16",
        "several:Q9",
        "kept:q8_0",
        "kept",
    ]
    cache(home, "kept", {"m.Q8_0.gguf": "w"})
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    with serving() as endpoint:
        settings = {"HF_HOME": str(home), "HF_ENDPOINT": endpoint, "no_proxy": "127.0.0.1"}
        settings["HF_HUB_DISABLE_TELEMETRY"] = "1"
        command = [sys.executable, "-c", RESOLVE, *(f"owner/{name}" for name in names)]
        lines = subprocess.check_output(command, env=inherited | settings, text=True).splitlines()
    return dict(zip(names, lines, strict=True))


def test_a_cached_model_needs_no_hub(answers):
    assert answers["whole"].endswith(f"models--owner--whole/snapshots/{COMMIT}")
    assert answers[f"whole@{COMMIT}"] == answers["whole"]
    assert not asked("whole")


def asked(name):
    return [path for path in Hub.asked if f"owner/{name}" in path]


@pytest.mark.parametrize("name", ["new", "untemplated"])
def test_a_model_arrives_or_is_completed_with_all_its_templates(answers, name):
    folder = Path(answers[name])
    found = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    assert found == set(BASE | TEMPLATE | EXTRA)
    assert any("safetensors" in path for path in asked(name)) == (name == "new")


def test_a_model_without_a_template_is_asked_about_once(answers):
    assert answers["base"] == answers["base@main"]
    assert sum("/revision/" in path for path in asked("base")) == 1


def test_a_copy_that_cannot_be_completed_is_used_with_a_warning(answers):
    assert answers["stranded"].startswith("the cached copy of owner/stranded may lack")
    assert answers["stranded"].endswith(COMMIT)


def test_one_gguf_model_of_a_repository_is_fetched(answers):
    assert answers["single"].endswith(f"{COMMIT}/m.gguf")
    assert answers["several:f16"].endswith(f"{COMMIT}/{PARTS[0]}")
    fetched = {path.rpartition(COMMIT + "/")[2] for path in Hub.asked if path.endswith(".gguf")}
    assert fetched == {"m.gguf", *PARTS}
    assert answers["several"] == answers["several:Q9"] and "m-Q4_0.gguf" in answers["several"]
    assert answers["kept"] == answers["kept:q8_0"] and answers["kept"].endswith("m.Q8_0.gguf")


def test_an_unsupported_architecture_is_refused_before_its_weights_arrive(answers):
    assert "architecture 'bert' is not supported" in answers["foreign"]
    assert not any("safetensors" in path for path in asked("foreign"))


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("unreachable", "ConnectionError cannot reach the Hugging Face Hub for owner/unreachable"),
        ("absent", "FileNotFoundError there is no file or folder owner/absent, nor such a model"),
        ("refused", "PermissionError the Hugging Face Hub refused access to owner/refused"),
        ("gated", "PermissionError owner/gated is gated"),
    ],
)
def test_each_hub_failure_is_one_clear_line(answers, name, start):
    assert answers[name].startswith(start)


def test_half_a_download_is_never_used(answers):
    assert answers["partial"].startswith("ConnectionError cannot reach the Hugging Face Hub")


def test_a_folder_or_a_file_in_it_is_local(model):
    assert resolve_model(str(model)) == resolve_model(model / "config.json") == model


@pytest.mark.parametrize("name", ["modle", "./owner/name", "a/b/c", "model/mistyped"])
def test_a_mistyped_path_is_not_taken_for_a_hub_name(model, monkeypatch, name):
    monkeypatch.chdir(model.parent)
    monkeypatch.setattr("pymlxc.packs.hub._download", lambda *_: pytest.fail("asked the Hub"))
    with pytest.raises(FileNotFoundError, match="no model folder"):
        resolve_model(name)
