"""Run Ollama, which must be on PATH, with a port and a home of its own."""

import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest

from support import llama_cpp

needed = pytest.mark.skipif(
    not shutil.which("ollama"), reason="Ollama is not on PATH; conda-forge has it as ollama"
)


class Ollama(llama_cpp.Server):
    def __init__(self, port, home):
        super().__init__(port)
        self.environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(home),
            "OLLAMA_HOST": f"127.0.0.1:{port}",
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_GO_TEMPLATE": "1",  # or a later release may prefer the GGUF file's
        }

    def create(self, modelfile):
        command = ["ollama", "create", "tuned", "-f", modelfile]
        done = subprocess.run(command, env=self.environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-2000:]

    def chat(self, messages, options=(), **more):
        options = {"num_thread": 1, "num_ctx": 1024, "temperature": 0, **dict(options)}
        body = {"model": "tuned", "messages": messages, "stream": False, "options": options}
        return self.ask("api/chat", **body, **more)

    def prompt(self, messages):
        """The text that the model would be given."""
        return self.chat(messages, _debug_render_only=True)["_debug_info"]["rendered_template"]


@contextmanager
def serving(home):
    server = Ollama(llama_cpp.free_port(), home)
    with llama_cpp.running(["ollama", "serve"], server, "api/version", server.environment):
        yield server
