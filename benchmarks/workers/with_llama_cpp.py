"""The llama.cpp contender: its server, with a thread for each CPU, asked over the loopback."""

import json
import os
import socket
import subprocess
import time
import urllib.request
from typing import Any

import protocol
from protocol import Work


def decode(work: Work) -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    threads = len(os.sched_getaffinity(0))
    options = f"--port {port} --threads {threads} --ctx-size 512 --parallel 1 --log-disable"
    server = subprocess.Popen(["llama-server", "--model", work["model"], *options.split()])
    body = {"prompt": work["prompt"], "n_predict": work["tokens"], "temperature": 0}
    body |= {"ignore_eos": True, "cache_prompt": False, "return_tokens": True}

    def generate() -> Any:
        url, direct = f"http://127.0.0.1:{port}/completion", urllib.request.ProxyHandler({})
        with urllib.request.build_opener(direct).open(url, json.dumps(body).encode()) as reply:
            return json.load(reply)["tokens"]

    try:
        while server.poll() is None:
            try:
                protocol.announce(generate())
            except OSError:  # It is still loading.
                time.sleep(0.2)
            else:
                protocol.serve(lambda: len(generate()), lambda: protocol.peak_rss(server.pid))
    finally:
        server.terminate()


if __name__ == "__main__":
    decode(protocol.read_work())
