"""Losses against go-mlx and NumPy, and the fused loss against the plain one."""

import numpy as np
import pytest

from pymlxc import core as mx, nn
from pymlxc.core import kernels
from pymlxc.core.kernels import table
from pymlxc.nn import loss
from support.arrays import close, gradient, normal, rand, softmax
from support.golden import small_cases

CHUNK, CLASSES = 8, 50


@pytest.mark.parametrize("name", ["cross_entropy_loss", "masked_cross_entropy_loss", "mse_loss"])
def test_gos_cases(golden, name):
    case, fn = small_cases(golden)[name], getattr(nn, name)
    targets = case["targets"] if name == "mse_loss" else case["targets"].astype("int32")
    rest = [targets, case["mask"]] if "mask" in case else [targets]
    grad = mx.value_and_grad(lambda xs: fn(*xs, *rest))
    first = case["predictions" if name == "mse_loss" else "logits"]
    close(list(grad.apply(first)), [[case["loss"]], [case["grad"]]])


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_cross_entropy_is_float32_and_survives_large_logits(dtype):
    logits, targets = (rand(2, 3, 7) * 5 + 200).astype(dtype), np.int32([[0, 6, 3], [1, 1, 5]])
    losses = nn.token_cross_entropy(logits, mx.array(targets))
    picked = np.take_along_axis(softmax(logits.numpy().astype(float)), targets[..., None], -1)
    assert losses.dtype is mx.DTYPE_FLOAT32
    close(losses, -np.log(picked[..., 0]), 1e-4)


def test_an_all_zero_mask_gives_zero_loss_and_gradients():
    targets, mask = mx.array([[0, 1]]), mx.zeros((1, 2))
    grad = mx.value_and_grad(lambda xs: nn.masked_cross_entropy_loss(*xs, targets, mask))
    close(list(grad.apply(rand(1, 2, 5))), [[0.0], [np.zeros((1, 2, 5))]], 0)


def test_a_masked_infinite_loss_does_not_count():
    logits = mx.array([[0.0, -np.inf], [0.0, 0.0]])
    close(nn.masked_cross_entropy_loss(logits, mx.array([1, 1]), mx.array([0, 1])), np.log(2))


@pytest.mark.parametrize("target", [-100, 5])
def test_a_target_that_is_no_class_raises(target):
    targets = mx.array([0, target]) + 0
    with pytest.raises(IndexError, match=f"target {target} is out of range"):
        gradient(lambda logits: nn.cross_entropy_loss(logits, targets), rand(2, 5))
    with pytest.raises(IndexError, match=f"target {target} is out of range"):
        nn.linear_cross_entropy(rand(2, 3), nn.new_linear(rand(5, 3)), targets, mx.ones(2))


def test_shapes_must_fit():
    with pytest.raises(ValueError, match="targets must have shape"):
        nn.cross_entropy_loss(rand(2, 5), mx.array([0]))
    with pytest.raises(ValueError, match="mask must have shape"):
        nn.masked_cross_entropy_loss(rand(2, 5), mx.array([0, 1]), mx.ones(1))


def use_chunks_of(monkeypatch, logits):
    choices = kernels.choices()._replace(chunk_logits=logits)
    monkeypatch.setattr(kernels, "choices", lambda: choices)
    monkeypatch.setattr(loss, "_head_loss", table.TABLE["head_loss"][-1].run)  # A kernel has none.


@pytest.mark.parametrize("rows", [0, CHUNK - 1, CHUNK, CHUNK + 1, 3 * CHUNK])
@pytest.mark.parametrize("softcap", [0.0, 2.0])
@pytest.mark.parametrize("train_head", [False, True])
def test_the_fused_loss_matches_numpy(monkeypatch, rows, softcap, train_head):
    use_chunks_of(monkeypatch, CHUNK * CLASSES)
    hidden, head, weights = normal(rows, 6), normal(CLASSES, 6), np.abs(normal(rows))
    targets = np.arange(rows) * 7 % CLASSES
    logits = softcap * np.tanh(hidden @ head.T / softcap) if softcap else hidden @ head.T
    chances, chosen = softmax(logits), np.eye(CLASSES)[targets]
    slopes = (chances - chosen) * weights[:, None] * (1 - (logits / softcap) ** 2 if softcap else 1)

    def fused(xs):
        layer = nn.new_linear(xs[1])
        return nn.linear_cross_entropy(xs[0], layer, mx.array(targets), mx.array(weights), softcap)

    inputs, count = [mx.array(hidden), mx.array(head)], 1 + train_head
    values, grads = mx.value_and_grad(fused, *range(count))(*inputs)
    close([*values, fused(inputs)], [-(np.log(chances) * chosen).sum(1) @ weights] * 2, 1e-4)
    close(grads, [slopes @ head, slopes.T @ hidden][:count], 1e-4)


def test_reading_the_fused_loss_inside_a_gradient_changes_nothing():
    head, targets, hidden = nn.new_linear(rand(CLASSES, 6)), mx.array([1, 2]), rand(2, 6)

    def total(x, read):
        value = nn.linear_cross_entropy(mx.tanh(x), head, targets, mx.ones(2))
        read(value)
        return value

    close(gradient(lambda x: total(x, float), hidden), gradient(lambda x: total(x, id), hidden))


def test_the_fused_loss_has_second_derivatives(monkeypatch):
    use_chunks_of(monkeypatch, CHUNK * CLASSES)
    head, targets, hidden = nn.new_linear(rand(CLASSES, 6)), mx.arange(20), rand(20, 6)

    def curvature(fn):
        return gradient(lambda x: mx.square(*gradient(fn, x)), hidden)

    fused = curvature(lambda x: nn.linear_token_cross_entropy(x, head, targets))
    close(fused, curvature(lambda x: nn.token_cross_entropy(head.forward(x), targets)), 1e-4)


@pytest.mark.cpu_only
@pytest.mark.parametrize("adapted", [False, True])
def test_the_fused_loss_never_holds_all_logits(monkeypatch, adapted):
    classes, chunk = 4096, 64
    use_chunks_of(monkeypatch, chunk * classes)
    head = nn.new_linear(rand(classes, 4))
    head.lora = nn.new_lora_linear(head, 1, 1) if adapted else None

    def peak(rows):
        targets = mx.array([1] * rows)
        mx.reset_peak_memory()
        mx.eval(*gradient(lambda x: nn.linear_token_cross_entropy(x, head, targets), rand(rows, 4)))
        return mx.get_peak_memory() - mx.get_active_memory()

    few, many = peak(16 * chunk), peak(64 * chunk)
    assert many < 1.5 * few
    assert many < 64 * chunk * classes * 4 / 2


@pytest.mark.cpu_only
@pytest.mark.skipif(mx.provider_info()["kernels"] == "off", reason="there are no CPU kernels")
def test_a_frozen_heads_loss_takes_no_more_memory_for_more_classes():
    hidden, targets = rand(300, 4), mx.arange(300)

    def peak(classes):
        head = nn.new_linear(rand(classes, 4))
        mx.eval(head.weight, hidden, targets), mx.synchronize(), mx.reset_peak_memory()
        before = mx.get_active_memory()
        mx.eval(*gradient(lambda x: nn.linear_token_cross_entropy(x, head, targets), hidden))
        return mx.get_peak_memory() - before

    assert peak(50_000) < 1.1 * peak(5_000)


@pytest.mark.cpu_only
@pytest.mark.bundled_only
def test_a_trained_head_has_one_sum_of_gradients_and_not_one_for_each_chunk(monkeypatch):
    classes, chunk = 4096, 8
    use_chunks_of(monkeypatch, chunk * classes)
    weight = rand(classes, 512)

    def peak(chunks):
        targets = mx.array([1] * chunks * chunk)

        def losses(x, weight):
            return nn.linear_token_cross_entropy(x, nn.new_linear(weight), targets)

        mx.synchronize()
        mx.reset_peak_memory()
        grads = gradient(losses, rand(chunks * chunk, 512), weight)
        mx.eval(grads[0])  # as the trainer does, which comes to the head's last
        return mx.get_peak_memory()

    assert peak(40) - peak(20) < 5 * weight.num_bytes()
