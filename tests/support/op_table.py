"""Ops beside NumPy's answers. A row draws its shapes and values from a seeded generator.

A row returns our function, the reference, and the NumPy arrays that both take.
"""

import itertools
import math
from functools import partial

import numpy as np

import pymlxc as mlx
from support.arrays import softmax

ROWS = {}


class Draw:
    def __init__(self, seed):
        self.generator = np.random.default_rng(seed)

    def __call__(self, *shape):
        return self.generator.normal(size=shape).astype(np.float32)

    def sizes(self, count, low=2, high=6):
        return self.generator.integers(low, high, count).tolist()

    def array(self, ndim):
        return self(*self.sizes(ndim))

    def pick(self, *options):
        return options[self.generator.integers(len(options))]


def rows(*names):
    def enter(row):
        ROWS.update({name: partial(row, name) for name in names})

    return enter


def twins(name, *arguments, **keywords):
    """Our function and NumPy's of that dotted name, with the arguments that follow the arrays."""

    def bound(module):
        for part in name.split("."):
            module = getattr(module, part)
        return lambda *arrays: module(*arrays, *arguments, **keywords)

    return bound(mlx), bound(np)


@rows("sum", "mean", "prod", "max", "min", "var", "std", "all", "any")
def _reductions(name, draw):
    def forms(module):
        return lambda a: [getattr(module, name)(a, axis=axis) for axis in (None, -2, (0, 2))]

    return forms(mlx), forms(np), draw.array(3)


@rows("softmax", "logsumexp")
def _exponential(name, draw):
    axes = (None, 1, (0, 2))
    answer = softmax if name == "softmax" else lambda a, axis: np.log(np.exp(a).sum(axis))
    ours = getattr(mlx, name)
    return (
        (lambda a: [ours(a, x) for x in axes]),
        (lambda a: [answer(a, x) for x in axes]),
        draw.array(3),
    )


@rows("sort", "argsort", "argmax", "argmin")
def _flattened(name, draw):
    return *twins(name, None), draw.array(3)


@rows("partition", "argpartition", "top_k")
def _selection(name, draw):
    ours, answer = {
        "partition": (lambda a: mlx.partition(a, 2, None)[2], lambda a: np.sort(a, None)[2]),
        "argpartition": (
            lambda a: mlx.argpartition(a, 2, None)[2],
            lambda a: np.argsort(a, None)[2],
        ),
        "top_k": (lambda a: mlx.sort(mlx.top_k(a, 3, None)), lambda a: np.sort(a, None)[-3:]),
    }[name]
    return ours, answer, draw.array(2)


@rows("atleast_1d", "atleast_2d", "atleast_3d")
def _at_least(name, draw):
    return *twins(name), *map(draw.array, range(4))


@rows("roll", "expand_dims", "trace", "diag", "full_like", "repeat", "pad")
def _with_options(name, draw):
    k = draw.pick(-1, 0, 1)
    ndim, options = {
        "roll": (3, [draw.pick((1, -7), 5), (2, 0)]),
        "expand_dims": (2, [(0, -1, 2)]),
        "trace": (3, [k, -1, 1]),
        "diag": (draw.pick(1, 2), [k]),
        "full_like": (2, [2.5]),
        "repeat": (2, [3]),
        "pad": (2, [2]),
    }[name]
    return *twins(name, *options), draw.array(ndim)


@rows("bartlett", "blackman", "hamming", "hanning", "identity", "fft.fftfreq", "fft.rfftfreq")
def _of_a_length(name, draw):
    return twins(name, *draw.sizes(1, 1, 12))


@rows("tri")
def _tri(name, draw):
    return twins(name, *draw.sizes(2), draw.pick(-1, 0, 2))


@rows("unflatten")
def _unflatten(_, draw):
    m, k, n = draw.sizes(3)
    return lambda a: mlx.unflatten(a, 1, (k, -1)), lambda a: a.reshape(m, k, n), draw(m, k * n)


@rows("meshgrid")
def _meshgrid(name, draw):
    options = {"sparse": draw.pick(False, True), "indexing": draw.pick("xy", "ij")}
    return *twins(name, **options), *map(draw.array, (1, 1, 1))


@rows("broadcast_arrays", "inner", "kron", "divmod")
def _pairs(name, draw):
    m, k, n = draw.sizes(3)
    return *twins(name), draw(m, 1, k), draw(n, k)


@rows("tensordot")
def _tensordot(name, draw):
    m, k, n = draw.sizes(3)
    return *twins(name, draw.pick(0, 2, ([2, 1], [1, 0]))), draw(m, k, n), draw(k, n, 2)


@rows("hadamard_transform")
def _hadamard(name, draw):
    matrix = np.ones((1, 1))
    for _ in range(*draw.sizes(1)):
        matrix = np.kron(matrix, [[1, 1], [1, -1]]) / math.sqrt(2)
    return mlx.hadamard_transform, lambda a: a @ matrix, draw(3, len(matrix))


@rows("block_masked_mm")
def _block_masked(_, draw):
    m, k, n = draw.sizes(3, 33, 64)
    masks = [draw(2, 2) > -0.5 for _ in range(3)]

    def masked(a, mask):
        return a * np.kron(mask, np.ones((32, 32)))[: len(a), : a.shape[1]]

    def answer(a, b):
        return masked(masked(a, masks[1]) @ masked(b, masks[2]), masks[0])

    return (
        lambda a, b: mlx.block_masked_mm(a, b, 32, *map(mlx.array, masks)),
        answer,
        draw(m, k),
        draw(k, n),
    )


@rows("segmented_mm")
def _segmented(_, draw):
    m, k, n = draw.sizes(3, 3)
    segments = [(0, 2), (2, k), (1, 1)]

    def answer(a, b):
        return np.stack([a[:, i:j] @ b[i:j] for i, j in segments])

    return lambda a, b: mlx.segmented_mm(a, b, mlx.array(segments)), answer, draw(m, k), draw(k, n)


COMBINE = {"": lambda _, new: new, "_add": np.add, "_prod": np.multiply}
COMBINE |= {"_max": np.maximum, "_min": np.minimum}


def combined(how, a, regions, updates):
    a = a.copy()
    for region, update in zip(regions, updates, strict=True):
        a[region] = COMBINE[how](a[region], update)
    return a


@rows("gather", *(f"scatter{how}" for how in COMBINE))
def _scatters(name, draw):
    axes, a = draw.pick([0], [0, 1]), draw(*draw.sizes(2, 6, 9))
    starts = [[4, 0, 2], draw.sizes(3, 0, 4) if len(axes) == 2 else [0] * 3]
    regions = [np.s_[i : i + 2, j : j + 3] for i, j in zip(*starts, strict=True)]
    indices = [mlx.array(starts[axis]) for axis in axes]
    if name == "gather":
        return (
            lambda a: mlx.gather(a, indices, axes, (2, 3)),
            lambda a: np.stack([a[r] for r in regions]),
            a,
        )
    return (
        lambda a, updates: getattr(mlx, name)(a, indices, updates, axes),
        lambda a, updates: combined(name.removeprefix("scatter"), a, regions, updates),
        a,
        draw(3, 2, 3),
    )


@rows("slice_dynamic", *(f"slice_update{how}" for how in COMBINE))
def _slices(name, draw):
    (i, j), a = draw.sizes(2, 0, 4), draw(*draw.sizes(2, 6, 9))
    region, how = np.s_[i : i + 2, j : j + 3], name.removeprefix("slice_update")
    if name == "slice_dynamic":
        return (
            lambda a: mlx.slice_dynamic(a, mlx.array([j, i]), [1, 0], (2, 3)),
            lambda a: a[region],
            a,
        )
    place = [(i, j), (i + 2, j + 3)] if how else [mlx.array([i, j]), [0, 1]]
    return (
        lambda *both: getattr(mlx, name)(*both, *place),
        lambda a, u: combined(how, a, [region], [u]),
        a,
        draw(2, 3),
    )


@rows("masked_scatter")
def _masked(_, draw):
    a = draw.array(3)
    mask = draw(*a.shape[:2]) > 0

    def answer(a, source):
        return combined("", a, [mask], [source[: mask.sum()]])

    return (
        lambda a, source: mlx.masked_scatter(a, mlx.array(mask), source),
        answer,
        a,
        draw(mask.size, a.shape[2]),
    )


def convolved(x, w, stride, low, high, dilation, spread, groups, flip):
    """The definition of conv_general, one kernel position at a time."""
    lengths = (np.array(x.shape[1:-1]) - 1) * spread + 1
    padded = np.zeros((len(x), *(lengths + low + high), x.shape[-1]))
    padded[(slice(None), *map(slice, low, low + lengths, spread))] = x
    w = np.flip(w, range(1, w.ndim - 1)) if flip else w
    room = lengths + low + high - (np.array(w.shape[1:-1]) - 1) * dilation
    total = 0
    for tap in itertools.product(*map(range, w.shape[1:-1])):
        window = padded[(slice(None), *map(slice, tap * dilation, tap * dilation + room, stride))]
        parts = np.split(window, groups, -1), np.split(w[(slice(None), *tap)], groups)
        total = total + np.concatenate([a @ b.T for a, b in zip(*parts, strict=True)], -1)
    return total


@rows("conv_general", *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)))
def _convolutions(name, draw):
    n = draw.pick(1, 2) if name == "conv_general" else int(name[-2])
    groups, ones = draw.pick(1, 2) if n < 3 else 1, np.ones(n, int)
    stride, dilation, spread = (np.array(draw.sizes(n, 1, 3)) for _ in range(3))
    low, high = (np.array(draw.sizes(n, 0, 2)) for _ in range(2))
    x, w = draw(2, *draw.sizes(n, 5, 7), 4), draw(6, *draw.sizes(n, 2, 4), 4 // groups)
    given = {"stride": stride, "padding": low, "dilation": dilation}
    general = stride, low, low, dilation, ones, groups, False
    if "transpose" in name:
        given["output_padding"] = extra = high * (stride - 1)
        edge = (np.array(w.shape[1:-1]) - 1) * dilation - low
        general = ones, edge, edge + extra, dilation, stride, groups, True
    keywords = {key: value.tolist() if n > 1 else value.item() for key, value in given.items()}
    if name == "conv_general":
        flip = draw.pick(False, True)
        general = stride, low, high, dilation, spread, groups, flip
        keywords = {
            "stride": stride.tolist(),
            "padding": (low.tolist(), high.tolist()),
            "kernel_dilation": dilation.tolist(),
            "input_dilation": spread.tolist(),
            "flip": flip,
        }
    return (
        partial(getattr(mlx, name), groups=groups, **keywords),
        lambda x, w: convolved(x, w, *general),
        x,
        w,
    )


@rows("sinks")
def _sinks(_, draw):
    length, causal = *draw.sizes(1), draw.pick(False, True)

    def answer(q, k, v, sinks):
        scores = np.where(np.tri(length) + (not causal), 0.3 * q @ k.swapaxes(2, 3), -np.inf)
        extra = np.broadcast_to(sinks[:, None, None], (2, 4, length, 1))
        return softmax(np.concatenate([scores, extra], -1))[..., :-1] @ v

    def ours(q, k, v, sinks):
        return mlx.scaled_dot_product_attention(q, k, v, 0.3, causal, sinks=sinks)

    return (
        ours,
        answer,
        draw(2, 4, length, 8),
        draw(2, 1, length, 8),
        draw(2, 1, length, 8),
        draw(4),
    )


@rows("rope")
def _rope(_, draw):
    offsets, length = draw.sizes(2), *draw.sizes(1)
    positions = np.add.outer(offsets, np.arange(length))[:, None, :, None]
    turns = np.exp(1j * positions * 100.0 ** (-np.arange(4) / 4))

    def answer(x):
        turned = (x[..., :4] + 1j * x[..., 4:]) * turns
        return np.concatenate([turned.real, turned.imag], -1)

    return (
        lambda x: mlx.rope(x, 8, False, 100.0, 1.0, mlx.array(offsets)),
        answer,
        draw(2, 3, length, 8),
    )


@rows(*(f"fft.{kind}fft{form}" for kind in ("", "i", "r", "ir") for form in ("", "2", "n")))
def _transforms(name, draw):
    if name.endswith("fft"):
        options = draw.pick(None, 5, 8), draw.pick(0, -1)
    else:
        options = draw.pick(None, draw.sizes(2, 3, 8)), draw.pick((0, 2), (-2, -1))
    return *twins(name, *options, draw.pick("backward", "ortho", "forward")), draw.array(3)


@rows("fft.fftshift", "fft.ifftshift")
def _shifts(name, draw):
    return *twins(name, draw.pick(None, 1, (0, 2))), draw.array(3)


@rows("linalg.cross")
def _cross(name, draw):
    (m,) = draw.sizes(1)
    return *twins(name, axis=0), draw(3, m), draw(3, 2, m)


@rows("linalg.norm")
def _norms(name, draw):
    options = [(order, -2) for order in (None, 1, 2, 3, math.inf, -math.inf)]
    options += [(order, (2, 0)) for order in (None, "fro", 1, -1, math.inf)] + [(None, None)]
    ours, theirs = zip(
        *(twins(name, *each, draw.pick(False, True)) for each in options), strict=True
    )
    return lambda a: [f(a) for f in ours], lambda a: [f(a) for f in theirs], draw.array(3)
