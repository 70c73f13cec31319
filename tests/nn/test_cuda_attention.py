"""CUDA's attention kernels on a GPU, against plain ops in float32 on the CPU."""

import numpy as np
import pytest

from pymlxc import core as mx
from pymlxc.core.arrays import list_ops
from pymlxc.core.kernels import cuda_attention, table
from pymlxc.nn.attention import attention
from support.attention_cases import decoded, problem

pytestmark = pytest.mark.skipif(
    not cuda_attention.serves(mx.DTYPE_BFLOAT16, 64), reason="there is no CUDA GPU from Ampere on"
)


def arrays_of(case, dtype, shift=0):
    """q, k, v and d_out as models have them, each `shift` elements into its buffer."""
    arrays = []
    for values in (decoded(case[i]) for i in (0, 1, 2, 5)):
        flat = mx.from_numpy(np.float32(np.pad(values.ravel(), (shift, 0)))).astype(dtype)
        arrays.append(flat[shift:].reshape(values.shape).transpose(0, 2, 1, 3))
    return arrays


def results(case, dtype, options, shift=0, wrap=lambda fn: fn):
    """The output, and the gradients of q, k and v."""
    first, sinks = (None if x is None else mx.from_numpy(x) for x in case[3:5])

    def attend(xs):
        return [attention(*xs, xs[0].dim(3) ** -0.5, first=first, sinks=sinks, **options)]

    outputs, grads = mx.vjp(wrap(attend), (arrays := arrays_of(case, dtype, shift))[:3], arrays[3:])
    return [x.astype("float32").numpy() for x in (*outputs, *grads)]


@pytest.mark.parametrize(
    ("dtype", "sizes", "kind", "has_sinks", "options"),
    [
        ("bfloat16", (1, 1500, 8, 2, 64), "packed", False, {}),
        ("bfloat16", (3, 2, 2, 1, 64), "whole", False, {}),
        ("bfloat16", (2, 333, 4, 2, 64), "wild", True, {"window": 130}),
        ("bfloat16", (2, 515, 4, 1, 128), "whole", False, {"window": 200}),
        ("bfloat16", (1, 700, 4, 2, 256), "whole", False, {}),
        ("float16", (2, 203, 2, 1, 256), "packed", False, {"softcap": 3.0}),
        ("float16", (2, 131, 3, 3, 80), "wild", False, {}),
    ],
)
def test_values_and_gradients(monkeypatch, dtype, sizes, kind, has_sinks, options):
    case = problem(dtype, sizes, kind, has_sinks)
    if has_sinks:
        case[4] = np.maximum(case[4], -100)
    if kind == "whole":
        case[3] = None
    calls, real = [], list_ops.pymlxc_cuda_attend_backward
    monkeypatch.setattr(
        list_ops, "pymlxc_cuda_attend_backward", lambda *call: calls.append(1) or real(*call)
    )
    found = results(case, dtype, options)
    repeats = [
        results(case, dtype, options, **how) for how in ({"wrap": mx.checkpoint}, {"shift": 1})
    ]
    assert len(calls) == 3

    monkeypatch.setattr(table, "enabled", False)
    with mx.using_device("cpu"):  # CUDA's float32 products keep only 10 bits.
        wanted = results(case, "float32", options)
    rounding = 2**-8 if dtype == "bfloat16" else 2**-11
    errors = [
        np.abs(a - b).max() / max(np.abs(b).max(), 1) for a, b in zip(found, wanted, strict=True)
    ]
    assert all(error <= 3 * rounding for error in errors), errors
    for again in repeats:
        assert [x.tobytes() for x in again] == [x.tobytes() for x in found]
