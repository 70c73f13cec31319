"""`cpu_precision("int8")` stays within its block and out of training, and says if it is idle."""

import contextlib
import warnings

import numpy as np
import pytest

import pymlxc as mlx
from pymlxc import core as mx, nn
from pymlxc.core.kernels import table
from pymlxc.generation.generate import GenerateConfig, sample_batch
from support import tiny
from support.arrays import close, rand

pytestmark = pytest.mark.skipif(
    mx.provider_info()["kernels"] == "off", reason="this build has no CPU kernels, or they are off"
)


@pytest.fixture(autouse=True)
def on_the_cpu():
    with mx.using_device("cpu"), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*int8")
        yield


@pytest.fixture(scope="module")
def packs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("int8")
    tiny.make_model(folder / "0")
    for bits in (4, 8):
        mlx.quantize_model_pack(model_path=folder / "0", output_path=folder / str(bits), bits=bits)
    return folder


@contextlib.contextmanager
def idle_int8():
    with pytest.warns(UserWarning, match="changed nothing") as caught, mx.cpu_precision("int8"):
        yield
    assert sum("changed nothing" in str(each.message) for each in caught) == 1


@pytest.mark.parametrize("bits", [0, 8])
def test_other_weights_are_reported(packs, bits):
    model = mlx.load_model(packs / str(bits), device="cpu")
    with idle_int8():
        model.generate("the", max_tokens=3)


def test_a_4_bit_model_is_reported_only_where_nothing_is_rounded(packs, monkeypatch):
    model = mlx.load_model(packs / "4", device="cpu")
    session = model.new_session()
    session.prefill("the")
    for _ in range(2):
        with mx.cpu_precision("int8"), mx.cpu_precision("int8"):
            session.generate(max_tokens=3)
    with idle_int8():
        stream = model.generate_stream("the", max_tokens=3)
    assert list(stream)
    with idle_int8():
        sample_batch(model.internal(), [[n, 5] for n in range(3, 28)], GenerateConfig(max_tokens=2))
    monkeypatch.setattr(table, "enabled", False)
    with idle_int8():
        model.generate("the", max_tokens=3)


def test_a_compiled_function_does_not_carry_it_out_of_the_block():
    layer = nn.new_quantized_linear(*mx.quantize(rand(5, 64), 64, 4), None, 64, 4)
    x, compiled = rand(2, 64), mx.compile_shapeless(lambda xs: [layer.forward(xs[0])])
    with idle_int8():
        compiled(x)
    close(compiled(x)[0], layer.forward(x), 0)


@pytest.mark.filterwarnings("ignore:.*as plain text")
@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_training_is_the_same_within_the_block(packs, method):
    def trained():
        mlx.seed(0)
        model = mlx.load_model(packs / "4", device="cpu")
        if method == "sft":
            rows = [{"input_ids": [5, 6, 7, 8]}]
            mlx.train_sft(model, rows, mlx.SFTConfig(epochs=2), valid=rows)
        else:
            rows = [{"prompt": "a", "chosen": "b", "rejected": "c"}]
            mlx.train_dpo(model, rows, mlx.DPOConfig(epochs=2), valid=rows)
        return np.concatenate([x.numpy() for x in model.internal().adapter.values()], None)

    with idle_int8():
        within = trained()
    assert np.array_equal(within, trained())
