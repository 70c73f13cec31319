"""Each row of the table of ops: values against NumPy's, and gradients against their slope."""

import contextlib
import re
from functools import partial

import numpy as np
import pytest

import pymlxc as mlx
from pymlxc.core import trees
from pymlxc.core.native import LEFT_OUT
from support.arrays import close
from support.op_table import ROWS, Draw

SEEDS = range(4)
# mlx-c v0.6.0 lacks these.
OPTIONAL = {"mlx_fft_fft": r"fft\.i?r?fft(|2|n|freq)", "mlx_slice_update_add": r"slice_update_\w+"}
ABSENT = "|".join(names for function, names in OPTIONAL.items() if function in LEFT_OUT)
NAMES = [name for name in ROWS if not re.fullmatch(ABSENT, name)]
STEPPED = {"all", "any", "argmax", "argmin", "argpartition", "argsort", "divmod"}
# The others have no array to vary, or no rule in MLX.
NO_GRADIENT = STEPPED | {"bartlett", "blackman", "hamming", "hanning", "identity", "tri"}
NO_GRADIENT |= {"fft.fftfreq", "fft.rfftfreq", "scatter_prod", "segmented_mm"}


@pytest.mark.parametrize("name", NAMES)
def test_values(name):
    for seed in SEEDS:
        ours, answer, *arrays = ROWS[name](Draw(seed))
        close(trees.leaves(ours(*map(mlx.array, arrays))), trees.leaves(answer(*arrays)), 1e-4)


@pytest.mark.parametrize("name", [name for name in NAMES if name not in NO_GRADIENT])
def test_gradients(name):
    for seed in SEEDS:
        check_gradient(ROWS[name], Draw(seed))


def check_gradient(row, draw):
    ours, answer, *arrays = row(draw)
    weights = [(draw(*x.shape), draw(*x.shape)) for x in trees.leaves(answer(*arrays))]

    def loss(inputs, function=ours, module=mlx):
        outputs = zip(trees.leaves(function(*inputs)), weights, strict=True)
        return sum((module.real(x) * a + module.imag(x) * b).sum() for x, (a, b) in outputs)

    grads = mlx.grad(loss)(list(map(mlx.array, arrays)))
    for place, array in enumerate(arrays):
        direction = draw(*array.shape)
        expected = slopes(lambda *inputs: loss(inputs, answer, np), arrays, place, direction)
        close([(grads[place].numpy() * direction).sum()], expected, 2e-3)


def varying(function, arrays, place, inputs):
    return trees.leaves(function(*arrays[:place], *inputs, *arrays[place + 1 :]))


def slopes(function, arrays, place, direction):
    """Each output's central difference, in float64."""
    wide, step = [a.astype(np.float64) for a in arrays], 1e-6 * direction.astype(np.float64)
    ends = [varying(function, wide, place, [wide[place] + move]) for move in (step, -step)]
    return [(a - b) / 2e-6 for a, b in zip(*ends, strict=True)]


@pytest.mark.parametrize("name", NAMES)
def test_vmap_and_jvp_are_right_wherever_mlx_has_a_rule(name):
    for seed in SEEDS[:2]:
        check_transforms(name, Draw(seed))


def check_transforms(name, draw):
    ours, answer, *arrays = ROWS[name](draw)
    for place, array in enumerate(arrays):
        call = partial(varying, ours, list(map(mlx.array, arrays)), place)
        other = draw(*array.shape)
        with lacking_a_rule():
            each = [varying(answer, arrays, place, [x]) for x in (array, other)]
            mapped = mlx.vmap(call, -1)([mlx.array(np.stack([array, other], -1))])
            close(mapped, list(map(np.stack, zip(*each, strict=True))), 1e-3)
        if name not in STEPPED:
            with lacking_a_rule():
                found = mlx.jvp(call, [mlx.array(array)], [mlx.array(other)])[1]
                close(found, slopes(answer, arrays, place, other), 2e-3)


@contextlib.contextmanager
def lacking_a_rule():
    try:
        yield
    except mlx.MLXError as error:
        if not re.search("(?i)not (yet )?implemented|NYI|JVP for", str(error)):
            raise


def test_sign_and_floor_division_of_special_values():
    values = np.float32([0, -0.0, 1, -1, 0.1, 2.5, -7, 1e30, np.inf, -np.inf, np.nan])
    close(mlx.sign(mlx.array(values)), np.sign(values))
    with np.errstate(all="ignore"):
        expected = values[:, None] // values
    found = (mlx.array(values)[:, None] // mlx.array(values)).numpy()
    close(found, expected, 1e-6)
    assert (np.signbit(found) == np.signbit(expected))[~np.isnan(expected)].all()


ONES = np.ones((2, 4, 3), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: mlx.gather(a, mlx.array([3]), 1, (1, 2, 1)), IndexError, "3 is out of range"),
        (lambda a: mlx.gather(a, mlx.array([-1]), 1, (1, 2, 1)), IndexError, "-1 is out of range"),
        (lambda a: mlx.scatter(a, mlx.array([2]), a[None, :1], 0), IndexError, "2 is out of range"),
        (lambda a: mlx.slice_dynamic(a, mlx.array([3]), 1, (1, 2, 1)), IndexError, "3 is out of"),
        (lambda a: mlx.slice_update(a[:1], a, mlx.array([0]), 0), ValueError, "does not fit"),
        (lambda a: mlx.masked_scatter(a, a[:, 0, 0] > 0, a[:1]), ValueError, "takes 2 rows"),
        (lambda a: mlx.segmented_mm(a[0], a[0].T, mlx.array([0, 4])), IndexError, "4 is out of"),
        (lambda a: mlx.conv1d(a[:, :2], a), ValueError, "does not fit"),
        (lambda a: mlx.conv_transpose1d(a, a, padding=9), ValueError, "leaves no output"),
        (lambda a: mlx.conv2d(a[None], a[None], 2, stride=2), TypeError, "given twice"),
        (lambda a: mlx.hadamard_transform(a), ValueError, "3 is not 1, 12"),
        (lambda a: mlx.fft.rfft(a * 1j), TypeError, "imaginary"),
        (lambda a: mlx.fft.fft(a, norm="%n"), ValueError, "norm must be"),
        (lambda a: mlx.fft.fft(a, 0), ValueError, "cannot transform"),
        (lambda a: mlx.quantize(mlx.ones((1, 64)), 64, mode="mxfp4"), RuntimeError, "32"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        mlx.eval(call(mlx.array(ONES)))


def test_a_slice_at_a_traced_start_stays_inside_the_array():
    def window(inputs):
        return mlx.slice_dynamic(mlx.arange(6), inputs[0], 0, [2])

    assert mlx.compile_shapeless(window, False)(mlx.array([10**6]))[0].tolist() == [4, 5]
