"""Metal's Python branches, with the ops on the CPU."""

import numpy as np
import pytest

import pymlxc as mlx
from pymlxc import core as mx
from pymlxc.core.native import lib
from pymlxc.models.batch import TokenRow, bucket
from pymlxc.nn import low_rank
from support import tiny
from support.backends import WORKING_SET, pretend_mac

pytestmark = pytest.mark.cpu_only

ROWS = [{"input_ids": list(range(3 + n, 3 + 2 * n))} for n in (9, 40, 17, 23)]


@pytest.fixture
def folder(tmp_path):
    return tiny.make_model(tmp_path / "model", tokenizer=False)


@pytest.fixture
def mac(monkeypatch):
    pretend_mac(monkeypatch)


def calls_of(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *inputs: calls.append(inputs) or real(*inputs))
    return calls


def losses(folder, **settings):
    lora = mlx.LoRAConfig(target_keys=["q_proj", "v_proj", "up_proj"])
    config = mlx.SFTConfig(lora=lora, learning_rate=1e-2, epochs=3, batch_size=4, **settings)
    with mlx.load_model(folder) as model:
        return model.train_sft(ROWS, config).losses


@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize("pack", [False, True])
def test_training_stacks_projections_and_gives_attention_no_mask(
    folder, monkeypatch, pack, checkpoint
):
    settings = {"sequence_packing": pack, "max_seq_len": 64, "gradient_checkpointing": checkpoint}
    expected = losses(folder, **settings)
    pretend_mac(monkeypatch)
    stacked = calls_of(monkeypatch, low_rank, "product")
    attended = calls_of(monkeypatch, lib, "mlx_fast_scaled_dot_product_attention")
    np.testing.assert_allclose(losses(folder, **settings), expected, rtol=1e-4)
    assert any(len(blocks) == 2 for _, _, blocks, _ in stacked)
    assert {(mode, mask) for *_, mode, mask, _ in attended} == {(b"causal", None)}


def test_quantised_weights_are_multiplied_as_codes(folder, tmp_path, monkeypatch):
    mlx.quantize_model_pack(model_path=folder, output_path=tmp_path / "4bit")
    expected = losses(tmp_path / "4bit")
    pretend_mac(monkeypatch)
    products = calls_of(monkeypatch, lib, "mlx_quantized_matmul")
    np.testing.assert_allclose(losses(tmp_path / "4bit"), expected, rtol=1e-4)
    assert any(x.size > 32 * x.dim(-1) for x, *_ in products)


@pytest.mark.usefixtures("mac")
def test_rows_are_padded_to_32(folder):
    row = TokenRow(np.arange(67, dtype=np.int32), np.ones(67, np.float32))
    assert mlx.training_model(mlx.load_model(folder)).make_batch([row]).tokens.shape == (1, 96)
    assert [bucket(n) for n in (1, 32, 33, 256, 257, 2049)] == [32, 32, 64, 256, 320, 2560]


@pytest.mark.usefixtures("mac")
@pytest.mark.parametrize(
    ("device", "own", "expected"), [("gpu", 0, WORKING_SET), ("gpu", 5, 5), ("cpu", 0, 0)]
)
def test_loading_wires_memory_unless_the_program_has(folder, monkeypatch, device, own, expected):
    limits = [own]

    def set_limit(previous, limit):
        previous[0] = limits[-1]
        limits.append(limit)

    monkeypatch.setattr(lib, "mlx_set_wired_limit", set_limit)
    mlx.load_model(folder, device=device)
    assert limits[-1] == expected


@pytest.mark.parametrize(
    ("message", "error"),
    [
        ("[metal::malloc] Attempting to allocate 9 bytes which is greater than", MemoryError),
        ("[metal::malloc] Resource limit (499000) exceeded.", MemoryError),
        ("[malloc] Unable to allocate 9 bytes.", MemoryError),
        ("[METAL] Command buffer execution failed: Insufficient Memory (00000008)", MemoryError),
        ("[METAL] Command buffer execution failed: Impacting Interactivity", mlx.MLXError),
    ],
)
def test_allocation_errors_are_memory_errors(message, error):
    """MLX quotes an unknown mode, which gets Metal's words into one of its errors."""
    x = mx.ones((1, 1, 2, 2))
    with pytest.raises(error, match="Invalid mask_mode"):
        lib.mlx_fast_scaled_dot_product_attention(x, x, x, 1.0, message.encode(), None, None)


@pytest.mark.usefixtures("mac")
@pytest.mark.parametrize(("wheel", "device"), [("cuda", "cpu"), ("cuda", "gpu"), ("metal", "cpu")])
def test_only_the_cpu_of_a_cuda_build_is_warned_of(folder, monkeypatch, recwarn, wheel, device):
    def answer(result):
        result[0] = wheel == "cuda"

    # Only MLX is asked, since its wheel may have been changed after pymlxc was built.
    monkeypatch.setattr(lib, "mlx_cuda_is_available", answer)
    mlx.load_model(folder, device=device)
    warned = [each for each in recwarn if "slower than a CPU build" in str(each.message)]
    assert len(warned) == ((wheel, device) == ("cuda", "cpu"))
