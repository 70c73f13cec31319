"""The CPU kernels on each instruction set that this machine has, and on any number of threads."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest

import pymlxc as mlx
from pymlxc import core as mx
from support import tiny
from support.arrays import output_of

LEVELS = ["amx_emulated", "baseline", "avx2", "avx512", "avx512_bf16", "amx"]
IN_USE = mx.provider_info()["kernels"]
pytestmark = pytest.mark.skipif(IN_USE == "off", reason="the CPU kernels are absent or off")


@pytest.mark.parametrize("level", [level for level in LEVELS if level != IN_USE])
def test_the_other_levels(level):
    script = "import pymlxc; print(pymlxc.provider_info()['kernels'])"
    best = output_of(script, PYMLXC_CPU_LEVEL="")
    if LEVELS.index(level) > LEVELS.index(best):
        pytest.skip(f"this CPU's level is {best}")
    names = "cpu_products", "cpu_decoding", "kernels"
    files = [Path(__file__).with_name(f"test_{name}.py") for name in names]
    # The others differ from another level in their bfloat16 products alone.
    chosen = "not environment" if level in ("baseline", "avx2") else "cpu_products and bfloat16"
    command = [sys.executable, "-m", "pytest", "-q", "-k", chosen, *files]
    settings = {"PYMLXC_CPU_LEVEL": level, "PYMLXC_NUM_THREADS": "3"}
    done = subprocess.run(command, env={**os.environ, **settings}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@functools.cache
def digests(threads, level, model):
    script = """
        import hashlib, os
        from pymlxc import core as mx, nn
        from pymlxc.api.models.loading import load_internal
        from pymlxc.generation.generate import prefill
        from pymlxc.core.kernels.precision import PRECISIONS, cpu_precision
        from pymlxc.nn.activation import gated
        from pymlxc.nn.attention import attention, self_attention
        from pymlxc.nn.fused import kept_and_normed, residual_sum
        from pymlxc.nn.rotary import Rotary

        mx.set_default_device("cpu"), mx.seed(0)
        shapes = [(1, 333, 210), (210,), (210, 210), (9, 210), (210, 9), (210, 1001)]
        inputs = [mx.random_normal(0, 0.1, shape) for shape in shapes]
        frozen = nn.Linear(mx.random_normal(0, 0.1, (4500, 210)))

        def note(name, array):
            print(name, hashlib.sha256(array.numpy().tobytes()).hexdigest())

        def loss(arrays):
            x, gain, w, a, b, head = arrays
            x, normed = kept_and_normed(x, gain, 1e-5)
            h = nn.LoRALinear(nn.Linear(w), a, b, 2.0, 9, 18.0, 0.1).forward(normed)
            q = h.reshape(1, -1, 6, 35).transpose(0, 2, 1, 3)
            mixed = attention(q, q[:, :2], q[:, 4:], 0.3).transpose(0, 2, 1, 3).reshape(x.shape)
            h = nn.LoRALinear(nn.Linear(w.T, bias=gain), a, b, 2.0, 9, 18.0).forward(h)
            turns, options = Rotary([1.0, 0.1]).at(0, 333), (None, 0.3, 0, 0.0)
            mixed = self_attention(mixed, h[..., :70], h[..., 140:], 35, turns, {}, options)
            x = residual_sum(x, gated(mixed, h, "silu"))[0]
            logits = nn.Linear(head.T).forward(x) + nn.Linear(head.T).forward(x[:2]).sum(0)
            fused = nn.linear_cross_entropy(x, frozen, mx.arange(333) * 13, mx.ones(333))
            return [nn.cross_entropy_loss(logits, mx.arange(333)) + fused]

        for precision in PRECISIONS:
            with cpu_precision(precision):
                for array in mx.value_and_grad(loss, *range(6)).apply(*inputs)[1]:
                    array = nn.new_adamw(0.1).step([array], [array])[0] + array
                    assert mx.any(mx.abs(array) > 0).item()
                    note(f"a gradient of {array.shape} in {precision}", array)

        head = nn.Linear(mx.random_normal(0, 0.1, (16411, 50)))
        slope = mx.vjp(lambda xs: [head.forward(xs[0])], [head.weight[:40]], [head.weight.T[:40]])
        note("a deep product", slope[1][0])

        for m, n, k in (512, 576, 1536), (1, 4000, 576), (131, 129, 450):
            a, b = mx.random_normal(0, 1, (m, k)), mx.random_normal(0, 1, (k, n))
            note(f"MLX's own product of {m} rows", mx.matmul(a, b))

        context = prefill(load_internal(os.environ["MODEL"]), [[*range(3, 200)], [7, 8], [9]])
        for precision in "float32", "int8":
            with cpu_precision(precision):
                context.advance(mx.array([[3], [4], [5]]))
            note(f"a token in {precision}", context.logits)
    """
    settings = {"PYMLXC_NUM_THREADS": str(threads), "PYMLXC_CPU_LEVEL": level}
    return output_of(script, **settings, MODEL=str(model)).splitlines()


@pytest.fixture(scope="module")
def quantised(tmp_path_factory):
    folder, sizes = (
        tmp_path_factory.mktemp("levels"),
        {"hidden_size": 256, "intermediate_size": 448},
    )
    dense = tiny.make_model(folder / "dense", tokenizer=False, **sizes)
    mlx.quantize_model_pack(model_path=dense, output_path=folder / "4-bit", bits=4)
    return folder / "4-bit"


# AMX shares out 333 rows by bands among up to 20 threads, and as a grid among more.
@pytest.mark.parametrize("threads", [2, 13, 21])
@pytest.mark.parametrize("level", [IN_USE, "amx_emulated"])
def test_no_bit_of_a_result_depends_on_the_number_of_threads(threads, level, quantised):
    assert digests(threads, level, quantised) == digests(1, level, quantised)


def test_the_ring_of_packed_weights_is_whole_at_once_and_lasts_only_for_a_run():
    script = """
        from pymlxc import core as mx, nn
        from pymlxc.core.kernels.cpu import keep_pages

        mx.set_default_device("cpu")
        layers, x = [nn.Linear(mx.ones((n, 512)) * n) for n in (200, 64, 3)], mx.ones((128, 512))
        mx.eval(*(layer.weight for layer in layers), x)
        before = mx.get_active_memory()
        for limit, rounds in (0, 1), (2**30, 1), (2**30, 20), (0, 0):
            keep_pages(limit)
            for layer in layers * rounds:
                with mx.cpu_precision("bfloat16"):
                    assert (layer.forward(x).numpy() == 512 * layer.out_features).all()
            mx.synchronize()
            print((mx.get_active_memory() - before) >> 20)
    """
    output = output_of(script, PYMLXC_NUM_THREADS="2", PYMLXC_CPU_LEVEL="amx_emulated")
    outside_a_run, at_first, later, after = map(int, output.split())
    assert (outside_a_run, after) == (0, 0)
    assert 0 < at_first == later <= 4  # MiB, which hold 16 of the largest weight
