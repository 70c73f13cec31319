"""Run llama.cpp's own programs, which must be on PATH."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress

import pytest

needed = pytest.mark.skipif(
    not all(map(shutil.which, ("llama-server", "llama-quantize", "llama-perplexity"))),
    reason="llama.cpp's programs are not on PATH; conda-forge has them as llama.cpp",
)
THREADS = str(min(os.cpu_count() or 1, 2))


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout + done.stderr


def quantize(source, target, format):
    run("llama-quantize", source, target, format.upper(), THREADS)
    return target


def perplexity(model, text_file, chunks, context):
    sizes = ["--chunks", str(chunks), "-c", str(context), "-b", str(context), "--no-warmup"]
    report = run("llama-perplexity", "-m", model, "-f", text_file, "-t", THREADS, *sizes)
    return float(re.search(r"Final estimate: PPL = ([\d.]+)", report)[1])


class Server:
    """A llama-server of our own on a free local port; it is the program that reports token ids."""

    def __init__(self, port):
        self._url = f"http://127.0.0.1:{port}/"
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(self, route, **body):
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(
            self._url + route, data, {"Content-Type": "application/json"}
        )
        with self._opener.open(request, timeout=120) as response:
            return json.loads(response.read().decode(errors="replace"))

    def tokenize(self, text):
        return self.ask("tokenize", content=text, add_special=True)["tokens"]

    def greedy(self, ids, count):
        settings = {"n_predict": count, "temperature": 0, "return_tokens": True}
        return self.ask("completion", prompt=ids, **settings)["tokens"]

    def best_next(self, ids):
        """The log-probabilities of the likeliest next tokens, by id."""
        # The server reports nothing for part of a character, so it is made to choose a letter.
        settings = {"n_predict": 1, "n_probs": 20, "grammar": 'root ::= "a"'}
        (step,) = self.ask("completion", prompt=ids, **settings)["completion_probabilities"]
        return {entry["id"]: entry["logprob"] for entry in step["top_logprobs"]}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def serving(model):
    port = free_port()
    # A float32 cache keeps rounding from deciding between two nearly equal tokens.
    flags = ["-c", "256", "-np", "1", "-t", "1", "-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    command = ["llama-server", "-m", model, "--host", "127.0.0.1", "--port", str(port), *flags]
    with running(command, server := Server(port), "health"):
        yield server


@contextmanager
def running(command, server, route, environment=None):
    """Start a server, wait until it answers at `route`, and end it with any workers of its own."""
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            command, stdout=log, stderr=log, env=environment, start_new_session=True
        )
        try:
            while not _answers(server, route):
                if process.poll() is not None:
                    log.seek(0)
                    pytest.fail(log.read().decode(errors="replace")[-2000:])
                time.sleep(0.03)
            yield
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _answers(server, route):
    try:
        return bool(server.ask(route))
    except OSError:
        return False
