"""go-mlx's own training run, from its initial adapter."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

import pymlxc as mlx
from support.decoding import logits_of

TOLERANCE = 1e-4


@pytest.fixture
def run(golden):
    return json.loads((golden / "run.json").read_text())


@pytest.fixture
def model(golden):
    return mlx.load_model(golden / "model", mlx.with_adapter_path(golden / "adapter-initial"))


def assert_recorded_logits(model, run, key):
    logits = logits_of(model, run["batch"]["tokens"])
    for record in run[key]:
        ours = logits[record["row"], record["position"]]
        np.testing.assert_allclose(ours[:8], record["first_8"], atol=TOLERANCE, rtol=0)
        assert ours.max() == pytest.approx(record["max"], abs=TOLERANCE)
        assert ours.argmax() == record["argmax"]


def assert_trained_like_go(adapter, golden, folder):
    adapter.save(folder)
    theirs = golden / "adapter-trained"
    saved, expected = (load_file(path / "adapter.safetensors") for path in (folder, theirs))
    assert saved.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(saved[name], values, atol=TOLERANCE, rtol=0)
    configs = [json.loads((path / "adapter_config.json").read_text()) for path in (folder, theirs)]
    assert configs[0] == configs[1] | {"base_model": str(golden / "model")}


def test_the_hand_written_loop_follows_go(model, run, golden, tmp_path):
    net = mlx.training_model(model)
    adapter, batch = net.adapter, run["batch"]
    tokens, targets = mlx.array(batch["tokens"]), mlx.array(batch["targets"])
    mask = mlx.array(batch["mask"], mlx.DTYPE_FLOAT32)
    assert adapter.sorted_names() == run["sorted_names"]
    assert adapter.total_params() == run["total_params"]
    assert_recorded_logits(model, run, "logits_before")

    def loss_fn(params):
        adapter.set_all_params(params)
        return [mlx.masked_cross_entropy_loss(net.forward(tokens, net.new_cache()), targets, mask)]

    params = adapter.all_trainable_params()
    grad = mlx.value_and_grad(loss_fn, *range(len(params)))
    optimizer = mlx.new_adamw(run["adamw"]["lr"])
    losses, norms = [], []
    for _ in range(run["steps"]):
        values, grads = grad.apply(*params)
        params = optimizer.step(params, grads)
        losses.append(values[0].float())
        norms.append([np.linalg.norm(gradient.numpy()) for gradient in grads])

    np.testing.assert_allclose(losses, run["losses"], atol=TOLERANCE, rtol=0)
    np.testing.assert_allclose(norms[0], run["first_step_grad_norms"], atol=TOLERANCE, rtol=0)
    assert loss_fn(params)[0].float() == pytest.approx(run["loss_after"], abs=TOLERANCE)
    assert_recorded_logits(model, run, "logits_after")
    assert_trained_like_go(adapter, golden, tmp_path)


def test_adapter_steps_follow_go(model, run, golden, tmp_path):
    adapter, optimizer = mlx.training_model(model).adapter, mlx.new_adamw(run["adamw"]["lr"])
    batch = mlx.Batch(tokens=run["batch"]["tokens"], loss_mask=run["batch"]["mask"])
    losses = [adapter.step(batch, run["batch"]["targets"], optimizer).float() for _ in range(10)]
    np.testing.assert_allclose(losses, run["losses"], atol=TOLERANCE, rtol=0)
    assert_trained_like_go(adapter, golden, tmp_path)


def test_gos_trained_adapter_gives_its_logits(model, run, golden):
    model.swap_lora(golden / "adapter-trained")
    assert_recorded_logits(model, run, "logits_after")
