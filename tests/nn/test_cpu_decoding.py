"""The CPU's kernels for decoding and for copies, against float64 at sizes that fill no vector."""

import numpy as np
import pytest

from pymlxc import core as mx, nn
from pymlxc.api.models.loading import load_internal
from pymlxc.generation.generate import prefill
from pymlxc.nn.joined import flattened
from support import tiny
from support.arrays import close, normal, rand, softmax

pytestmark = pytest.mark.skipif(
    mx.provider_info()["kernels"] == "off", reason="this build has no CPU kernels, or they are off"
)


@pytest.fixture(autouse=True)
def on_the_cpu():
    with mx.using_device("cpu"):
        yield


def llama_logits(weights, ids, heads, width):
    """Those after the last id, for two layers with one head of keys."""
    w = {
        name.removeprefix("model.").removesuffix(".weight"): x.astype(np.float64)
        for name, x in weights.items()
    }
    angles = np.arange(len(ids))[:, None] * 1e4 ** -(np.arange(0, width, 2) / width)

    def normed(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w[name]

    def turned(x):
        pairs = (x[..., : width // 2] + 1j * x[..., width // 2 :]) * np.exp(1j * angles)
        return np.concatenate([pairs.real, pairs.imag], -1)

    x = w["embed_tokens"][ids]
    for at in ("layers.0.", "layers.1."):
        h = normed(x, at + "input_layernorm")
        q, k, v = (h @ w[f"{at}self_attn.{part}_proj"].T for part in "qkv")
        scores = turned(q.reshape(-1, heads, width).swapaxes(0, 1)) @ turned(k).T * width**-0.5
        mixed = softmax(np.where(np.tri(len(ids)), scores, -np.inf)) @ v
        x = x + mixed.swapaxes(0, 1).reshape(len(ids), -1) @ w[at + "self_attn.o_proj"].T
        h = normed(x, at + "post_attention_layernorm")
        gate, up = (h @ w[f"{at}mlp.{part}_proj"].T for part in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ w[at + "mlp.down_proj"].T
    return normed(x[-1], "norm") @ w["lm_head"].T


@pytest.mark.parametrize("width", [6, 254])
def test_a_token_step(tmp_path, width):
    sizes = {"hidden_size": 45, "intermediate_size": 77, "head_dim": width}
    sizes |= {"num_attention_heads": 3, "num_key_value_heads": 1}
    folder = tiny.make_model(tmp_path / "m", tokenizer=False, **sizes)
    ids = np.random.default_rng(0).integers(tiny.VOCAB_SIZE, size=(3, 19), dtype=np.int32)
    context = prefill(load_internal(folder), ids[:, :2].tolist())
    for column in ids.T[2:]:
        context.advance(mx.from_numpy(column[:, None]))
    assert context.step.prepared is not None
    weights = tiny.load_weights(folder / "model.safetensors")
    close(context.logits, np.array([llama_logits(weights, row, 3, width) for row in ids]), 3e-5)


def in_bytes(x):
    """Each run of 8 as whole multiples of 1/127 of its largest."""
    runs = x.astype(np.float64).reshape(-1, 8)
    unit = np.maximum(np.abs(runs).max(1, keepdims=True), 1e-30) / 127
    return (np.rint(runs / unit) * unit).reshape(x.shape)


@pytest.mark.filterwarnings("ignore:.*changed nothing")
@pytest.mark.parametrize(("group", "inner"), [(32, 32), (32, 608), (64, 576), (128, 384)])
@pytest.mark.parametrize("rows", [1, 15, 24, 25])
def test_int8_rounds_a_few_rows_before_4_bit_weights(rows, group, inner):
    x = normal(rows, inner)
    x[0, 8:16] = 0
    for bits in (4, 8):
        layer = nn.new_quantized_linear(
            *mx.quantize(rand(37, inner), group, bits), None, group, bits
        )
        weight = layer.dense_weight().numpy().astype(np.float64)
        with mx.cpu_precision("int8"):
            y = layer.forward(mx.from_numpy(x))
            trained = mx.vjp(lambda xs, f=layer.forward: [f(xs[0])], [mx.from_numpy(x)], [y])[0][0]
        close(y, (in_bytes(x) if bits == 4 and rows <= 24 else x) @ weight.T, 2e-4)
        close(trained, x @ weight.T, 2e-4)


def test_int8_keeps_a_row_that_is_not_finite_apart():
    layer = nn.new_quantized_linear(*mx.quantize(rand(5, 64), 64, 4), None, 64, 4)
    x = normal(3, 64)
    x[0, 3], x[1, 60] = np.nan, np.inf
    with mx.cpu_precision("int8"):
        finite = np.isfinite(layer.forward(mx.from_numpy(x)).numpy())
    assert finite.tolist() == [[False] * 5, [False] * 5, [True] * 5]


@pytest.mark.parametrize("form", ["bfloat16", "float16", 4, 8, "mxfp4"])
def test_a_tables_rows(form):
    if form in (4, 8, "mxfp4"):
        bits, mode = (4, form) if form == "mxfp4" else (form, "affine")
        codes, scales, *biases = mx.quantize(rand(11, 96), 32, bits, mode)
        table = nn.Embedding(codes, scales, (biases or [None])[0], 32, bits)
    else:
        table = nn.Embedding(rand(11, 37).astype(mx.DType.parse(form)))
    ids = np.array([[10, 0, 3], [3, 99, -1]])
    rows = table.lookup(mx.array(ids), mx.DTYPE_FLOAT32)
    close(rows, table.dense_weight().numpy()[ids.clip(0, 10)], 1e-6)


def test_arrays_are_joined_in_order():
    parts = [normal(3, 5), normal(1), normal(301, 211), normal(7, 9, seed=1), normal(40001)]
    arrays = [mx.from_numpy(part) for part in parts]
    parts[3], arrays[3] = parts[3].T, arrays[3].T
    close(flattened(arrays), [np.concatenate(parts, None)], 0)
