"""The quantisation modes whose codes are small floats, against the formats' definitions."""

import numpy as np
import pytest

from pymlxc import core as mx
from support.arrays import close, gradient, normal, rand

BYTES = np.arange(256)
EXPONENTS, FRACTIONS = BYTES >> 3 & 15, (BYTES & 7) / 8
E4M3 = (
    np.where(BYTES < 128, 1, -1)
    * 2.0 ** (np.maximum(EXPONENTS, 1) - 7)
    * (FRACTIONS + (EXPONENTS > 0))
)
E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()
E8M0 = 2.0 ** (BYTES - 127)
# The values of each mode's codes and of its scales.
MODES = {"mxfp4": (E2M1, E8M0), "mxfp8": (E4M3, E8M0), "nvfp4": (E2M1, E4M3)}


def decoded(codes, scales, mode):
    values, factors = MODES[mode]
    packed = codes.numpy().view(np.uint8)
    if len(values) == 16:
        packed = np.stack([packed & 15, packed >> 4], -1)
    groups = values[packed].reshape(*scales.shape, -1) * factors[scales.numpy()][..., None]
    return groups.reshape(*scales.shape[:-1], -1)


def test_fp8():
    numbers = BYTES[BYTES & 127 != 127].astype(np.uint8)  # The two others are NaN.
    close(mx.from_fp8(mx.array(numbers), mx.DTYPE_FLOAT32), E4M3[numbers], 0)
    close(mx.to_fp8(mx.array(E4M3[numbers] * 1.01, mx.DTYPE_FLOAT32)), numbers, 0)


@pytest.mark.parametrize("mode", MODES)
def test_products_and_their_gradients(mode):
    w, x = normal(2, 64, 128), normal(2, 3, 128)
    codes, scales = mx.quantize(mx.array(w), mode=mode)
    dense = decoded(codes, scales, mode)
    assert np.std(dense - w) < 0.2
    close(mx.dequantize(codes, scales, dtype=mx.DTYPE_FLOAT32, mode=mode), dense)

    def plain(x):
        return mx.quantized_matmul(x, codes, scales, mode=mode)

    def gathered(x):
        chosen = mx.array([0, 1])
        return mx.gather_qmm(x, codes, scales, rhs_indices=chosen, mode=mode, sorted_indices=True)

    for product in (plain, gathered):
        close(product(mx.array(x)), x @ dense.swapaxes(1, 2), 1e-3)
        close(gradient(product, mx.array(x)), [np.ones((2, 3, 64)) @ dense], 1e-3)
    with pytest.raises(ValueError, match=f"in mode {mode}"):
        mx.dequantize(codes, scales, scales, mode=mode)


@pytest.mark.cpu_only
@pytest.mark.parametrize("mode", ["mxfp8", "nvfp4"])
def test_a_product_with_both_sides_quantised(mode):
    x, w = rand(1, 64), mx.quantize(rand(32, 64), mode=mode)
    expected = decoded(*mx.quantize(x, mode=mode), mode) @ decoded(*w, mode).T
    close(mx.qqmm(x, *w, mode=mode), expected, 1e-3)
