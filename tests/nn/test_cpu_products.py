"""The CPU's products against float64, in both precisions and at sizes that fill no tile."""

import numpy as np
import pytest

from pymlxc import core as mx, nn
from pymlxc.core.kernels.precision import PRECISIONS, cpu_precision
from pymlxc.nn.attention import attention
from pymlxc.nn.projection import Projections
from support.arrays import rand

FORMS = ["float32", "float16", "bfloat16", (4, 32), (4, 64), (4, 128), (8, 32), (8, 128), "mxfp4"]
FEW_ROWS = 12  # Up to here, a forward product is float32 in any precision.
BY_ROWS = 277  # Enough that AMX gives each of 16 threads a band of its own.
pytestmark = pytest.mark.skipif(
    mx.provider_info()["kernels"] == "off", reason="this build has no CPU kernels, or they are off"
)


@pytest.fixture(autouse=True, params=PRECISIONS)
def precision(request):
    with mx.using_device("cpu"), cpu_precision(request.param):
        yield request.param


def exact(array):
    return array.astype(mx.DTYPE_FLOAT32).numpy().astype(np.float64)


def operand(values, precision):
    """As a product takes them."""
    return exact(mx.array(values, mx.DTYPE_FLOAT32).astype(mx.DType.parse(precision)))


def error(array, expected):
    return np.abs(exact(array) - expected).max() / np.sqrt(np.mean(expected**2))


def group_of(form):
    return 32 if form == "mxfp4" else form[1]


def layer_of(form, outer, inner, seed=0, bias=None):
    weight = rand(outer, inner, scale=inner**-0.5, seed=seed)
    if form == "mxfp4":
        return nn.Linear(*mx.quantize(weight, 32, 4, form)[:2], None, bias, 32, 4)
    if isinstance(form, str):
        return nn.Linear(weight.astype(mx.DType.parse(form)), bias=bias)
    bits, group = form
    parts = mx.quantize(weight.astype(mx.DTYPE_BFLOAT16), group, bits)
    return nn.new_quantized_linear(*parts, bias, group, bits)


@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.parametrize(
    ("rows", "inner", "outer"),
    [(1, 333, 67), (11, 129, 35), (13, 1, 1), (51, 701, 813), (BY_ROWS, 801, 781), (BY_ROWS, 1, 1)],
)
def test_products_and_their_gradients(precision, form, rows, inner, outer):
    inner = inner if form in FORMS[:3] else -inner // group_of(form) * -group_of(form)
    layer, x, seed = layer_of(form, outer, inner), rand(rows, inner, seed=1), rand(rows, outer)
    (y,), (dx,) = mx.vjp(lambda xs: [layer.forward(xs[0])], [x], [seed])
    weight, forward = exact(layer.dense_weight()), precision if rows > FEW_ROWS else "float32"
    assert error(y, operand(exact(x), forward) @ operand(weight, forward).T) < 1e-5
    assert error(dx, operand(exact(seed), precision) @ operand(weight, precision)) < 1e-5


@pytest.mark.parametrize("form", ["float32", "bfloat16", (4, 32), (8, 32), "mxfp4"], ids=str)
def test_a_gradient_that_is_summed_in_slices(precision, form):
    layer, seed = layer_of(form, 16411, 32), rand(3, 16411)
    (dx,) = mx.vjp(lambda xs: [layer.forward(xs[0])], [rand(3, 32)], [seed])[1]
    weight = operand(exact(layer.dense_weight()), precision)
    assert error(dx, operand(exact(seed), precision) @ weight) < 1e-5


@pytest.mark.parametrize(("rows", "inner", "outer"), [(1, 3, 2), (709, 53, 101)])
def test_the_gradients_of_a_weight_and_a_bias(precision, rows, inner, outer):
    x, seed = rand(rows, inner), rand(rows, outer, seed=1)
    _, (dw, d_bias) = mx.vjp(
        lambda p: Projections([nn.Linear(p[0], bias=p[1])]).forward(x),
        [rand(outer, inner), rand(outer)],
        [seed],
    )
    dy = operand(exact(seed), precision)
    assert error(dw, dy.T @ operand(exact(x), precision)) < 1e-5
    assert error(d_bias, dy.sum(0)) < 1e-5


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize(
    ("forms", "rows", "inner"),
    [
        *((FORMS[:3], rows, 67) for rows in (3, 71, BY_ROWS, 1501)),
        *(([(4, 64), "mxfp4", (8, 32)], rows, 704) for rows in (37, BY_ROWS)),
    ],
)
def test_adapted_projections(precision, dropout, forms, rows, inner):
    widths, ranks, scale, key = (45, 19, 130), {0: 5, 2: 33}, 1.5, mx.random_key(3)
    biases = [rand(45, seed=4), rand(19, seed=5).astype(mx.DTYPE_FLOAT16), None]
    layers = [layer_of(forms[i], widths[i], inner, i, biases[i]) for i in range(3)]
    x, seeds = rand(1, rows, inner, seed=6), [rand(1, rows, n, seed=n) for n in widths]
    factors = {
        i: (rand(rank, inner, scale=inner**-0.5, seed=rank), rand(widths[i], rank, scale=0.3))
        for i, rank in ranks.items()
    }

    def outputs(inputs):
        for (i, rank), a, b in zip(ranks.items(), inputs[1::2], inputs[2::2], strict=True):
            layers[i].lora = nn.LoRALinear(layers[i], a, b, scale, rank, scale * rank, dropout)
        with mx.random_stream(key):
            return Projections(layers).forward(inputs[0])

    ys, grads = mx.vjp(outputs, [x, *factors[0], *factors[2]], seeds)

    with mx.random_stream(key):  # MLX's own draws
        masks = {i: exact(mx.random_bernoulli(1 - dropout, x.shape))[0] for i in ranks}
    expected_ys, dx, d_factors = [], 0, []
    for i, layer in enumerate(layers):
        weight, dy = exact(layer.dense_weight()), exact(seeds[i])[0]
        y = exact(x)[0] @ weight.T + (0 if biases[i] is None else exact(biases[i]))
        dx = dx + dy @ weight
        if i in ranks:
            (a, b), kept = map(exact, factors[i]), masks[i] / (1 - dropout)
            seen, d_low = exact(x)[0] * kept, scale * dy @ b
            y, dx = y + scale * seen @ a.T @ b.T, dx + d_low @ a * kept
            d_factors += [d_low.T @ seen, scale * dy.T @ seen @ a.T]
        expected_ys.append(y)
    for result, expected in zip([*ys, *grads], [*expected_ys, dx, *d_factors], strict=True):
        assert error(result, expected) < {"float32": 1e-5, "bfloat16": 3e-2}[precision]


@pytest.mark.parametrize(("length", "width"), [(1, 7), (203, 35)])
def test_attention(precision, length, width):
    inputs = [rand(1, heads, length, width, seed=i) for i, heads in enumerate((6, 2, 2))]
    seed, scale = rand(1, 6, length, width, seed=4), width**-0.5
    (y,), grads = mx.vjp(lambda qkv: [attention(*qkv, scale)], inputs, [seed])

    q, k, v, dy = (exact(a).reshape(2, -1, length, width) for a in (*inputs, seed))
    p = np.tril(np.exp(scale * q @ k.swapaxes(2, 3)))
    p /= p.sum(-1, keepdims=True)
    dp = dy @ v.swapaxes(2, 3)
    ds = scale * p * (dp - (p * dp).sum(-1, keepdims=True))
    expected = [p @ v, ds @ k, (ds.swapaxes(2, 3) @ q).sum(1), (p.swapaxes(2, 3) @ dy).sum(1)]
    for result, values in zip([y, *grads], expected, strict=True):
        tolerance = {"float32": 1e-5, "bfloat16": 3e-2}[precision]
        np.testing.assert_allclose(exact(result).ravel(), values.ravel(), atol=tolerance)


@pytest.mark.parametrize(
    ("form", "softcap"),
    [*((form, 0.0) for form in FORMS[:4]), ((8, 32), 3.0), ("mxfp4", 3.0)],
    ids=str,
)
@pytest.mark.parametrize(
    ("rows", "inner", "classes"),
    [(3, 33, 4133), (51, 97, 67), (BY_ROWS, 1, 2049), (1061, 35, 2101)],
)
def test_a_frozen_heads_loss(precision, form, softcap, rows, inner, classes):
    inner = inner if form in FORMS[:3] else -inner // group_of(form) * -group_of(form)
    bias = mx.array(np.linspace(0, 3, classes), mx.DTYPE_FLOAT32)  # Later logits are the larger.
    head, x, seed = layer_of(form, classes, inner, 0, bias), rand(rows, inner, seed=1), rand(rows)
    targets = np.linspace(0, classes - 1, rows).astype(np.int32)

    def losses(xs):
        return [nn.linear_token_cross_entropy(xs[0], head, mx.array(targets), softcap)]

    (found,), (dx,) = mx.vjp(losses, [x], [seed])

    weight, forward = exact(head.dense_weight()), precision if rows > FEW_ROWS else "float32"
    logits = operand(exact(x), forward) @ operand(weight, forward).T + exact(bias)
    slopes = 1 - np.tanh(logits / softcap) ** 2 if softcap else 1
    chances = np.exp(softcap * np.tanh(logits / softcap) if softcap else logits)
    chances /= chances.sum(1, keepdims=True)
    chosen = targets[:, None] == np.arange(classes)
    assert error(found, -np.log(chances[chosen])) < 1e-5
    assert losses([x])[0].tolist() == found.tolist()
    expected = (chances - chosen) * slopes * exact(seed)[:, None] @ weight
    assert error(dx, expected) < {"float32": 1e-5, "bfloat16": 2e-2}[precision]


def test_a_sure_prediction_keeps_its_small_loss_and_gradient():
    head, x = nn.Linear(mx.array([[1.0], [0.0], [-1.0]])), mx.array([[30.0]])
    loss = mx.value_and_grad(lambda xs: nn.linear_token_cross_entropy(*xs, head, mx.array([0]))[0])
    (value,), (slope,) = loss.apply(x)
    np.testing.assert_allclose([value.item(), -slope.item()], np.exp(-30), rtol=1e-5)


def test_rounding_keeps_what_is_not_finite():
    x = np.ones((FEW_ROWS + 1, 40), np.float32)
    x.view(np.uint32)[[0, 1, 2], [0, 33, 39]] = 0x7FFFFFFF, 0x7F800001, 0xFF800000
    y = nn.Linear(mx.ones((3, 40))).forward(mx.from_numpy(x)).numpy()
    np.testing.assert_array_equal(y[:4, 0], [np.nan, np.nan, -np.inf, 40])
