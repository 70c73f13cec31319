"""A plan that MLX exported to a `.mlxfn` file. It runs without any model code."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from pymlxc import core as mx
from pymlxc.core import Array
from pymlxc.core.export import import_function
from pymlxc.train.job.data import as_array, is_array
from pymlxc.train.job.manifest import ArgumentEntry
from pymlxc.train.job.specs import PlanInputSpec

BATCH_AXIS = -1


@dataclass
class ExportedPlan:
    """The function in the file at `path`, with what its publisher recorded about it."""

    path: Path
    max_batch_size: int = 0
    arguments: list[ArgumentEntry] = field(default_factory=list)
    inputs: list[dict[str, Any]] = field(default_factory=list)
    outputs: list[dict[str, Any]] = field(default_factory=list)
    # The temporary folder that a downloaded file lies in, which lasts as long as its plans.
    home: object = field(default=None, repr=False)

    def __post_init__(self) -> None:
        self._function = import_function(str(self.path))

    def __call__(self, *arguments: Any) -> list[Array]:
        """Run the plan. Numbers become arrays, and a list counts as its elements."""
        return list(self._function.apply(*self.fit(arguments)))

    execute = __call__

    def fit(self, arguments: Sequence[Any]) -> list[Array]:
        """The arguments as arrays of the exported dtypes. Raises if they cannot be."""
        arrays = flatten(arguments)
        if not self.arguments:
            return arrays
        if len(arrays) != len(self.arguments):
            raise ValueError(
                f"the plan takes {len(self.arguments)} arrays "
                f"({', '.join(entry.type for entry in self.arguments)}), but got {len(arrays)}"
            )
        return [self._fit(at, array) for at, array in enumerate(arrays)]

    def check_specs(self, specs: Sequence[PlanInputSpec], arguments: Sequence[Any]) -> None:
        """Refuse specs that do not give the plan what it was traced with."""
        for spec, value in zip(specs, arguments, strict=True):
            try:
                flatten([value])
            except TypeError as error:
                raise TypeError(f"{error} for {spec.name or spec.type}") from None
        self.fit(arguments)
        given = argument_types(specs, arguments)
        for at, entry in enumerate(self.arguments):
            # Each trace has its batch size built in, and would ignore any other value.
            if entry.type == "batchSize" and given[at] != "batchSize":
                raise ValueError(f"the plan's argument {at} is the batchSize, not {given[at]}")

    def _fit(self, at: int, array: Array) -> Array:
        entry = self.arguments[at]
        what = f"the plan's argument {at} ({entry.type})"
        shape, wanted = list(array.shape), list(entry.shape)
        if shape and wanted[:1] == [BATCH_AXIS]:
            wanted[0] = shape[0]
            if shape[0] > self.max_batch_size:
                raise ValueError(
                    f"the plan was published for batches of up to {self.max_batch_size} rows, "
                    f"not {shape[0]}; lower batch_size, or publish it again"
                )
        if shape != wanted:
            raise ValueError(f"{what} was published with shape {wanted}, but got {shape}")
        dtype = mx.DType.parse(entry.dtype)
        if array.dtype == dtype:
            return array
        converted = array.astype(dtype)
        if not dtype.is_floating and converted.tolist() != array.tolist():
            raise ValueError(f"{what} was published as {dtype}, which cannot hold these values")
        return converted


def flatten(values: Sequence[Any]) -> list[Array]:
    """Arrays for a plan's arguments or results, which may be numbers, arrays or lists of those."""
    return [_array(item) for value in values for item in elements(value)]


def elements(value: Any) -> list[Any]:
    """The items of a list or tuple. Anything else is one item."""
    return list(value) if isinstance(value, list | tuple) else [value]


def argument_types(specs: Sequence[PlanInputSpec], arguments: Sequence[Any]) -> list[str]:
    """The type of the spec that each flattened argument comes from."""
    pairs = zip(specs, arguments, strict=True)
    return [spec.type for spec, value in pairs for _ in elements(value)]


def _array(value: Any) -> Array:
    if is_array(value) or isinstance(value, bool | float):
        return as_array(value)
    if isinstance(value, int):
        return as_array(np.array(value, np.int32))
    raise TypeError(f"an exported plan takes only arrays and numbers, got {value!r:.60}")
