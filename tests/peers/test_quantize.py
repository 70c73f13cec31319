"""A model quantised here is the one that mlx-lm would write, and it loads there."""

import numpy as np
import pytest

import pymlxc
from support import packs, peer_logits as logits, tiny

mlx_lm = pytest.importorskip("mlx_lm")


@pytest.mark.parametrize(("bits", "dtype"), [(4, "bfloat16"), (8, "float16"), (4, "float32")])
def test_the_tensors_equal_mlx_lms(tmp_path, bits, dtype):
    model = tiny.make_model(tmp_path / "model", "gemma4_moe", dtype)
    mlx_lm.convert(str(model), str(tmp_path / "theirs"), quantize=True, q_bits=bits)
    pymlxc.quantize_model_pack(model_path=model, output_path=tmp_path / "ours", bits=bits)
    np.testing.assert_equal(
        packs.load_pack(tmp_path / "ours"), packs.load_pack(tmp_path / "theirs")
    )


@pytest.mark.parametrize("architecture", [*tiny.ARCHITECTURES, "multimodal", "odd width"])
def test_mlx_lm_gives_our_logits(tmp_path, architecture):
    if architecture == "multimodal":
        model = logits.make_multimodal(tmp_path / "model")
    elif architecture == "odd width":
        model = tiny.make_model(tmp_path / "model", intermediate_size=96)
    else:
        model = logits.make_model(tmp_path / "model", architecture)
    pymlxc.quantize_model_pack(model_path=model, output_path=tmp_path / "out", bits=8)
    found = logits.mlx_lm(tmp_path / "out")
    logits.assert_agree(found, logits.ours(tmp_path / "out"))
    assert np.std(found - logits.ours(model)) < 0.1 * found.std()
