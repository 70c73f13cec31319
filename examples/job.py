"""Publish a job, serve it over HTTP, and train it in a worker that has none of its model code.

The worker runs in another process, from which the optional dependencies are hidden.
"""

import argparse
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np

import pymlxc as mlx
from pymlxc.core import Array

FEATURES, HIDDEN, CLASSES = 2, 16, 2

# All that a worker needs: the job's URL, and data of its own.
WORKER = """
import sys
sys.modules.update(dict.fromkeys(["tokenizers", "jinja2", "huggingface_hub", "tqdm", "gguf"]))

import numpy as np
import pymlxc as mlx

points = np.random.default_rng(1).normal(size=(500, 2))  # generated
same_sign = points[:, 0] * points[:, 1] > 0

job = mlx.Job(sys.argv[1])
job.on("accepted", lambda event: print("accepted with", event.client_config)).request()

accuracies = []

def report(event):
    print(f"epoch {event.epoch}: accuracy {np.mean(accuracies):.2f}")
    accuracies.clear()

process = job.train(
    "train",
    data=points,
    target=same_sign,
    steps_per_epoch=int(sys.argv[2]),
    events={"batchEnd": lambda e: accuracies.append(e.metrics["accuracy"]), "epochEnd": report},
)
print("the diff to send back has shapes", [array.shape for array in process.diff()])
"""


def step(
    x: Array, y: Array, batch_size: int, rate: Array, params: list[Array]
) -> tuple[Array, Array, list[Array]]:
    """One step of gradient descent on a two-layer classifier: loss, accuracy, new parameters."""

    def loss(params: list[Array]) -> list[Array]:
        w1, b1, w2, b2 = params
        logits = mlx.tanh(x @ w1 + b1) @ w2 + b2
        return [mlx.cross_entropy_loss(logits, y), logits]

    (value, logits), grads = mlx.value_and_grad(loss, *range(len(params))).apply(*params)
    accuracy = (mlx.argmax(logits, -1) == y).sum() / batch_size
    return value, accuracy, [p - g * rate for p, g in zip(params, grads, strict=True)]


def publish(folder: Path) -> None:
    rng = np.random.default_rng(0)
    shapes = [(FEATURES, HIDDEN), (HIDDEN,), (HIDDEN, CLASSES), (CLASSES,)]
    job = mlx.Job(
        params=[rng.normal(size=shape) for shape in shapes],
        plans={"train": step},
        client_config={"lr": 0.3, "batch_size": 32, "max_epochs": 5},
    )
    job.publish(
        folder,
        plan_inputs=[
            {"type": "data"},
            {"type": "target"},
            {"type": "batchSize"},
            {"type": "clientConfigParam", "name": "lr"},
            {"type": "modelParameter"},
        ],
        plan_outputs=[
            {"type": "loss"},
            {"type": "metric", "name": "accuracy"},
            {"type": "modelParameter"},
        ],
        # Only the shapes and dtypes of these matter.
        data=np.zeros((1, FEATURES), np.float32),
        target=np.zeros(1, np.int32),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("published-job"))
    parser.add_argument("--steps", type=int, default=20, help="the most steps in each epoch")
    args = parser.parse_args()

    publish(args.out)
    handler = partial(SimpleHTTPRequestHandler, directory=str(args.out))
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            subprocess.run([sys.executable, "-c", WORKER, url, str(args.steps)], check=True)
        finally:
            server.shutdown()


if __name__ == "__main__":
    main()
