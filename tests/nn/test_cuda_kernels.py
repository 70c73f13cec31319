"""Each CUDA kernel against the plain composition of mlx-c ops, in value and gradient.

Without CUDA, plain ops stand in for the kernels, which still tests the Python around them.
"""

import numpy as np
import pytest

import pymlxc as mlx
from pymlxc import core as mx
from pymlxc.core.kernels import cuda, cuda_gate, table
from pymlxc.core.kernels.cuda_gate import AdaptedGate
from pymlxc.nn import fused
from pymlxc.nn.activation import gated
from pymlxc.nn.rotary import Rotary
from support import tiny
from support.arrays import close, normal, output_of, rand
from support.backends import pretend_cuda

# Rows that leave most threads idle, and rows that give each thread several turns.
WIDTHS = pytest.mark.parametrize("width", [24, 4120])


@pytest.fixture
def compare(monkeypatch):
    """Checks `fast` against `plain` with the kernels off, and returns the kernels that ran."""
    if not cuda.in_use():
        if not (table.enabled and mx.default_device() == "cpu"):
            pytest.skip("the CUDA kernels are not in use")
        pretend_cuda(monkeypatch)
    ran, real = set(), cuda._rows
    monkeypatch.setattr(cuda, "_rows", lambda *call: ran.add(call[0]) or real(*call))
    gate = cuda_gate._run
    monkeypatch.setattr(cuda_gate, "_run", lambda *call: ran.add("gated") or gate(*call))

    def check(fast, plain, inputs, tolerance=1e-4):
        outputs = plain(inputs)
        seeds = [rand(*y.shape, seed=7 + i).astype(y.dtype) for i, y in enumerate(outputs)]
        found = mx.vjp(fast, inputs, seeds)
        monkeypatch.setattr(table, "enabled", False)
        wanted = mx.vjp(plain, inputs, seeds)
        for ours, theirs in zip(found, wanted, strict=True):
            assert [a.dtype for a in ours] == [a.dtype for a in theirs]
            close(ours, theirs, tolerance)
        return ran

    return check


def awkward(width):
    """Strided rows [2, 5, width], of which one holds a NaN."""
    values = normal(width, 5, 2, scale=3)
    values[3, 1, 0] = np.nan
    return mx.from_numpy(values).transpose(2, 1, 0)


@WIDTHS
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.03)])
def test_a_norm_beside_its_input(compare, width, dtype, tolerance):
    def both(xs):
        return fused.kept_and_normed(xs[0], gain, 0.5)

    gain = rand(width)
    assert compare(both, both, [awkward(width).astype(dtype)], tolerance) == {"norm_backward"}


@WIDTHS
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_gated_halves(compare, width, activation):
    both = awkward(2 * width)
    both[1, 2, :3] = mx.array([np.inf, 200.0, -200.0])
    ran = compare(
        lambda xs: [fused.gated_halves(xs[0], activation)],
        lambda xs: [gated(*mx.split(xs[0], 2, axis=-1), activation)],
        [both],
    )
    assert ran == {"gated", "gated_backward"}


@pytest.mark.parametrize(
    ("rows", "width", "rank", "activation"),
    [(1, 8, 8, "silu"), (141, 264, 16, "silu"), (300, 40, 24, "gelu_tanh"), (77, 136, 64, "silu")],
)
def test_the_gate_that_adds_its_adapters(compare, rows, width, rank, activation):
    if not AdaptedGate.serves(mx.DTYPE_BFLOAT16, rank, activation):
        pytest.skip("this card is too old")
    blocks = np.kron(np.eye(2, dtype=np.float32), np.ones((width, rank), np.float32))
    given = [rand(rows, 2 * width), rand(rows, 2 * rank, seed=1), rand(rows, width, seed=2)]
    given.append(rand(*blocks.shape, seed=3, scale=rank**-0.5) * mx.from_numpy(blocks))
    both, low, seed, b = narrow = [x.astype(mx.DTYPE_BFLOAT16) for x in given]
    gate = AdaptedGate(low, b, 0.75, activation)
    found = [x.astype(mx.DTYPE_FLOAT32) for x in (gate.forward(both), gate.backward(both, seed))]
    both, low, seed, b = (x.astype(mx.DTYPE_FLOAT32) for x in narrow)
    values, slopes = mx.vjp(
        lambda xs: [gated(*mx.split(xs[0], 2, axis=-1), activation)],
        [both + 0.75 * low @ b.T],
        [seed],
    )
    close(found, [*values, *slopes], 0.04)


@pytest.mark.parametrize(("size", "heads"), [(16, 3), (128, 40)])
def test_rotated_heads(compare, size, heads):
    widths = [heads * size, size, size]
    rotation = Rotary(0.8 ** np.arange(size // 2), magnitude=1.2).at(3, 5)

    def both(xs):
        return fused.rotated_heads(xs[0], widths, rotation)

    ran = compare(both, both, [awkward(sum(widths))])
    assert ran == {"part_heads", "join_heads"}


@pytest.mark.parametrize("architecture", [*tiny.ARCHITECTURES, "qwen3_5", "lfm2"])
def test_a_whole_model(compare, tmp_path, architecture):
    model = mlx.load_model(tiny.make_model(tmp_path, architecture, tokenizer=False))
    targets = ["all-linear"] if architecture in tiny.HYBRIDS else ["q_proj", "v_proj", "up_proj"]
    adapter = mlx.new_lora(model, mlx.LoRAConfig(target_keys=targets))
    params = [rand(*param.shape, scale=0.05) for param in adapter.all_trainable_params()]
    tokens = mx.arange(18).reshape(2, 9)

    def logits(arrays):
        with adapter.using(arrays):
            return [mlx.training_model(model).forward(tokens)]

    assert {"gated", "norm_backward"} <= compare(logits, logits, params, 2e-3)


@pytest.mark.skipif(not cuda.is_running(), reason="there is no CUDA GPU")
def test_a_compiled_kernel_is_kept_on_disk_and_a_damaged_one_is_replaced(tmp_path):
    program = """
        from pymlxc import core as mx
        from pymlxc.core.kernels import cuda
        print(round(cuda._rows("gated", 0, [mx.ones((1, 16))], [8])[0].sum().float(), 3))
    """

    def run():
        assert output_of(program, XDG_CACHE_HOME=str(tmp_path)) == "5.848"  # 8 * silu(1)
        (file,) = tmp_path.glob("pymlxc/kernels-1/*")
        return file, file.stat().st_ino, file.read_bytes()

    file, _, code = first = run()
    assert run() == first
    file.write_bytes(code[:-100])
    mended = run()  # NVRTC does not promise the same bytes twice.
    assert mended[2] != code[:-100] and run() == mended
