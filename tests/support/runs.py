"""A small LoRA run on token rows, in this process or, as `python -m support.runs`, in another."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np

from pymlxc.api.config import RunConfig
from pymlxc.api.models.loading import load_internal
from pymlxc.api.models.lora_config import LoRAConfig
from pymlxc.api.training import LoRATrainer
from pymlxc.models.batch import TokenRow
from pymlxc.train.loop.objective import MicroBatch, Objective, TrainingData

TESTS = Path(__file__).resolve().parents[1]


class NextToken(Objective):
    def __init__(self, decoder):
        self.decoder = decoder

    def prepare(self, items, training):
        weight = sum(float(row.weights.sum()) for row in items)
        tokens = sum(len(row.ids) - 1 for row in items)
        batch = self.decoder.make_batch(items)
        return MicroBatch(batch, weight, tokens, len(items))

    def loss(self, batch, extras):
        return [self.decoder.loss_sum(batch)]


def make_rows(count, seed=0, longest=9):
    """Rows of different lengths, so that a mean of means is not the mean over tokens."""
    rng = np.random.default_rng(seed)
    rows = []
    for length in rng.integers(3, longest, count):
        weights = np.ones(length, np.float32)
        weights[0] = 0
        rows.append(TokenRow(rng.integers(3, 40, length).astype(np.int32), weights))
    return rows


def make_trainer(
    model,
    rows=7,
    batch_size=2,
    valid=(),
    objective=NextToken,
    data_seed=0,
    dropout=0.0,
    events=None,
    cancel=None,
    progress=False,
    **settings,
):
    decoder = load_internal(model) if isinstance(model, str | Path) else model
    defaults = {"learning_rate": 1e-2, "lora": LoRAConfig(rank=2, dropout=dropout)}
    config = RunConfig(**defaults | settings)
    items = make_rows(rows, data_seed) if isinstance(rows, int) else rows

    def epoch(index):
        order = np.arange(len(items))
        if config.shuffle:
            order = np.random.default_rng([config.seed, index]).permutation(order)
        starts = range(0, len(items), batch_size)
        return [[items[i] for i in order[start : start + batch_size]] for start in starts]

    data = TrainingData(epoch, {"data": data_seed, "batch_size": batch_size}, valid)
    return LoRATrainer(
        decoder, objective(decoder), data, config, events=events, cancel=cancel, progress=progress
    )


def weights(trainer):
    return np.concatenate([p.numpy().ravel() for p in trainer.adapter.all_trainable_params()])


def logged(folder, kind="train"):
    lines = (Path(folder) / "metrics.jsonl").read_text().splitlines()
    return [entry for entry in map(json.loads, lines) if entry["kind"] == kind]


def start(model, signal_at=None, environment=None, **keywords):
    """Start a run in a new process. `signal_at` is (step, signal name), which it sends itself."""
    request = json.dumps({"model": model, "signal_at": signal_at, **keywords}, default=str)
    path = os.pathsep.join([str(TESTS), *sys.path])
    return subprocess.Popen(
        [sys.executable, "-m", "support.runs", request],
        env={**os.environ, "PYTHONPATH": path, **(environment or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def ring(folder, size=2):
    """The environment of each rank of a ring on free loopback ports."""
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(size)]
    hosts = [[f"127.0.0.1:{each.getsockname()[1]}"] for each in sockets]
    for each in sockets:
        each.close()
    hostfile = Path(folder) / "hosts.json"
    hostfile.write_text(json.dumps(hosts))
    return [{"MLX_RANK": str(rank), "MLX_HOSTFILE": str(hostfile)} for rank in range(size)]


def finish(*processes, timeout=60):
    """The stdout and stderr of each process, none of which outlives this call."""
    try:
        return [process.communicate(timeout=timeout) for process in processes]
    finally:
        for process in processes:
            process.kill()


def _main(request):
    # A test runner in the background passes down an ignored SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    step, name = request.pop("signal_at") or (None, None)

    def before_step(event):
        if event.step + 1 == step:
            os.kill(os.getpid(), getattr(signal, name))

    trainer = make_trainer(events={"batchStart": before_step}, **request).run()
    print(json.dumps({"weights": weights(trainer).tolist(), "steps": trainer.step}))


if __name__ == "__main__":
    _main(json.loads(sys.argv[1]))
