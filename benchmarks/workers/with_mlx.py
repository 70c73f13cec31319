"""Apple's contenders: mlx-lm's loss and compiled step for training, and mlx.core for calls."""

from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
import protocol
from protocol import Row, Work

PAD_TO = 32  # As mlx-lm's own batching does, so that it compiles few shapes.


def padded(rows: list[Row]) -> tuple[Any, Any]:
    """The ids, and each row's first and last target."""
    longest = max(len(row["input_ids"]) for row in rows) - 1
    ids = np.zeros((len(rows), 1 + -(-longest // PAD_TO) * PAD_TO), np.int32)
    for index, row in enumerate(rows):
        ids[index, : len(row["input_ids"])] = row["input_ids"]
    spans = [(row["loss_mask"].index(1), len(row["input_ids"]) - 1) for row in rows]
    return mx.array(ids), mx.array(spans)


def train(work: Work) -> None:
    from mlx import nn, optimizers
    from mlx_lm.tuner.trainer import default_loss, grad_checkpoint
    from mlx_lm.tuner.utils import load_adapters
    from mlx_lm.utils import load_model

    on_gpu = work["device"] == "gpu"
    mx.set_default_device(mx.gpu if on_gpu else mx.cpu)
    model, _ = load_model(Path(work["model"]))
    model.freeze()
    load_adapters(model, work["adapter"]).train()
    if work["checkpointed"]:
        grad_checkpoint(model.layers[0])
    optimizer = optimizers.AdamW(work["lr"], weight_decay=0.01, bias_correction=True)
    gradient, state = nn.value_and_grad(model, default_loss), [model.state, optimizer.state]

    def update(ids: Any, spans: Any) -> Any:
        (loss, _), grads = gradient(model, ids, spans)
        optimizer.update(model, grads)
        return loss

    step = mx.compile(update, inputs=state, outputs=state) if work["compiled"] else update

    # Its cache would fill the card, on which others may be warming up during the first round.
    usual = mx.set_cache_limit(0)
    mx.set_cache_limit(usual // 10 if work.get("crowded") else usual)

    def run() -> int:
        for rows in protocol.batches(work):
            mx.eval(step(*padded(rows)), state)
        mx.set_cache_limit(usual)
        return protocol.real_tokens(work["rows"])

    protocol.announce([default_loss(model, *padded(work["rows"][: work["batch_size"]]))[0].item()])
    mx.clear_cache()
    mx.reset_peak_memory()
    protocol.serve(run, mx.get_peak_memory if on_gpu else int)


def ramp() -> Any:
    return mx.array(np.arange(16) % 7 / 70, mx.float32)


def op(work: Work) -> None:
    x, add = ramp(), mx.add
    protocol.announce([add(x, x).sum().item()])

    def run() -> int:
        for _ in range(work["calls"]):
            add(x, x)
        return int(work["calls"])

    protocol.serve(run)


def gradient(work: Work) -> None:
    x, function = ramp(), mx.value_and_grad(lambda x: mx.sum(mx.multiply(x, x)))

    def call() -> Any:
        value, grad = function(x)
        mx.eval(value, grad)
        return grad

    protocol.announce([call().sum().item()])
    protocol.repeat(call, work["calls"])


if __name__ == "__main__":
    described = protocol.read_work()
    globals()[described["task"]](described)
