"""The fuzz's calls: a public function with arguments that are odd but plausible."""

import inspect
import math
import random

import numpy as np

from pymlxc import core as mx, nn

# Files, transforms and process-wide settings have tests of their own.
MODULES = """arrays creation elementwise fast host indexing products quantized random reduction
    shaping sorting unary""".split()  # noqa: SIM905
LOSSES = ["cross_entropy_loss", "masked_cross_entropy_loss", "mse_loss", "repeat_kv"]
ODD_INTS = [-(2**63), -(2**31), -7, -3, 7, 31, 64, 1000, 2**31 - 1, 2**31, 2**40, 2**64]
ODD_FLOATS = [0.0, -1.0, 0.5, 2.0, 1e-30, 1e30, -1e300, math.inf, math.nan]
WRONG = [None, "%s%n", b"x", 1.5, -1, [], [[]], {}, (None,), 1j, True, np.zeros(2), len]
TRANSFORMS = [None] * 4 + ["vjp", "jvp", "vmap"] * 2
TRANSFORMS += ["vjp of vjp", "jvp of vjp", "checkpoint", "export"]
SUBSCRIPTS = ["ij,jk->ik", "ii", "i...,i...", "...i->...", "ij,ij->", "i,j", "ij->jj", "->", "ijk"]


def get_item(a: mx.Array, key: slice):
    return a[key]


def set_item(a: mx.Array, key: slice, value: mx.Array):
    a = mx.copy(a)
    a[key] = value
    return a


FUNCTIONS = [
    function
    for function in (getattr(mx, name) for name in sorted(mx.__all__))
    if inspect.isfunction(function) and function.__module__.rpartition(".")[2] in MODULES
]
FUNCTIONS += [getattr(nn, name) for name in LOSSES] + [get_item, set_item] * 4


def fitting_arguments(case):
    """Valid arguments for the functions whose shapes chance would never get right."""
    new, pick = case.filled, case.random.choice
    b, m, k, n = (pick([0, 1, 2, 2, 3, 3, 9]) for _ in range(4))

    def ids(*shape):
        return case.filled(*shape, dtype=mx.DTYPE_UINT32) % 2

    def packed(*shape):
        return mx.quantize(case.filled(*shape, dtype=mx.DTYPE_FLOAT32), 32, 4)

    def heads():
        return [new(b, 4, m, 8), new(b, 2, n, 8), new(b, 2, n, k)]

    def windows():
        return [pick([1, 2, 3]) for _ in range(6)]

    return {
        "matmul": lambda: [new(*pick([(b, m), (m,), ()]), k), new(k, *pick([(n,), ()]))],
        "addmm": lambda: [new(m, n), new(m, k), new(k, n), 1.0, 1.0],
        "einsum": lambda: [pick(["ij,jk", "ij,jk->j", "...j,j..."]), new(m, k), new(k, n)],
        "gather_mm": lambda: [new(2, m, k), new(2, k, n), ids(b), ids(b), pick([False, True])],
        "conv2d": lambda: [new(2, 5, 6, 4), new(2, 2, 3, 4 // (g := pick([1, 2]))), *windows(), g],
        "quantize": lambda: [new(m, 64), 32, 4],
        "dequantize": lambda: [*packed(2, 64), 32, 4],
        "quantized_matmul": lambda: [new(m, 64), *packed(64, 64), pick([False, True]), 32, 4],
        "gather_qmm": lambda: [new(2, m, 64), *packed(2, 64, 64), ids(b), ids(b), True, 32, 4],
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
        "slice_update_inplace": lambda: [new(9, 9), new(m, n), (0, 0), (m, n)],
        "from_bytes": lambda: [bytes(m * k * case.dtype.itemsize), (m, k), case.dtype],
        "random_split": lambda: [mx.random_key(0), n],
    }.get(case.function.__name__)


class Case:
    """Call number `number`: a function, its arguments, and a transform to run it under."""

    def __init__(self, number):
        self.number, self.random = number, random.Random(number)
        pick = self.random.choice
        self.function = FUNCTIONS[number % len(FUNCTIONS)]
        self.shape = [pick([0, 1, 1, 2, 2, 3, 3, 4, 9]) for _ in range(pick([0, 1, 1, 2, 2, 3, 4]))]
        self.dtype = pick([mx.DTYPE_FLOAT32] * 10 + list(mx.DType))
        fitting = fitting_arguments(self)
        self.arguments = fitting() if fitting and self.chance(0.8) else self.by_signature()
        for _ in range(pick([0, 1, 1, 2] if fitting else [0, 0, 0, 1])):
            place = self.random.randrange(len(self.arguments))
            self.arguments[place] = self.spoiled(self.arguments[place])
        arrays = [i for i, value in enumerate(self.arguments) if isinstance(value, mx.Array)]
        self.varied = [i for i in arrays if self.chance(0.6)] or arrays[:1]
        self.transform, self.axis = pick(TRANSFORMS) if arrays else None, pick([0, -1])

    def __str__(self):
        shown = (
            f"{value.dtype}{list(value.shape)}" if isinstance(value, mx.Array) and value.valid()
            else " ".join(repr(value).split())[:60]
            for value in self.arguments
        )  # fmt: skip
        under = f" under {self.transform} of {self.varied}" if self.transform else ""
        return f"case {self.number}: {self.function.__name__}({', '.join(shown)}){under}"

    def chance(self, probability):
        return self.random.random() < probability

    def filled(self, *shape, dtype=None):
        dtype = dtype or self.dtype
        values = np.random.default_rng(self.random.getrandbits(32)).uniform(-3, 3, shape)
        if values.size and self.chance(0.2):
            values.flat[0] = self.random.choice(ODD_INTS + ODD_FLOATS)
        with np.errstate(invalid="ignore"):
            whole = values.astype(np.int64)
            array = mx.array(np.asarray(whole if dtype.is_integer else values), dtype)
        if len(shape) and self.chance(0.3):
            views = [array[::-1], mx.contiguous(array.T).T, mx.broadcast_to(array[:1], shape)]
            return self.random.choice(views)
        return array

    def array(self, shape=None, dtype=None):
        shape = list(self.shape if shape is None else shape)
        if shape and self.chance(0.3):
            shape[self.random.randrange(len(shape))] = self.random.choice([0, 1, 2, 5])
        if self.chance(0.15):
            shape = self.random.choice([shape[1:], [1, *shape], [2, *shape], [], shape[::-1]])
        if self.chance(0.15):
            dtype = self.random.choice(list(mx.DType))
        return self.filled(*shape, dtype=dtype)

    def integer(self):
        return self.random.choice(ODD_INTS) if self.chance(0.15) else self.random.randint(-2, 3)

    def integers(self):
        count = len(self.shape) if self.chance(0.7) else self.random.randrange(4)
        return [abs(self.integer()) if self.chance(0.8) else self.integer() for _ in range(count)]

    def key(self):
        makers = [
            self.integer,
            lambda: slice(*(self.integer() if self.chance(0.6) else None for _ in range(3))),
            lambda: self.random.choice([None, ..., slice(None), [0, -1], []]),
            lambda: self.array(self.shape[:1], self.random.choice([mx.DTYPE_BOOL, mx.DTYPE_INT32])),
        ]
        return tuple(self.random.choice(makers)() for _ in range(self.random.randrange(4)))

    def spoiled(self, value):
        if self.chance(0.15):
            freed = mx.zeros(2)
            mx.free(freed)
            return self.random.choice([*WRONG, freed, freed])
        if isinstance(value, mx.Array) and value.valid():
            return self.array(value.shape, value.dtype)
        return self.random.choice(ODD_FLOATS) if isinstance(value, float) else self.integer()

    def by_signature(self):
        arguments = []
        for parameter in inspect.signature(self.function).parameters.values():
            if parameter.kind is parameter.VAR_POSITIONAL:
                many = self.argument(parameter.name, f"Sequence[{parameter.annotation}]")
                arguments += many or [self.integer()]
            elif parameter.kind is not parameter.KEYWORD_ONLY:
                arguments.append(self.argument(parameter.name, str(parameter.annotation)))
        return arguments

    def argument(self, name, annotation):
        pick = self.random.choice
        if "None" in annotation and self.chance(0.25):
            return None
        if "indices" in name:
            dtype = pick([mx.DTYPE_INT32, mx.DTYPE_INT64, mx.DTYPE_UINT32, mx.DTYPE_INT8])
            return self.array(dtype=dtype) + 0  # Not yet known, so clamped rather than refused.
        if name == "widths" and self.chance(0.7):
            return [(abs(self.integer()), abs(self.integer())) for _ in self.shape]
        is_many = annotation.startswith(("Sequence", "collections"))
        if "Array" in annotation:
            if is_many:
                return [self.array() for _ in range(self.random.randrange(4))]
            is_number = "float" in annotation and self.chance(0.25)
            return pick(ODD_INTS + ODD_FLOATS) if is_number else self.array()
        if "DType" in annotation:
            return pick(list(mx.DType))
        if is_many or ("Sequence" in annotation and self.chance(0.4)):
            return self.integers()
        makers = {
            "slice": self.key,
            "float": lambda: pick([*ODD_FLOATS, self.integer(), self.integer()]),
            "int": self.integer,
            "bool": lambda: self.chance(0.5),
            "str": lambda: pick(SUBSCRIPTS),
        }
        return next((make for word, make in makers.items() if word in annotation), self.array)()
