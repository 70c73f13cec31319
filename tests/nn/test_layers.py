"""Linear, expert, embedding and LoRA layers against NumPy."""

import numpy as np
import pytest

from pymlxc import core as mx, nn
from pymlxc.core import DType
from pymlxc.nn.attention import attention
from pymlxc.nn.lora import training
from support.arrays import close, gradient, normal, rand

FLOATS = [DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16]


def linear(bits, bias=None):
    if not bits:
        return nn.new_linear(rand(5, 64, scale=0.1), bias)
    return nn.new_quantized_linear(*mx.quantize(rand(5, 64, scale=0.1), 32, bits), bias, 32, bits)


@pytest.mark.parametrize("bits", [0, 3, 4, 8])
def test_linear_and_the_gradient_of_its_input(bits):
    layer, x = linear(bits, rand(5)), rand(2, 3, 64)
    weight = layer.dense_weight().numpy()
    assert (layer.out_features, layer.in_features) == weight.shape == (5, 64)
    close(layer.forward(x), x.numpy() @ weight.T + normal(5), 1e-4)
    close(gradient(layer.forward, x), [np.broadcast_to(weight.sum(0), x.shape)], 1e-4)
    assert layer.forward(x[:0]).shape == (0, 3, 5)
    with pytest.raises((ValueError, RuntimeError), match="63"):
        layer.forward(rand(2, 63))


@pytest.mark.parametrize("bits", [0, 3, 4])
def test_experts(bits):
    weight, bias, x = rand(3, 5, 64), rand(3, 5), normal(4, 1, 1, 64)
    layer = nn.new_switch_linear(weight, bias)
    if bits:
        layer = nn.new_quantized_switch_linear(*mx.quantize(weight, 32, bits), bias, 32, bits)
    chosen = np.int32([[2, 0], [1, 1], [0, 2], [2, 1]])
    expected = x @ layer.dense_weight().numpy()[chosen].swapaxes(2, 3) + normal(3, 5)[chosen, None]
    close(layer.forward(mx.array(x), mx.array(chosen)), expected, 1e-4)
    with pytest.raises(IndexError, match="index 3"):
        layer.forward(mx.array(x), mx.array(chosen + 1))


@pytest.mark.parametrize("quantised", [False, True])
def test_embedding_rows_and_tied_head(quantised):
    parts = (*mx.quantize(rand(6, 64), 32, 4), 32, 4) if quantised else (rand(6, 64),)
    table, ids = nn.Embedding(*parts), [[5, 0], [5, 2]]
    dense = table.dense_weight().numpy()
    close(table.forward(mx.array(ids)), dense[ids])
    close(table.as_linear().forward(rand(64)), dense @ normal(64), 1e-4)
    close(table.lookup(mx.array([-100, 99])), dense[[0, 5]])
    for bad in (6, -1):
        with pytest.raises(IndexError, match=f"token id {bad} is out of range"):
            table.forward(mx.array([bad]) + 0)


def test_norm_module_and_repeated_heads():
    x = normal(1, 2, 3, 4)
    expected = x / np.sqrt((x**2).mean(-1, keepdims=True)) * normal(4)
    close(nn.RMSNormModule(rand(4)).forward(mx.array(x), 0.0), expected)
    heads = mx.array(x)
    close(nn.repeat_kv(heads, 3), x.repeat(3, 1))
    assert nn.repeat_kv(heads, 1) is heads


def test_a_new_lora_layer_equals_its_base():
    mx.seed(0)
    base, x = linear(0), rand(3, 64)
    layer = nn.new_lora_linear(base, 32, 16)
    assert (layer.scale, layer.param_count()) == (0.5, 32 * (64 + 5))
    close(mx.std(layer.a), 1 / 8, 0.01)
    close(layer.forward(x), base.forward(x))
    with pytest.raises(ValueError, match="must have shapes"):
        layer.set_params(layer.b, layer.a)
    with pytest.raises(ValueError, match="rank must be positive"):
        nn.new_lora_linear(base, 0, 16)


@pytest.mark.parametrize("bits", [0, 4])
def test_lora_values_and_gradients(bits):
    base, x, a, b = linear(bits), normal(3, 64), normal(2, 64), normal(5, 2)
    base.lora = layer = nn.new_lora_linear(base, 2, 6)

    def forward(a, b, x=x):
        layer.set_params(a, b)
        return base.forward(mx.array(x))

    params, ones = [mx.array(a), mx.array(b)], np.ones((3, 5))
    expected = [3 * (ones @ b).T @ x, 3 * ones.T @ x @ a.T]
    close(gradient(forward, *params), expected, 1e-4)
    each = mx.vmap(lambda rows: gradient(lambda a, b: forward(a, b, *rows), *params))
    close([grads.sum(0) for grads in each([mx.array(x)])], expected, 1e-4)
    close(forward(*params), x @ (base.dense_weight().numpy() + 3 * b @ a).T, 1e-4)
    close(layer.delta(), 3 * b @ a)


@pytest.mark.parametrize("adapter_dtype", FLOATS, ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_lora_returns_its_inputs_dtype(dtype, adapter_dtype):
    layer = nn.new_lora_linear(linear(0), 2, 4, adapter_dtype)
    assert (layer.forward(rand(3, 64).astype(dtype)).dtype, layer.a.dtype) == (dtype, adapter_dtype)


def test_dropout_acts_in_training_only_and_keeps_the_mean():
    base = nn.new_linear(mx.zeros((1, 1)))
    layer = nn.LoRALinear(base, mx.ones((1, 1)), mx.ones((1, 1)), 1.0, 1, 1.0, dropout=0.75)
    x = mx.ones((8000, 1))
    close(layer.forward(x), x)
    mx.seed(0)
    with training():
        dropped = layer.forward(x)
    assert set(dropped.floats()) == {0, 4}
    close(dropped.mean(), 1.0, 0.03)


def test_attention_builds_each_mask_once():
    q, masks, given = rand(1, 2, 6, 8), {}, mx.array(np.tri(6, dtype=bool))
    for window in (2, 3, 2):
        built = masks.get((6, window))
        found = attention(q, q, q, 0.5, window=window, mask=given, masks=masks)
        close(found, attention(q, q, q, 0.5, window=window))
        assert built is None or masks[6, window] is built
    assert set(masks) == {(6, 2), (6, 3)}
