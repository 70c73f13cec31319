"""The pymlxc contender."""

from typing import Any

import numpy as np
import protocol
from protocol import Work

import pymlxc as mlx
from pymlxc import Array
from pymlxc.core.kernels import cuda, gpu
from pymlxc.generation.generate import GenerateConfig, complete, prefill, sample_batch
from pymlxc.models.batch import TokenRow, make_batch


def device_peak() -> int:
    return mlx.get_peak_memory() if mlx.default_device() == "gpu" else 0


def load(work: Work) -> mlx.Model:
    for backend in (gpu, cuda):
        vars(backend)["CHOICES"] = backend.CHOICES._replace(**work.get("choices", {}))
    model = mlx.load_model(work["model"], adapter_path=work["adapter"], device=work["device"])
    loading = device_peak()
    mlx.set_default_device(work["device"])
    net = mlx.training_model(model)
    rows = [
        TokenRow(np.array(row["input_ids"], np.int32), np.array(row["loss_mask"], np.float32))
        for row in work["rows"][: work["batch_size"]]
    ]
    batch = make_batch(rows, net.config.vocab_size)
    protocol.announce([(net.loss_sum(batch) / batch.weights.sum()).float()], loading_memory=loading)
    mlx.reset_peak_memory()
    return model


def train(work: Work) -> None:
    """The trainer behind `pymlxc train`, an epoch a round."""

    def report(_: object) -> None:
        mlx.synchronize()  # The last update is on the clock too.
        protocol.report_round(protocol.real_tokens(work["rows"]), device_peak())

    method: dict[str, Any] = {} if work["adapter"] else {"method": "full"}
    load(work).train_sft(
        work["rows"],
        mlx.SFTConfig(
            batch_size=work["batch_size"],
            learning_rate=work["lr"],
            epochs=1000,
            precision=work["precision"],
            gradient_checkpointing=work["checkpointed"],
        ),
        events={
            "epochStart": lambda _: protocol.await_round(),
            "epochEnd": report,
        },
        **method,
    )


def dpo(work: Work) -> None:
    """The trainer behind `pymlxc dpo`, an epoch a round."""

    def report(_: object) -> None:
        mlx.synchronize()
        protocol.report_round(work["tokens"])

    model = mlx.load_model(work["model"], adapter_path=work["adapter"], device="cpu")
    protocol.announce([])
    settings = {"batch_size": work["batch_size"], "learning_rate": work["lr"], "epochs": 1000}
    events: dict[str, Any] = {"epochStart": lambda _: protocol.await_round(), "epochEnd": report}
    mlx.train_dpo(model, work["pairs"], events=events, precision="float32", **settings)  # as TRL


def hand_written_loop(work: Work) -> None:
    """The loop of ported Go code, with full logits. Rows must be of one length."""
    net = mlx.training_model(load(work))
    adapter, optimizer = net.adapter, mlx.new_adamw(work["lr"])
    assert adapter is not None
    count = len(adapter.all_trainable_params())

    def loss(arrays: list[Array]) -> list[Array]:
        adapter.set_all_params(arrays[:count])
        tokens, targets, mask = arrays[count:]
        return [mlx.masked_cross_entropy_loss(net.forward(tokens, net.new_cache()), targets, mask)]

    function = mlx.value_and_grad(loss, *range(count))

    def run() -> int:
        for rows in protocol.batches(work):
            ids, mask = (mlx.array([row[key] for row in rows]) for key in rows[0])
            params = adapter.all_trainable_params()
            values, grads = function.apply(*params, ids[:, :-1], ids[:, 1:], mask[:, 1:])
            adapter.set_all_params(optimizer.step(params, grads))
            mlx.eval(*values, *adapter.all_trainable_params())
        return protocol.real_tokens(work["rows"])

    protocol.serve(run, device_peak)


def decode(work: Work) -> None:
    net = mlx.training_model(mlx.load_model(work["model"], device="cpu"))

    def generate() -> list[int]:
        return sample_batch(net, [work["prompt"]], GenerateConfig(max_tokens=work["tokens"]))[0]

    protocol.announce([*generate()])
    protocol.serve(lambda: len(generate()))


def continuing(work: Work) -> None:
    net = mlx.training_model(mlx.load_model(work["model"], device="cpu"))
    context = prefill(net, [work["prompt"]] * work["rows"])
    # The first token comes from the prompt's logits, so it is neither timed nor counted.
    config = GenerateConfig(max_tokens=work["tokens"] + 1)

    def generate() -> int:
        with mlx.cpu_precision(work["precision"]):
            return sum(len(row) - 1 for row in complete(context.copy(), config))

    protocol.announce([int(context.logits.numpy()[0].argmax())])
    protocol.serve(generate)


def ramp(*shape: int) -> Array:
    """The same fixed values in every contender."""
    return mlx.array(np.arange(np.prod(shape)).reshape(shape) % 7 / 70, mlx.DTYPE_FLOAT32)


def op(work: Work) -> None:
    x, add = ramp(16), mlx.add
    protocol.announce([add(x, x).sum().float()])

    def run() -> int:
        for _ in range(work["calls"]):
            add(x, x)
        return int(work["calls"])

    protocol.serve(run)


def gradient(work: Work) -> None:
    x, function = ramp(16), mlx.value_and_grad(lambda p: [mlx.sum_all(mlx.mul(p[0], p[0]))])

    def call() -> Array:
        values, grads = function.apply(x)
        mlx.eval(values[0], grads[0])
        return grads[0]

    protocol.announce([call().sum().float()])
    protocol.repeat(call, work["calls"])


def adamw(work: Work) -> None:
    params = [ramp(work["rank"], work["width"]) for _ in range(work["params"])]
    grads, optimizer = list(params), mlx.new_adamw(work["lr"])

    def call() -> Array:
        params[:] = optimizer.step(params, grads)
        mlx.eval(*params)
        return params[0]

    protocol.announce([call().sum().float()])
    protocol.repeat(call, work["calls"])


def lora_step(work: Work) -> None:
    width, rank = work["width"], work["rank"]
    base, x = mlx.new_linear(ramp(width, width)), ramp(work["tokens"], width)
    params = [ramp(rank, width), ramp(width, rank)]
    layer, optimizer = (
        mlx.LoRALinear(base, params[0], params[1], 2.0, rank, 2.0 * rank),
        mlx.new_adamw(work["lr"]),
    )

    def loss(weights: list[Array]) -> list[Array]:
        layer.set_params(*weights)
        return [mlx.mse_loss(layer.forward(x), x)]

    function = mlx.value_and_grad(loss, 0, 1)

    def call() -> Array:
        values, grads = function.apply(*params)
        params[:] = optimizer.step(params, grads)
        mlx.eval(*values, *params)
        return values[0]

    protocol.announce([call().float(), call().float()])
    protocol.repeat(call, work["calls"])


if __name__ == "__main__":
    described = protocol.read_work()
    globals()[described["task"]](described)
