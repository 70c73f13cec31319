"""How far a tuned model's tensors are from its base model's, without loading either."""

import math
import threading
from collections import Counter
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import numpy as np

from pymlxc import core as mx
from pymlxc.common.cancel import check_cancel
from pymlxc.common.checks import check_count
from pymlxc.common.options import configured
from pymlxc.common.records import OMITEMPTY, StrPath
from pymlxc.packs.hub import resolve_model
from pymlxc.packs.pack import inspect_model_pack
from pymlxc.packs.pack_types import ModelPack
from pymlxc.packs.weights import PackWeights

_CHUNK = 1 << 20


class CompareStatus(str, Enum):
    """What became of one tensor."""

    CHANGED = "changed"
    UNCHANGED = "unchanged"
    MISSING_IN_TUNED = "missing_in_fine_tuned"
    EXTRA_IN_TUNED = "extra_in_fine_tuned"
    SHAPE_MISMATCH = "shape_mismatch"
    DTYPE_MISMATCH = "dtype_mismatch"


@dataclass
class CompareOptions:
    """Two models, each a `ModelPack`, a folder or a Hub name. `max_tensor_reports` 0 lists all."""

    base: ModelPack | StrPath = ""
    fine_tuned: ModelPack | StrPath = ""
    include_unchanged: bool = field(default=False, metadata=OMITEMPTY)
    max_tensor_reports: int = field(default=0, metadata=OMITEMPTY)
    labels: dict[str, str] = field(default_factory=dict, metadata=OMITEMPTY)


@dataclass
class TensorDelta:
    """One tensor's change. It has distances only where the shapes and dtypes agree."""

    name: str = ""
    status: CompareStatus = CompareStatus.UNCHANGED
    base_dtype: str = field(default="", metadata=OMITEMPTY)
    fine_tuned_dtype: str = field(default="", metadata=OMITEMPTY)
    shape: list[int] = field(default_factory=list, metadata=OMITEMPTY)
    base_shape: list[int] = field(default_factory=list, metadata=OMITEMPTY)
    fine_tuned_shape: list[int] = field(default_factory=list, metadata=OMITEMPTY)
    elements: int = field(default=0, metadata=OMITEMPTY)
    mean_abs_delta: float = field(default=0.0, metadata=OMITEMPTY)
    rms_delta: float = field(default=0.0, metadata=OMITEMPTY)
    max_abs_delta: float = field(default=0.0, metadata=OMITEMPTY)
    l2_delta: float = field(default=0.0, metadata=OMITEMPTY)
    cosine: float = field(default=0.0, metadata=OMITEMPTY)


@dataclass
class CompareResult:
    """The tensors by status, and the distances over all values that could be compared."""

    base: ModelPack
    fine_tuned: ModelPack
    tensor_count: int = 0
    compared_tensors: int = 0
    changed_tensors: int = 0
    unchanged_tensors: int = 0
    missing_in_fine_tuned: int = 0
    extra_in_fine_tuned: int = 0
    shape_mismatches: int = 0
    dtype_mismatches: int = 0
    elements_compared: int = 0
    mean_abs_delta: float = field(default=0.0, metadata=OMITEMPTY)
    rms_delta: float = field(default=0.0, metadata=OMITEMPTY)
    max_abs_delta: float = field(default=0.0, metadata=OMITEMPTY)
    tensors: list[TensorDelta] = field(default_factory=list, metadata=OMITEMPTY)
    labels: dict[str, str] = field(default_factory=dict, metadata=OMITEMPTY)


def compare_packs(
    opts: CompareOptions | None = None, *, cancel: threading.Event | None = None, **settings: Any
) -> CompareResult:
    """Compare two dense safetensors models by tensor name. Keywords override `opts`."""
    opts = configured(CompareOptions, opts, settings)
    check_count("max_tensor_reports", opts.max_tensor_reports)
    packs = [
        given if isinstance(given, ModelPack) else inspect_model_pack(resolve_model(given))
        for given in (opts.base, opts.fine_tuned)
    ]
    base, tuned = (PackWeights(pack.root) for pack in packs)
    deltas = []
    for name in [*sorted(base.specs), *sorted(tuned.specs.keys() - base.specs.keys())]:
        check_cancel(cancel)
        deltas.append(_delta(name, base, tuned))
    counts = Counter(delta.status for delta in deltas)
    compared = [d for d in deltas if d.status in (CompareStatus.CHANGED, CompareStatus.UNCHANGED)]
    elements = sum(delta.elements for delta in compared)
    listed = [d for d in deltas if opts.include_unchanged or d.status != CompareStatus.UNCHANGED]
    return CompareResult(
        base=packs[0],
        fine_tuned=packs[1],
        tensor_count=len(deltas),
        compared_tensors=len(compared),
        changed_tensors=counts[CompareStatus.CHANGED],
        unchanged_tensors=counts[CompareStatus.UNCHANGED],
        missing_in_fine_tuned=counts[CompareStatus.MISSING_IN_TUNED],
        extra_in_fine_tuned=counts[CompareStatus.EXTRA_IN_TUNED],
        shape_mismatches=counts[CompareStatus.SHAPE_MISMATCH],
        dtype_mismatches=counts[CompareStatus.DTYPE_MISMATCH],
        elements_compared=elements,
        mean_abs_delta=sum(d.mean_abs_delta * d.elements for d in compared) / max(elements, 1),
        rms_delta=math.sqrt(sum(d.l2_delta**2 for d in compared) / max(elements, 1)),
        max_abs_delta=float(np.max([0.0, *(d.max_abs_delta for d in compared)])),
        tensors=listed[: opts.max_tensor_reports or None],
        labels=dict(opts.labels),
    )


def _delta(name: str, base: PackWeights, tuned: PackWeights) -> TensorDelta:
    old, new = base.specs.get(name), tuned.specs.get(name)
    delta = TensorDelta(name, elements=math.prod((old or tuned.specs[name]).shape))
    if old:
        delta.base_dtype, delta.base_shape = old.dtype.safetensors_name, list(old.shape)
    if new:
        delta.fine_tuned_dtype, delta.fine_tuned_shape = new.dtype.safetensors_name, list(new.shape)
    if not (old and new):
        delta.status = CompareStatus.MISSING_IN_TUNED if old else CompareStatus.EXTRA_IN_TUNED
    elif old.shape != new.shape:
        delta.status = CompareStatus.SHAPE_MISMATCH
    elif old.dtype != new.dtype:
        delta.shape, delta.status = list(old.shape), CompareStatus.DTYPE_MISMATCH
    elif not old.dtype.is_floating:
        raise ValueError(f"{name} is {old.dtype}; dequantise both models before comparing them")
    else:
        delta.shape = list(old.shape)
        _measure(delta, base.read(name).reshape(-1), tuned.read(name).reshape(-1))
    return delta


def _measure(delta: TensorDelta, old: mx.Array, new: mx.Array) -> None:
    sums, largest = np.zeros(5), 0.0
    for at in range(0, old.size, _CHUNK):
        a, b = (
            side[at : at + _CHUNK].astype(mx.DTYPE_FLOAT32).numpy().astype(np.float64)
            for side in (old, new)
        )
        change = np.abs(b - a)
        sums += (change.sum(), change @ change, a @ b, a @ a, b @ b)
        largest = float(np.maximum(largest, change.max()))  # NumPy's keeps a NaN
    absolute, squared, dot, old_squared, new_squared = sums.tolist()
    count, lengths = max(old.size, 1), math.sqrt(old_squared * new_squared)
    delta.status = CompareStatus.CHANGED if largest else CompareStatus.UNCHANGED
    delta.mean_abs_delta, delta.max_abs_delta = absolute / count, largest
    delta.rms_delta, delta.l2_delta = math.sqrt(squared / count), math.sqrt(squared)
    delta.cosine = float(np.clip(dot / lengths, -1, 1) if lengths else old_squared == new_squared)
