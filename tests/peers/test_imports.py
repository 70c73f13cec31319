"""pymlxc beside PyTorch and mlx.core in one process."""

import pytest

from pymlxc import core as mx
from support.arrays import output_of

USES = {
    "torch": "import torch; print((torch.ones(99, 99) @ torch.ones(99, 99)).mean().item())",
    "mlx.core": "import mlx.core as m; print((m.ones((99, 99)) @ m.ones((99, 99))).max().item())",
    "pymlxc": "import pymlxc as p; print((p.ones((99, 99)) @ p.ones((99, 99))).max().item())",
}


@pytest.mark.parametrize("first", [True, False], ids=["before", "after"])
@pytest.mark.parametrize(
    "peer", ["torch", pytest.param("mlx.core", marks=pytest.mark.bundled_only)]
)
def test_either_order_of_import_works(peer, first):
    pytest.importorskip(peer)
    order = [peer, "pymlxc"] if first else ["pymlxc", peer]
    assert output_of("\n".join(USES[name] for name in order * 2)).split() == ["99.0"] * 4


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int64", "bool"])
def test_pytorch_reads_dlpack(dtype):
    torch = pytest.importorskip("torch")
    array = mx.array([[1, 0, 3], [0, 5, 6]], dtype).T
    tensor = torch.from_dlpack(array)
    assert (tensor.dtype, tensor.tolist()) == (getattr(torch, dtype), array.tolist())
