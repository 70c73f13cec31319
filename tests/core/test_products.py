"""Products, convolution, quantisation and the fused layers against NumPy."""

import numpy as np
import pytest
from hypothesis import given, strategies as st

from pymlxc import core as mx
from pymlxc.core import DType
from support.arrays import close, gradient, normal, rand, softmax
from support.strategies import seeded, views


@seeded(40)
@given(st.data(), st.tuples(*[st.integers(0, 5)] * 3), st.sampled_from([(), (2,), (2, 1)]))
def test_products_of_strided_views(data, sizes, batch):
    m, k, n = sizes
    (a, x), (b, y), (c, z) = (data.draw(views(s)) for s in [(*batch, m, k), (k, n), (n,)])
    close([a @ b, mx.matmul(b, c), x @ b], [x @ y, y @ z, x @ y])
    close(mx.addmm(c, a, b, 2.0, -0.5), 2 * (x @ y) - 0.5 * z)


@pytest.mark.parametrize("dtype", [DType.FLOAT16, DType.BFLOAT16], ids=str)
def test_16_bit_products_keep_their_dtype(dtype):
    a, b = rand(3, 64).astype(dtype), rand(64, 2).astype(dtype)
    assert (a @ b).dtype is dtype
    close(a @ b, np.float32(a.numpy()) @ b.numpy(), 1e-2)


def test_einsum_outer_and_gathered_products():
    x, y, picks = normal(2, 3, 4), normal(2, 4, 5), [1, 1, 0]
    a, b = mx.array(x), mx.array(y)
    close(mx.einsum("bij,bjk->ki", a, b), np.einsum("bij,bjk->ki", x, y))
    close(mx.outer(a[0, 0], b[0, 0]), np.outer(x[0, 0], y[0, 0]))
    close(mx.gather_mm(a, b, mx.array([0, 1, 1]), mx.array(picks)), x[[0, 1, 1]] @ y[picks])
    with pytest.raises(IndexError, match="index 2"):
        mx.gather_mm(a, b, None, mx.array([0, 2]))
    with pytest.raises(ValueError, match="not a valid einsum"):
        mx.einsum("%s%n", a)


def convolve(x, w, strides, pads, dilations, groups):
    x = np.pad(x, [(0, 0), pads[:1] * 2, pads[1:] * 2, (0, 0)])
    reach = [dilations[i] * (w.shape[i + 1] - 1) + 1 for i in (0, 1)]
    windows = np.lib.stride_tricks.sliding_window_view(x, reach, (1, 2))
    windows = windows[:, :: strides[0], :: strides[1], :, :: dilations[0], :: dilations[1]]
    parts = zip(np.split(windows, groups, 3), np.split(w, groups), strict=True)
    return np.concatenate([np.einsum("nhwcij,oijc->nhwo", *part) for part in parts], -1)


@seeded(30)
@given(*(st.tuples(*[st.integers(low, 3)] * 2) for low in (1, 0, 1)), st.integers(1, 2))
def test_convolution_and_its_gradients(strides, pads, dilations, groups):
    x, w = normal(2, 5, 7, 4), normal(2, 2, 3, 4 // groups)
    options = *strides, *pads, *dilations, groups
    expected = convolve(x, w, strides, pads, dilations, groups)
    close(mx.conv2d(mx.array(x), mx.array(w), *options), expected, 1e-4)
    # It is linear in each argument, so each gradient times its argument gives the sum back.
    grads = gradient(lambda a, b: mx.conv2d(a, b, *options), mx.array(x), mx.array(w))
    close([(grads[0] * x).sum(), (grads[1] * w).sum()], [expected.sum()] * 2, 1e-3)


def test_a_kernel_must_fit_its_input():
    with pytest.raises(ValueError, match="does not fit"):
        mx.conv2d(rand(1, 2, 2, 1), rand(1, 2, 2, 1), dilation_h=2)


def unpacked(codes, scales, biases, group_size, bits):
    stream = np.unpackbits(codes.numpy().view(np.uint8), axis=-1, bitorder="little")
    levels = stream.reshape(*codes.shape[:-1], -1, bits) @ (1 << np.arange(bits))
    return levels * scales.numpy().repeat(group_size, -1) + biases.numpy().repeat(group_size, -1)


@pytest.mark.parametrize(("group_size", "bits"), [(32, 2), (64, 3), (64, 4), (32, 6), (128, 8)])
def test_quantised_weights_and_their_products(group_size, bits):
    w, x = normal(128, 128), normal(3, 128)
    parts = mx.quantize(mx.array(w), group_size, bits)
    dense = unpacked(*parts, group_size, bits)
    assert np.abs(dense - w).max() <= np.ptp(w) / (2**bits - 1)
    close(mx.dequantize(*parts, group_size, bits), dense)
    for transpose, matrix in [(True, dense.T), (False, dense)]:
        product = mx.quantized_matmul(mx.array(x), *parts, transpose, group_size, bits)
        close(product, x @ matrix, 1e-3)


def test_gathered_quantised_products_and_default_layout():
    parts, x = mx.quantize(rand(2, 64, 64)), normal(3, 1, 64)
    product = mx.gather_qmm(mx.array(x), *parts, None, mx.array([1, 0, 1]))
    close(product, x @ unpacked(*parts, 64, 4)[[1, 0, 1]].swapaxes(1, 2), 1e-3)
    with pytest.raises(ValueError, match="are not 8-bit weights"):
        mx.dequantize(*parts, 64, 8)
    with pytest.raises(ValueError, match="mode must be"):
        mx.gather_qmm(mx.array(x), *parts, mode="%n")


def test_norms():
    x, w, b = normal(2, 3, 8), normal(8), normal(8, seed=1)
    a, scaled = mx.array(x), x / np.sqrt((x**2).mean(-1, keepdims=True) + 0.1)
    close([mx.rms_norm(a, mx.array(w), 0.1), mx.rms_norm_no_scale(a, 0.1)], [scaled * w, scaled])
    centred = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 0.1)
    close(mx.layer_norm(a, mx.array(w), mx.array(b), 0.1), centred * w + b)
    assert mx.rms_norm(a.astype(DType.BFLOAT16), mx.array(w), 0.1).dtype is DType.BFLOAT16
    with pytest.raises(ValueError, match="does not fit"):
        mx.rms_norm(a, rand(4), 0.1)


@pytest.mark.parametrize("traditional", [False, True])
def test_rope(traditional):
    x, periods = normal(1, 2, 3, 6), np.float32([1, 10])
    first, second = ([0, 2], [1, 3]) if traditional else ([0, 1], [2, 3])
    turned = (x[..., first] + 1j * x[..., second]) * np.exp(0.5j * np.c_[5:8] / periods)
    expected = x.copy()
    expected[..., first], expected[..., second] = turned.real, turned.imag
    close(mx.rope(mx.array(x), 4, traditional, 100.0, 0.5, 5), expected, 1e-4)
    given = mx.rope_with_freqs(mx.array(x), 4, traditional, 0, 0.5, 5, mx.array(periods))
    close(given, expected, 1e-4)


def test_attention_with_grouped_heads_and_each_kind_of_mask():
    q, k, v = normal(2, 4, 3, 8), normal(2, 2, 5, 8), normal(2, 2, 5, 8, seed=1)
    arrays, causal = list(map(mx.array, (q, k, v))), np.tri(3, 5, 2, dtype=bool)
    additive = np.float32(np.where(causal, 0, -np.inf))

    def expected(bias):
        return softmax(0.3 * q @ k.repeat(2, 1).swapaxes(2, 3) + bias) @ v.repeat(2, 1)

    close(mx.scaled_dot_product_attention(*arrays, 0.3), expected(0))
    close(mx.scaled_dot_product_attention(*arrays, 0.3, True), expected(additive))
    for mask in map(mx.array, (causal, additive)):
        close(mx.scaled_dot_product_attention_with_mask(*arrays, mask, 0.3), expected(additive))
    narrow = [array.astype(DType.BFLOAT16) for array in arrays]
    masked = mx.scaled_dot_product_attention_with_mask(*narrow, mx.array(additive), 0.3)
    assert masked.dtype is DType.BFLOAT16
    close(masked, expected(additive), 3e-2)
