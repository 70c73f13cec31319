"""Backends' own troubles: a missing compiler, and CUDA's caches, headers and TF32."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import pymlxc as mlx
from support import tiny
from support.arrays import output_of
from support.decoding import quantize_in_place

needs_cuda = pytest.mark.skipif(
    not mlx.gpu_available() or mlx.metal_available(), reason="there is no CUDA GPU"
)


def counting_rows(lengths):
    """Rows that count upwards, which a tiny model can begin to learn."""
    return [{"input_ids": [3 + (length + i) % 20 for i in range(length)]} for length in lengths]


@pytest.mark.parametrize("bits", [0, 4, 8])
def test_a_small_bfloat16_or_quantised_model_trains_and_generates(tmp_path, bits):
    folder = tiny.make_model(tmp_path / "model", dtype="bfloat16", tokenizer=False)
    if bits:
        quantize_in_place(folder, bits)
    model = mlx.load_model(folder)
    result = model.train_sft(counting_rows([9, 30]), learning_rate=1e-2, batch_size=2, max_steps=25)
    assert result.losses[-1] < 0.8 * result.losses[0]
    net = mlx.training_model(model)
    assert mlx.all(mlx.is_finite(net.forward(mlx.array([[3]]), net.new_cache())))


def test_recomputing_a_bfloat16_model_changes_no_loss(tmp_path):
    folder = tiny.make_model(tmp_path / "model", dtype="bfloat16", tokenizer=False)
    rows, settings = counting_rows([9, 30]), {"learning_rate": 1e-2, "max_steps": 6}
    plain, recomputed = (
        mlx.load_model(folder).train_sft(rows, gradient_checkpointing=on, **settings).losses
        for on in (False, True)
    )
    assert recomputed == pytest.approx(plain, rel=0.02)


def test_training_needs_no_compiler(tmp_path):
    folder = tiny.make_model(tmp_path / "model", dtype="bfloat16", tokenizer=False)
    program = f"""
        import pymlxc
        model = pymlxc.load_model({str(folder)!r})
        losses = model.train_sft({counting_rows([12])}, learning_rate=1e-2, max_steps=5).losses
        print(losses[-1] < losses[0])
    """
    assert output_of(program, PATH=str(tmp_path)) == "True"


@needs_cuda
def test_two_thousand_steps_of_varied_lengths_finish(tmp_path):
    options = {"dtype": "bfloat16", "tokenizer": False, "max_position_embeddings": 512}
    model = mlx.load_model(tiny.make_model(tmp_path / "model", **options))
    rows = counting_rows(np.random.default_rng(0).integers(2, 500, 2000).tolist())
    result = model.train_sft(rows, learning_rate=1e-3)
    assert result.optimizer_steps == 2000
    assert np.mean(result.losses[-50:]) < np.mean(result.losses[:50])


@needs_cuda
@pytest.mark.bundled_only
def test_missing_cuda_headers_are_named(tmp_path):
    site = next(Path(entry) for entry in sys.path if Path(entry, "mlx/lib/libmlx.so").exists())
    # A copy of the installation with NVIDIA's libraries but not its headers.
    shutil.copytree(site / "mlx/lib", tmp_path / "mlx/lib")
    for folder in (*site.glob("nvidia/*/lib"), *site.glob("mlx_cuda*.libs"), site / "mlx/include"):
        link = tmp_path / folder.relative_to(site)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(folder)
    program = f"""
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        import pymlxc as mlx
        try:
            mlx.eval(mlx.take(mlx.ones((4, 4)), [1], 0))
        except mlx.MLXError as error:
            print(error)
    """
    printed = output_of(program, CUDA_HOME=str(tmp_path), MLX_PTX_CACHE_DIR=str(tmp_path / "ptx"))
    assert "CUDA headers" in printed and "CUDA_HOME" in printed


def product_error(**environment):
    program = """
        import numpy as np, pymlxc as mlx
        a, b = np.random.default_rng(0).normal(size=(2, 512, 512)).astype(np.float32)
        exact = a.astype(np.float64) @ b.astype(np.float64)
        print(np.linalg.norm((mlx.array(a) @ mlx.array(b)).numpy() - exact) / np.linalg.norm(exact))
    """
    return float(output_of(program, **environment))


def test_float32_products_are_exact_without_tf32():
    assert product_error(MLX_ENABLE_TF32="0") < 1e-6


@needs_cuda
def test_cuda_rounds_float32_products_with_tf32():
    assert 1e-5 < product_error(MLX_ENABLE_TF32="1") < 1e-3
