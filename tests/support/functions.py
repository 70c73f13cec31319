"""Differentiable functions of one [3, 4] array, which between them use each rule of MLX's."""

from pymlxc import core as mx
from support.arrays import rand

SMOOTH = """abs negative square exp expm1 sigmoid erf sin cos sinh cosh tanh arctan arcsinh relu
    silu gelu gelu_tanh degrees softmax log_softmax logsumexp sum mean prod max min median var std
    cumsum logcumsumexp sort transpose flip tril triu diagonal contiguous nan_to_num"""
ON_FRACTIONS = "sqrt rsqrt reciprocal log log2 log10 log1p tan arcsin arccos arctanh erfinv"
BINARY = "add subtract mul divide maximum minimum logaddexp arctan2 outer"
PICKS = [[3, 0], [1, 2], [0, 2]]


def _assigned(x):
    target = mx.zeros((4, 4))
    target[1:] = x
    target[[0], [1]] = x[0, 0]
    return target


def _attended(x):
    heads = x.reshape(1, 1, 3, 4)
    return mx.scaled_dot_product_attention(heads, heads * 0.5, heads, 0.5, True)


FUNCTIONS = {
    **{name: getattr(mx, name) for name in SMOOTH.split()},
    **{n: lambda x, n=n: getattr(mx, n)(x * 0.2 + 0.5) for n in ON_FRACTIONS.split()},
    **{f"{n} of left": lambda x, n=n: getattr(mx, n)(x, mx.ones(4)) for n in BINARY.split()},
    **{f"{n} of right": lambda x, n=n: getattr(mx, n)(mx.ones(4), x * 2) for n in BINARY.split()},
    "power": lambda x: (x + 2) ** x,
    "remainder": lambda x: x % 0.71,
    "where": lambda x: mx.where(x > 0, 1.0, x) + mx.where(x, x, 2.0),
    "clip": lambda x: mx.clip(x, -1, 1),
    "full": lambda x: mx.full((2, 3, 4), x),
    "top_k": lambda x: mx.top_k(x, 2).sum(-1),
    "logsumexp of rows": lambda x: mx.logsumexp(x, 0),
    "joins": lambda x: mx.stack(mx.split(mx.concatenate([x, rand(3, 4)]), 2), 1),
    "repeats": lambda x: mx.roll(mx.tile(mx.repeat(x, 2, 0), 2), 3),
    "pad": lambda x: mx.pad(x, 1),
    "subscripts": lambda x: x[::-2, [3, 0, 3]],
    "assignment": _assigned,
    "take_along_axis": lambda x: mx.take_along_axis(x, mx.array(PICKS), 1),
    "put_along_axis": lambda x: mx.put_along_axis(x, mx.array(PICKS), x[:, :2] * 3, 1),
    "scatter_add_axis": lambda x: mx.scatter_add_axis(rand(3, 4), mx.array(PICKS), x[:, :2], 1),
    "matmul": lambda x: x @ x.T,
    "addmm": lambda x: mx.addmm(x[:, :3], x, x.T, 0.5, 3.0),
    "einsum": lambda x: mx.einsum("ij,kj->ki", x, rand(2, 4)),
    "rms_norm": lambda x: mx.rms_norm(x, x[0], 1e-5),
    "layer_norm": lambda x: mx.layer_norm(x, x[0], x[1], 1e-5),
    "rope": lambda x: mx.rope(x[None], 4, False, 100.0, 1.0, 2),
    "attention": _attended,
}
