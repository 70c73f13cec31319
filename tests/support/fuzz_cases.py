"""The fuzz's calls: a public function with arguments that are odd but plausible."""

import inspect
import math
import random

import numpy as np

from pymlxc import core as mx, fft, linalg, nn
from pymlxc.core import extra
from support.fuzz_shapes import fitting_arguments

# Files, transforms and process-wide settings have tests of their own.
MODULES = """arrays building contractions convolution creation draws elementwise fast fft host
    indexing linalg products quantized random reduction scatters shaping sorting unary""".split()  # noqa: SIM905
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
    for module in (mx, extra, fft, linalg)
    for function in (getattr(module, name) for name in sorted(module.__all__))
    if inspect.isfunction(function) and function.__module__.rpartition(".")[2] in MODULES
]
FUNCTIONS += [getattr(nn, name) for name in LOSSES] + [get_item, set_item] * 4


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
        if name == "norm" and self.chance(0.9):
            return pick(["backward", "ortho", "forward"])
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
