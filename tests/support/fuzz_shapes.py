"""Valid arguments for the fuzz's functions whose shapes chance would never get right."""

import math

from pymlxc import core as mx


def fitting_arguments(case):
    """A maker of arguments for the case's function, or None if its signature will do."""
    new, pick = case.filled, case.random.choice
    b, m, k, n = (pick([0, 1, 2, 2, 3, 3, 9]) for _ in range(4))
    mode = pick(["affine", "mxfp4"])

    def ids(*shape):
        return case.filled(*shape, dtype=mx.DTYPE_UINT32) % 2

    def packed(*shape):
        return [*mx.quantize(case.filled(*shape, dtype=mx.DTYPE_FLOAT32), 32, 4, mode), None][:3]

    def heads():
        return [new(b, 4, m, 8), new(b, 2, n, 8), new(b, 2, n, k)]

    def windows():
        return [pick([1, 2, 3]) for _ in range(6)]

    def convolved(count, options):
        g = pick([1, 1, 2])
        arrays = new(2, *[5, 4, 3][:count], 4), new(2, *[2, 3, 1][:count], 4 // g)
        return lambda: [*arrays, *windows()[:options], g]

    def masks():
        return [pick([None, new(*shape), new(*shape) > 0]) for shape in ((2, 1), (2, 1), (1, 1))]

    name = case.function.__name__
    if name.startswith("conv") and name != "conv2d":
        count = pick([1, 2, 3]) if name == "conv_general" else int(name[-2])
        return convolved(count, 3 + (len(name) > 6))
    if name.startswith("scatter") and name != "scatter_add_axis":
        return lambda: [
            new(4, 9),
            *pick([(ids(b), new(b, 1, n), 0), ([ids(b), ids(1)], new(b, 2, k), [0, 1])]),
        ]
    if name.startswith("slice_update_"):
        return lambda: [new(9, 9), new(m, n), (0, 0), (m, n)]
    if case.function.__module__.endswith("linalg") and name not in ("cross", "norm"):
        values = [new(m, *pick([(), (k,)]))] * name.startswith("solve")
        return lambda: [new(*pick([(), (b,)]), m, pick([m, m, n])), *values]
    return {
        "cross": lambda: [new(m, 3), new(*pick([(m,), ()]), pick([2, 3])), -1],
        "norm": lambda: [new(m, k), pick([None, "fro", "nuc", 2, -2, 1, math.inf]), None],
        "gather": lambda: [new(4, 9), *pick([(ids(b), 0), ([ids(b), ids(1)], [0, 1])]), (m, k)],
        "masked_scatter": lambda: [new(m, k), new(m) > 0, new(n, k)],
        "slice_dynamic": lambda: [new(4, 9), ids(1), [0], (m, k)],
        "slice_update": lambda: [new(4, 9), new(m, k), ids(1), [0]],
        "tensordot": lambda: [new(m, k, n), new(k, n, b), pick([2, 0, [[1], [0]]])],
        "hadamard_transform": lambda: [new(m, pick([1, 2, 12, 16, 40])), 1.0],
        "block_masked_mm": lambda: [new(*pick([(), (b,)]), 40, k), new(k, n), 32, *masks()],
        "segmented_mm": lambda: [new(m, k), new(k, n), ids(b, 2)],
        "qqmm": lambda: [new(m, 64), *pick([packed(8, 64)[:2], (new(n, 64), None)]), 32, 4, mode],
        "random_multivariate_normal": lambda: [new(m), new(m, m), (b,)],
        "unflatten": lambda: [new(m, k * n), 1, (k, pick([n, -1]))],
        "meshgrid": lambda: [new(m), new(k)],
        "matmul": lambda: [new(*pick([(b, m), (m,), ()]), k), new(k, *pick([(n,), ()]))],
        "addmm": lambda: [new(m, n), new(m, k), new(k, n), 1.0, 1.0],
        "einsum": lambda: [pick(["ij,jk", "ij,jk->j", "...j,j..."]), new(m, k), new(k, n)],
        "gather_mm": lambda: [new(2, m, k), new(2, k, n), ids(b), ids(b), pick([False, True])],
        "conv2d": lambda: [new(2, 5, 6, 4), new(2, 2, 3, 4 // (g := pick([1, 2]))), *windows(), g],
        "quantize": lambda: [new(m, 64), 0, 0, pick(["affine", "mxfp4", "mxfp8", "nvfp4"])],
        "dequantize": lambda: [*packed(2, 64), 32, 4, None, mode],
        "quantized_matmul": lambda: [new(m, 64), *packed(64, 64), pick([False, True]), 32, 4, mode],
        "gather_qmm": lambda: [
            new(2, m, 64),
            *packed(2, 64, 64),
            ids(b),
            ids(b),
            True,
            32,
            4,
            mode,
        ],
        "rope": lambda: [new(b, m, n, 8), 4, False, 100.0, 1.0, 0],
        "rope_with_freqs": lambda: [new(b, m, n, 8), 4, True, 0.0, 1.0, 0, new(2)],
        "rms_norm": lambda: [new(m, k), new(k), 1e-5],
        "layer_norm": lambda: [new(m, k), new(k), new(k), 1e-5],
        "scaled_dot_product_attention": lambda: [*heads(), 0.5, pick([False, True])],
        "scaled_dot_product_attention_with_mask": lambda: [*heads(), new(1, n), 0.5],
        "cross_entropy_loss": lambda: [new(m, k), ids(m)],
        "masked_cross_entropy_loss": lambda: [new(m, k), ids(m), new(m)],
        "transpose": lambda: [new(m, k, n), *case.random.sample(range(3), 3)],
        "squeeze": lambda: [new(m, 1, n), 1],
        "as_strided": lambda: [new(9, 9), (m, k), (n, b), 1],
        "take_along_axis": lambda: [new(m, k), ids(m, n), 1],
        "put_along_axis": lambda: [new(m, k), ids(m, n), new(m, n), 1],
        "scatter_add_axis": lambda: [new(m, k), ids(b, k), new(b, k), 0],
        "from_bytes": lambda: [bytes(m * k * case.dtype.itemsize), (m, k), case.dtype],
        "random_split": lambda: [mx.random_key(0), n],
    }.get(name)
