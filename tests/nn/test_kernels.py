"""Each CPU kernel against the plain composition of mlx-c ops, in value and gradient."""

import numpy as np
import pytest

from pymlxc import core as mx, nn
from pymlxc.common.errors import MLXError
from pymlxc.core.kernels import table
from pymlxc.nn.activation import gated
from pymlxc.nn.attention import attention, self_attention, take_tokens
from pymlxc.nn.fused import kept_and_normed, residual_sum
from pymlxc.nn.rotary import Rotary
from support.arrays import close, normal, rand

HALVES = [mx.DTYPE_FLOAT16, mx.DTYPE_BFLOAT16]
pytestmark = pytest.mark.skipif(
    mx.provider_info()["kernels"] == "off", reason="this build has no CPU kernels, or they are off"
)


@pytest.fixture(autouse=True)
def on_the_cpu():
    with mx.using_device("cpu"):
        yield


@pytest.fixture
def compare(monkeypatch):
    """Checks `fn` with kernels on against off, and that a kernel ran only when they were on."""
    calls = []

    def watched(entry):
        return entry._replace(run=lambda *inputs: calls.append(entry) or entry.run(*inputs))

    originals = [(entries, entries[:-1]) for entries in table.TABLE.values()]
    for entries, kernels in originals:
        entries[:-1] = map(watched, kernels)

    def run(fn, inputs, enabled):
        monkeypatch.setattr(table, "enabled", enabled)
        calls.clear()
        plain = fn(*inputs)
        seed = rand(*plain.shape, seed=9).astype(plain.dtype)
        outputs, grads = mx.vjp(lambda xs: [fn(*xs)], inputs, [seed])
        assert bool(calls) == enabled
        return [plain, *outputs, *grads]

    def check(fn, *inputs, tolerance=2e-5):
        fast, plain = run(fn, inputs, True), run(fn, inputs, False)
        assert [a.dtype for a in fast] == [a.dtype for a in plain]
        close(fast, plain, tolerance)

    yield check
    for entries, kernels in originals:
        entries[:-1] = kernels


def strided(array):
    """The same values, reversed in memory along the last axis and with gaps."""
    spread = np.repeat(array.numpy()[..., ::-1], 2, axis=-1)
    return mx.from_numpy(spread).astype(array.dtype)[..., ::-2]


def poisoned(*shape):
    """Rows 0, 1 and 2 hold an infinity, a negative infinity and a NaN; the others are clean."""
    values = normal(*shape)
    values[[0, 1, 2], ..., [1, 2, 0]] = np.reshape(
        [np.inf, -np.inf, np.nan], (3, *[1] * (len(shape) - 2))
    )
    return mx.from_numpy(values)


@pytest.mark.parametrize("dtype", [mx.DTYPE_FLOAT32, *HALVES])
@pytest.mark.parametrize(
    ("rows", "inner", "outer"), [(1, 1, 1), (1, 67, 35), (7, 33, 130), (25, 5, 3), (61, 801, 773)]
)
def test_dense_products(compare, dtype, rows, inner, outer):
    layer = nn.Linear(rand(outer, inner, scale=inner**-0.5).astype(dtype))
    compare(layer.forward, rand(rows, inner, seed=1))


def test_every_16_bit_weight_widens_exactly():
    bits = mx.from_numpy(np.arange(2**16, dtype=np.uint16).reshape(-1, 1))
    for dtype in HALVES:
        weight = mx.view(bits, dtype)
        close(nn.Linear(weight).forward(mx.ones((1,))), weight.numpy()[:, 0].astype(np.float32), 0)


@pytest.mark.parametrize(("bits", "group"), [(4, 32), (4, 64), (8, 64), (8, 128)])
@pytest.mark.parametrize("dtype", [mx.DTYPE_FLOAT32, *HALVES])
@pytest.mark.parametrize(("rows", "inner", "outer"), [(3, 128, 37), (53, 896, 411)])
def test_quantised_products(compare, bits, group, dtype, rows, inner, outer):
    parts = mx.quantize(rand(outer, inner, scale=inner**-0.5).astype(dtype), group, bits)
    layer = nn.new_quantized_linear(*parts, None, group, bits)
    compare(layer.forward, rand(rows, inner, seed=1))


@pytest.mark.parametrize("bits", [0, 4, 8])
@pytest.mark.parametrize("tokens", [1, 70])
def test_expert_products(compare, bits, tokens):
    weight, bias = rand(5, 37, 64, scale=0.1), rand(5, 37)
    layer = nn.new_switch_linear(weight.astype(mx.DTYPE_BFLOAT16), bias)
    if bits:
        layer = nn.new_quantized_switch_linear(*mx.quantize(weight, 32, bits), bias, 32, bits)
    experts = mx.array(np.random.default_rng(0).integers(0, 4, (tokens, 2)), mx.DTYPE_UINT32)
    compare(lambda x: layer.forward(x, experts), rand(tokens, 1, 1, 64))


@pytest.mark.parametrize("rows", [1, 70])
def test_mxfp4_products(compare, rows):
    codes, scales = mx.quantize(rand(5, 37, 96, scale=0.1), mode="mxfp4")
    experts = mx.array(np.arange(rows) % 5, mx.DTYPE_UINT32)
    stack = nn.SwitchLinear(codes, scales=scales, group_size=32, bits=4)
    compare(lambda x: stack.forward(x, experts), rand(rows, 1, 96))
    compare(nn.Linear(codes[0], scales[0], group_size=32, bits=4).forward, rand(rows, 96))


@pytest.mark.parametrize("window", [0, 9])
def test_attention_with_sinks(compare, window):
    sinks, k = mx.array([-200.0, -1.0, 0.5, 2.0, 4.0, 200.0]), rand(2, 2, 45, 8, seed=1)
    compare(lambda *qkv: attention(*qkv, 0.4, window=window, sinks=sinks), rand(2, 6, 40, 8), k, -k)


def test_taking_tokens_adds_up_repeated_gradients(compare):
    compare(lambda x: take_tokens(x, mx.array([4, 0, 4, 2, 4, 0])), strided(rand(1, 5, 19)))


def test_products_of_strided_and_non_finite_input(compare):
    compare(nn.Linear(rand(33, 19).T).forward, strided(rand(2, 15, 33)))
    compare(nn.Linear(rand(19, 33)).forward, poisoned(5, 33))
    compare(nn.Linear(rand(19, 33)).forward, poisoned(40, 33))


@pytest.mark.parametrize("shape", [(1,), (3, 17), (2, 70, 531), (1, 5000)])
@pytest.mark.parametrize("dtype", [None, mx.DTYPE_FLOAT32, *HALVES])
def test_rms_norm(compare, shape, dtype):
    weight = None if dtype is None else rand(shape[-1], seed=2).astype(dtype)
    compare(lambda x: mx.rms_norm(x, weight, 1e-2), rand(*shape))


@pytest.mark.parametrize("shape", [(17,), (3, 17), (2, 70, 131)])
def test_a_residual_block_and_its_norms_weight(compare, shape):
    def block(x, weight):
        kept, normed = kept_and_normed(x, weight, 1e-2)
        return residual_sum(kept, mx.rms_norm(normed * kept, weight, 1e-2))

    compare(block, strided(rand(*shape)), rand(shape[-1], seed=2), tolerance=1e-4)


def test_rms_norm_of_strided_and_non_finite_input(compare):
    weight = strided(rand(21))
    compare(lambda x: mx.rms_norm(x, weight, 1e-5), strided(rand(4, 21)))
    compare(lambda x: mx.rms_norm(x, weight, 1e-5), poisoned(5, 21))


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_gated_activations(compare, activation):
    def fn(gate, up):
        return gated(gate, up, activation)

    compare(fn, rand(3, 17, scale=3), rand(3, 17, seed=1))
    compare(fn, strided(rand(90, 531, scale=2)), rand(531, 90).T)
    compare(fn, mx.array([[-200.0, -88, -20, 0, 20, 89, 200]]), mx.ones((1, 7)))
    compare(fn, poisoned(5, 21), rand(5, 21))


@pytest.mark.parametrize(
    ("shape", "half"), [((1, 1, 1, 2), 1), ((2, 3, 5, 18), 9), ((1, 4, 9, 40), 7)]
)
def test_rotation(compare, shape, half):
    inverse = 100.0 ** -np.linspace(0, 1, half)
    inverse[-1] *= half == 1
    rotary = Rotary(inverse, magnitude=1.2)
    for x in (rand(*shape), strided(rand(*shape))):
        compare(lambda x: rotary.at(3, shape[2])(x), x)


def test_rotation_of_non_finite_input(compare):
    compare(lambda x: Rotary(np.array([1.0, 0.3, 0.1])).at(1, 2)(x), poisoned(4, 1, 2, 6))


@pytest.mark.parametrize("options", [{}, {"window": 1}, {"window": 9}, {"softcap": 1.5}])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "length", "keys"),
    [(1, 1, 1, 1), (6, 2, 1, 23), (4, 4, 33, 33), (6, 2, 70, 81)],
)
def test_attention(compare, options, heads, kv_heads, length, keys):
    q, k, v = (
        rand(2, heads, length, 7),
        rand(2, kv_heads, keys, 7, seed=1),
        rand(2, kv_heads, keys, 5),
    )
    compare(lambda *qkv: attention(*qkv, 0.4, **options), q, k, v)


@pytest.mark.parametrize("window", [0, 6])
def test_attention_between_packed_rows_and_any_first_keys(compare, window):
    packed = np.repeat([0, 1, 41, 44], [1, 40, 3, 36])
    arbitrary = np.random.default_rng(0).integers(-5, 90, 80)
    first = mx.array(np.stack([packed, arbitrary]), mx.DTYPE_INT32)
    q = rand(2, 80, 4, 8).transpose(0, 2, 1, 3)
    k, v = (
        strided(rand(2, 2, 80, 8)),
        mx.broadcast_to(rand(2, 2, 1, 8), (2, 2, 80, 8)) + rand(80, 1),
    )
    compare(lambda *qkv: attention(*qkv, 0.3, first=first, window=window), q, k, v)


@pytest.mark.parametrize(("window", "softcap"), [(0, 0.0), (9, 1.5), (500, 0.0)])
@pytest.mark.parametrize("half", [0, 2, 5])
@pytest.mark.parametrize(("heads", "kv_heads", "length"), [(1, 1, 1), (4, 4, 33), (6, 2, 150)])
def test_self_attention(compare, window, softcap, half, heads, kv_heads, length):
    rotation = Rotary(0.5 ** np.arange(half), magnitude=1.2).at(3, length) if half else None
    q, k, v = (rand(2, length, n * 10, seed=i) for i, n in enumerate((heads, kv_heads, kv_heads)))
    options = None, 0.4, window, softcap
    compare(lambda *qkv: self_attention(*qkv, 10, rotation, {}, options), q, k, v)


@pytest.mark.parametrize("lay_out", [strided, lambda x: x, lambda x: mx.concatenate([x, x], 2)])
def test_self_attention_of_packed_rows_in_any_layout(compare, lay_out):
    first = mx.array(np.repeat([0, 1, 41, 44], [1, 40, 3, 36])[None], mx.DTYPE_INT32)
    q, k = lay_out(rand(2, 80, 4, 8))[:, :, :4], lay_out(rand(2, 80, 16, seed=1))[:, :, -16:]
    v, rotation = rand(16, 80, 2).T, Rotary(np.array([1.0, 0.3, 0.1])).at(0, 80)

    def attend(*qkv):
        return self_attention(*qkv, 8, rotation, {}, (mx.broadcast_to(first, (2, 80)), 0.3, 0, 0.0))

    compare(attend, q, k, v)
    compare(lambda *qkv: attend(*qkv).sum(1), q, k, v)  # Its cotangent is a broadcast.


@pytest.mark.parametrize(
    ("q", "k", "v", "positions"),
    [
        ((1, 5, 12), (1, 5, 8), (1, 5, 8), 5),
        ((1, 5, 8), (1, 6, 8), (1, 6, 8), 5),
        ((1, 5, 8), (1, 5, 8), (1, 5, 4), 5),
        ((1, 5, 6), (1, 5, 6), (1, 5, 6), 5),
        ((5, 8), (5, 8), (5, 8), 8),
        ((1, 5, 8), (1, 5, 8), (1, 5, 8), 4),
    ],
)
def test_self_attention_refuses_what_does_not_fit(q, k, v, positions):
    rotation = Rotary(np.ones(2)).at(0, positions)
    with pytest.raises(MLXError, match="do not fit"):
        self_attention(*map(mx.ones, (q, k, v)), 4, rotation, {}, (None, 1.0, 0, 0.0))


def test_the_gradient_of_long_attention_holds_few_copies_of_the_keys():
    inputs = [rand(1, 16, 1024, 128, seed=i) for i in range(4)]
    mx.eval(*inputs), mx.synchronize(), mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(*mx.vjp(lambda qkv: [attention(*qkv, 0.1)], inputs[:3], inputs[3:])[1])
    # Three gradients, and two more shares each of the keys' and the values'.
    assert mx.get_peak_memory() - before < 7.5 * inputs[0].num_bytes()


def test_attention_passes_non_finite_values_on():
    k = rand(4, 1, 5, 6, seed=1)
    finite = np.isfinite(attention(poisoned(4, 1, 5, 6), k, k, 1.0).numpy()).all(axis=(1, 2, 3))
    assert finite.tolist() == [False, False, False, True]


@pytest.mark.parametrize("shape", [(1,), (3, 17), (2, 9, 5003)])
def test_cross_entropy(compare, shape):
    targets = mx.array(np.random.default_rng(0).integers(0, shape[-1], shape[:-1]))
    for logits in (rand(*shape, scale=30), strided(rand(*shape))):
        compare(lambda x: nn.token_cross_entropy(x, targets), logits)


def test_cross_entropy_of_non_finite_logits(compare):
    compare(lambda x: nn.token_cross_entropy(x, mx.array([0, 0, 3, 1, 2])), poisoned(5, 21))


@pytest.mark.parametrize("classes", [1, 2048, 5003])
@pytest.mark.parametrize("scale", [1, 100])
def test_a_frozen_heads_loss(compare, classes, scale):
    head = nn.Linear(strided(rand(classes, 6)), bias=strided(rand(classes)))
    targets = strided(mx.array(np.linspace(0, classes - 1, 9), mx.DTYPE_INT32))
    x = strided(rand(9, 6, scale=scale))
    compare(lambda x: nn.linear_token_cross_entropy(x, head, targets), x, tolerance=2e-5 * scale)


def test_a_heads_loss_with_no_cap_a_trained_bias_or_constant_rows(compare):
    weight, x, targets = rand(50, 6), rand(9, 6, seed=1), mx.arange(9)

    def losses(x, bias):
        return nn.linear_token_cross_entropy(x, nn.Linear(weight, bias=bias), targets, None)

    compare(losses, x, rand(50))
    compare(lambda y: losses(y, None) * losses(x, None), rand(9, 6, seed=2))
    compare(
        lambda y: mx.checkpoint(lambda ys: [losses(ys[0], None) * losses(y, None)])([2 * y])[0], x
    )


def test_a_frozen_heads_loss_with_logits_that_are_not_finite(compare):
    bias = np.where(np.arange(5003) < 2100, -np.inf, 0).astype(np.float32)  # more than a block
    head, targets = nn.Linear(rand(5003, 6), bias=mx.array(bias)), mx.array([2100, 5002, 7, 4000])
    compare(lambda x: nn.linear_token_cross_entropy(x, head, targets), rand(4, 6))
    losses = nn.linear_token_cross_entropy(poisoned(4, 6), nn.Linear(head.weight), targets)
    assert np.isfinite(losses.numpy()).tolist() == [False, False, False, True]


@pytest.mark.parametrize("dtype", HALVES)
def test_16_bit_activations_keep_their_dtype(compare, dtype):
    layer, x = nn.Linear(rand(8, 8, scale=0.3).astype(dtype)), rand(1, 2, 3, 8).astype(dtype)

    def block(x):
        h = mx.rms_norm(gated(layer.forward(x), x, "silu"), None, 1e-2)
        return attention(h, h, h, 0.3)

    compare(block, x, tolerance=0.1)


def test_other_transforms_fall_back_and_agree(monkeypatch, tmp_path):
    layer, rotary = nn.Linear(rand(8, 8, scale=0.3).astype(mx.DTYPE_BFLOAT16)), Rotary(np.ones(4))
    x, direction, targets = rand(1, 2, 3, 8), rand(1, 2, 3, 8, seed=1), mx.array([[[1, 2, 3]] * 2])

    def loss(xs):
        h = rotary.at(0, 3)(mx.rms_norm(gated(layer.forward(xs[0]), xs[0], "silu"), None, 1e-2))
        return [nn.cross_entropy_loss(attention(h, h, h, 0.3), targets)]

    def gradient(xs):
        return mx.value_and_grad(loss).apply(*xs)[1]

    def transformed():
        mx.export_function(tmp_path / "f.mlxfn", mx.Closure(gradient), [x])
        return [
            *mx.jvp(loss, [x], [direction])[1],
            *mx.jvp(gradient, [x], [direction])[1],
            *mx.vjp(gradient, [x], [direction])[1],
            *mx.vmap(gradient)([mx.stack([x, direction])]),
            *mx.import_function(tmp_path / "f.mlxfn").apply(x),
            *gradient([x]),
        ]

    fast = transformed()
    monkeypatch.setattr(table, "enabled", False)
    close(fast, transformed())


def test_a_traced_weight_gets_its_gradient():
    x, weight, scale = normal(5, 4), normal(3, 4), normal(4)
    fn = mx.value_and_grad(
        lambda p: [nn.Linear(p[0]).forward(mx.rms_norm(mx.array(x), p[1], 0.0)).sum()], 0, 1
    )
    normed = x / np.sqrt((x**2).mean(-1, keepdims=True))
    expected = [np.tile((normed * scale).sum(0), (3, 1)), normed.sum(0) * weight.sum(0)]
    close(fn.apply(mx.array(weight), mx.array(scale))[1], expected)


@pytest.mark.parametrize("forms", ["nn", "nt", "tn", "tt"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_mlx_products_shared_between_threads(forms, dtype):
    for m, n in ((301, 97), (97, 301)):
        a, b = normal(m, 83).astype(dtype), normal(83, n).astype(dtype)
        pair = [
            mx.array(x.T).T if f == "t" else mx.array(x) for x, f in zip((a, b), forms, strict=True)
        ]
        close(mx.matmul(*pair), a @ b, 1e-4)
