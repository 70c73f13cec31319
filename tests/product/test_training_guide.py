"""Each code sample of go-mlx's training guide, line for line in Python, in the guide's order.

A sample stands between the set-up and the checks, with a blank line on either side.
"""

import dataclasses
import json

import numpy as np
import pytest

import pymlxc as mlx
from pymlxc import inference, metal
from support import tiny
from support.decoding import active_adapter, logits_of

IDS = [5, 9, 14, 20, 27, 35]
ADAPTER_SIZE = 2 * 8 * ((64 + 64) + (64 + 32))  # layers * rank * (q_proj's sides + v_proj's)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def trainable(path):
    return inference.load_trainable(path)


@pytest.fixture
def saved(path, tmp_path):
    """An adapter's folder, and the logits that the model gave with it."""
    model = mlx.load_model(path)
    active_adapter(model).save(tmp_path / "adapter")
    return tmp_path / "adapter", logits_of(model, IDS)


def next_token_loss(model, adapter):
    def loss_fn(params):
        adapter.set_all_params(params)
        logits = model.forward(mlx.array([IDS[:-1]]), model.new_cache())
        return [mlx.cross_entropy_loss(logits, mlx.array([IDS[1:]]))]

    return loss_fn


def cubes(arrays):
    return [arrays[0] * arrays[0] * arrays[0]]


def random_batch():
    """Logits, targets, and NumPy's loss at each position."""
    logits = np.random.default_rng(0).normal(size=(1, 3, 7)).astype(np.float32)
    targets = np.array([[2, 0, 6]], np.int32)
    losses = np.log(np.exp(logits[0]).sum(-1)) - logits[0, range(3), targets[0]]
    return mlx.array(logits), mlx.array(targets), losses


def test_lora_linear():
    weight = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)
    x = mlx.array([[1.0, 2.0, 3.0, 4.0]])
    fresh = mlx.new_lora_linear(mlx.Linear(mlx.array(weight)), 2, 4.0)

    layer = mlx.LoRALinear(fresh.base, fresh.a, mlx.ones((3, 2)), scale=2.0, rank=2, alpha=4.0)
    formula = layer.base.forward(x) + layer.scale * (x @ layer.a.T) @ layer.b.T

    assert (fresh.a.shape, fresh.b.shape, fresh.scale) == ((2, 4), (3, 2), 2)
    np.testing.assert_allclose(fresh.forward(x), x.numpy() @ weight.T, atol=1e-5)
    np.testing.assert_allclose(layer.forward(x), formula, atol=1e-5)


def test_applying_lora(path, capsys):
    m = inference.load_model(path)
    assert isinstance(m, inference.TrainableModel)
    adapter = m.apply_lora(
        inference.LoRAConfig(rank=8, alpha=16, target_keys=["q_proj", "v_proj"], bfloat16=True)
    )
    concrete_adapter = mlx.concrete_adapter(adapter)
    print(f"LoRA params: {concrete_adapter.total_params()}")

    assert capsys.readouterr().out == f"LoRA params: {ADAPTER_SIZE}\n"


def test_configuration():
    cfg = mlx.LoRAConfig(
        rank=8, alpha=16, target_keys=["q_proj", "v_proj"], dtype=mlx.DTYPE_FLOAT32
    )

    assert mlx.default_lora_config() == cfg


def test_saving_an_adapter(trainable, tmp_path):
    adapter = trainable.apply_lora(inference.LoRAConfig())

    concrete_adapter = mlx.concrete_adapter(adapter)
    concrete_adapter.save(tmp_path / "adapter.safetensors")

    tensors = tiny.load_weights(tmp_path / "adapter.safetensors")
    assert sum(tensor.size for tensor in tensors.values()) == ADAPTER_SIZE
    assert json.loads((tmp_path / "adapter_config.json").read_text())["rank"] == 8


def test_loading_an_adapter(path, saved):
    adapter_path, expected = saved

    m = inference.load_model(path, inference.with_adapter_path(adapter_path))

    np.testing.assert_allclose(logits_of(m, IDS), expected, atol=1e-5)


def test_fusing(path, saved, tmp_path, capsys):
    adapter_path, expected = saved

    result = mlx.fuse_lora_into_model_pack(
        mlx.FuseLoRAOptions(
            model_path=path,
            adapter_path=adapter_path,
            output_path=tmp_path / "fused",
            labels={"run": "domain-classifier-v3"},
        )
    )
    print(f"fused {result.fused_weights} weights into {result.weight_path}")

    assert capsys.readouterr().out == f"fused 4 weights into {tmp_path}/fused/model.safetensors\n"
    provenance = json.loads((tmp_path / "fused/adapter_provenance.json").read_text())
    assert provenance["labels"] == {"run": "domain-classifier-v3"}
    fused = mlx.load_model(tmp_path / "fused")
    np.testing.assert_allclose(logits_of(fused, IDS), expected, atol=1e-4)


def test_value_and_grad():
    adapter_params = [mlx.array([1.0, 2.0]), mlx.array([3.0, 4.0])]

    def loss_fn(params):
        loss = mlx.sum(params[0] * params[1])
        return [loss]

    grad = mlx.value_and_grad(loss_fn, 0)
    values, grads = grad.apply(*adapter_params)

    assert (values[0].float(), [each.tolist() for each in grads]) == (11, [[3, 4]])


def test_vjp():
    fn, primals, cotangents = cubes, [mlx.array([1.0, 2.0])], [mlx.array([1.0, 10.0])]

    outputs, vjps = metal.vjp(fn, primals, cotangents)

    assert (outputs[0].tolist(), vjps[0].tolist()) == ([1, 8], [3, 120])


def test_jvp():
    fn, primals, tangents = cubes, [mlx.array([1.0, 2.0])], [mlx.array([2.0, 0.5])]

    outputs, jvps = metal.jvp(fn, primals, tangents)

    assert (outputs[0].tolist(), jvps[0].tolist()) == ([1, 8], [6, 6])


def test_making_adamw():
    opt = mlx.new_adamw(1e-4)
    cfg = mlx.default_adamw_config()
    cfg.learning_rate = 1e-4
    cfg.beta1 = 0.85
    opt2 = mlx.new_adamw(cfg)

    assert (opt.lr, opt.beta1, opt2.lr, opt2.beta1) == (1e-4, 0.9, 1e-4, 0.85)
    assert dataclasses.astuple(mlx.default_adamw_config()) == (1e-5, 0.9, 0.999, 1e-8, 0.01)


def test_the_update_rule():
    lr, beta1, beta2, eps, wd = 0.1, 0.8, 0.9, 1e-3, 0.2
    opt = mlx.new_adamw(mlx.AdamWConfig(lr, beta1, beta2, eps, wd))
    param, m, v, params = 1.0, 0.0, 0.0, [mlx.array(1.0)]
    for t, grad in enumerate([0.5, -2.0, 1.0], 1):
        params = opt.step(params, [mlx.array(grad)])

        m = beta1 * m + (1 - beta1) * grad
        v = beta2 * v + (1 - beta2) * grad**2
        m_hat = m / (1 - beta1**t)
        v_hat = v / (1 - beta2**t)
        param = param * (1 - lr * wd) - lr * m_hat / (np.sqrt(v_hat) + eps)

        assert params[0].float() == pytest.approx(param, rel=1e-5)


def test_the_training_loop(trainable, capsys):
    adapter, num_steps = mlx.concrete_adapter(trainable.apply_lora(inference.LoRAConfig())), 5
    loss_fn = next_token_loss(mlx.training_model(trainable), adapter)
    grad_fn = mlx.value_and_grad(loss_fn, *range(len(adapter.all_trainable_params())))

    opt = mlx.new_adamw(
        mlx.AdamWConfig(learning_rate=1e-4, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0.01)
    )
    opt.weight_decay = 0.01
    params = adapter.all_trainable_params()
    for step in range(num_steps):
        values, grads = grad_fn.apply(*params)
        loss = values[0]
        mlx.materialize(loss)
        print(f"step {step}: loss = {loss.float():.4f}")
        params = opt.step(params, grads)
        adapter.set_all_params(params)

    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert len(losses) == num_steps and all(np.diff(losses) < 0)


def test_cross_entropy_loss():
    logits, targets, expected = random_batch()

    loss = mlx.cross_entropy_loss(logits, targets)

    assert loss.float() == pytest.approx(expected.mean(), rel=1e-5)


def test_masked_cross_entropy_loss():
    (logits, targets, expected), mask = random_batch(), mlx.array([[0.0, 1.0, 1.0]])

    loss = mlx.masked_cross_entropy_loss(logits, targets, mask)

    assert loss.float() == pytest.approx(expected[1:].mean(), rel=1e-5)


def test_mse_loss():
    predictions, targets = mlx.array([1.0, 2.0]), mlx.array([0.0, 5.0])

    loss = metal.mse_loss(predictions, targets)

    assert loss.float() == 5


def test_gradient_checkpointing(path):
    model = mlx.load_model(path)
    adapter = active_adapter(model)
    loss_fn, params = next_token_loss(model.internal(), adapter), adapter.all_trainable_params()

    checkpointed_fn = mlx.checkpoint(loss_fn)

    _, (expected,) = mlx.value_and_grad(loss_fn).apply(*params)
    _, (found,) = mlx.value_and_grad(checkpointed_fn).apply(*params)
    assert expected.numpy().any()
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_mixed_precision(tmp_path):
    trainable = inference.load_trainable(tiny.make_model(tmp_path, dtype="float16"))

    adapter = trainable.apply_lora(inference.LoRAConfig(rank=8, alpha=16, bfloat16=True))

    adapter, opt = mlx.concrete_adapter(adapter), mlx.new_adamw(1e-2)
    losses = [adapter.step(mlx.Batch([IDS[:-1]]), [IDS[1:]], opt).float() for _ in range(2)]
    assert losses[1] < losses[0]
    assert {param.dtype for param in adapter.all_trainable_params()} == {mlx.DTYPE_BFLOAT16}


def test_training_type_exports():
    assert mlx.Array is metal.Array
    assert mlx.LoRAAdapter is metal.LoRAAdapter
    assert mlx.LoRAConfig is metal.LoRAConfig
    assert mlx.GradFn is metal.GradFn
    assert mlx.AdamW is metal.AdamW
    assert mlx.Cache is metal.Cache
    assert mlx.DType is metal.DType
    assert mlx.InternalModel is metal.InternalModel


def test_training_via_go_ml(path):
    tm = inference.load_trainable(path)
    adapter = tm.apply_lora(inference.LoRAConfig(rank=8, alpha=16))
    model = mlx.training_model(tm)

    assert mlx.concrete_adapter(adapter).model is model


def test_the_internal_model_interface(trainable):
    model, tokens = mlx.training_model(trainable), mlx.array([IDS])
    mask = mlx.array(np.tril(np.ones((1, 1, len(IDS), len(IDS)), bool)))

    logits = model.forward(tokens, model.new_cache())
    masked = model.forward_masked(tokens, mask, model.new_cache())
    caches = model.new_cache()
    num_layers = model.num_layers()
    tokenizer = model.tokenizer()
    model_type = model.model_type()
    adapter = model.apply_lora(mlx.LoRAConfig())

    assert logits.shape == (1, len(IDS), tiny.VOCAB_SIZE)
    np.testing.assert_allclose(masked, logits, atol=1e-4)
    assert (len(caches), num_layers, model_type) == (2, 2, "llama")
    assert isinstance(tokenizer, metal.Tokenizer) and isinstance(adapter, mlx.LoRAAdapter)
