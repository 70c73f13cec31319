"""Writes a job to a folder that any static web server can serve."""

import copy
import json
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pymlxc import core as mx
from pymlxc.common.atomic import atomic_folder, write_json
from pymlxc.common.records import StrPath, file_sha256, plain
from pymlxc.core import Array
from pymlxc.core.export import export_traces
from pymlxc.nn.optim import USE_PURE_ADAMW, watching_optimisers
from pymlxc.train.job.calling import PlanCall, listed, read_outputs
from pymlxc.train.job.data import JobBatch, is_array, take_rows
from pymlxc.train.job.exported import BATCH_AXIS, ExportedPlan, argument_types, flatten
from pymlxc.train.job.manifest import MANIFEST_FILE, ArgumentEntry, FileEntry, Manifest, PlanEntry
from pymlxc.train.job.process import BoundPlan
from pymlxc.train.job.specs import PlanInputSpec, PlanOutputSpec

_PARAMETERS_FILE = "parameters.safetensors"


def write_job(
    folder: StrPath,
    parameters: Sequence[Array],
    plans: Mapping[str, tuple[BoundPlan, PlanCall] | ExportedPlan],
    client_config: Mapping[str, Any],
) -> None:
    """Write `job.json`, the parameters and the plans, all at once or not at all.

    A Python plan comes with a first call, whose batch gives the shapes and dtypes.
    """
    _check_json("the client config", client_config)
    earlier = [path.name for path in Path(folder).glob("plan-*.mlxfn")]
    with atomic_folder(folder, obsolete=earlier) as staging:
        tensors = {str(index): array for index, array in enumerate(parameters)}
        mx.save_safetensors(staging / _PARAMETERS_FILE, tensors)
        entries = {
            name: _write_plan(staging / f"plan-{number}.mlxfn", plan)
            for number, (name, plan) in enumerate(plans.items())
        }
        manifest = Manifest(
            mlx_version=mx.version(),
            parameters=_file_entry(staging / _PARAMETERS_FILE),
            plans=entries,
            client_config=dict(client_config),
        )
        write_json(staging / MANIFEST_FILE, manifest)


def _check_json(what: str, values: object) -> None:
    try:
        json.dumps(values, allow_nan=False, default=_as_json)
    except TypeError as error:
        raise TypeError(f"{what} must hold JSON values: {error}") from None
    except ValueError:
        raise ValueError(f"{what} holds NaN or infinity, which job.json cannot") from None


def _as_json(value: Any) -> Any:
    """As `plain`, which would turn an array's NaN into null."""
    converted = value.tolist() if hasattr(value, "tolist") else plain(value)
    if converted is value:
        raise TypeError(f"{value!r:.60} is not one")
    return converted


def _write_plan(path: Path, given: tuple[BoundPlan, PlanCall] | ExportedPlan) -> PlanEntry:
    if isinstance(given, ExportedPlan):
        shutil.copyfile(given.path, path)
        return PlanEntry(
            _file_entry(path), given.max_batch_size, given.arguments, given.inputs, given.outputs
        )
    plan, example = given
    largest = example.client_config["batch_size"]
    calls = [_resized(example, size) for size in range(1, largest + 1)]
    layouts = [call.arguments(plan.inputs) for call in calls]
    _try_out(plan, layouts[-1], example.parameters)
    types = argument_types(plan.inputs, layouts[0])
    batched = [
        spec.type in ("data", "target")
        and (spec.index is None or isinstance(getattr(example.batch, spec.type), list))
        for spec, value in zip(plan.inputs, layouts[0], strict=True)
        for _ in flatten([value])
    ]
    if any(batched):
        traced = [flatten(layout) for layout in layouts]
    elif "batchSize" in types:
        raise ValueError(
            f"the plan {plan.name!r} takes the batchSize but no batch of data or target"
        )
    else:
        traced = [flatten(layouts[0])]
    export_traces(path, _over_arrays(plan, layouts[0], batched), traced)
    arguments = [
        ArgumentEntry(kind, str(a.dtype), [BATCH_AXIS, *a.shape[1:]] if rows else list(a.shape))
        for kind, a, rows in zip(types, traced[0], batched, strict=True)
    ]
    # An array has no place in job.json, so a worker has to give such specs itself.
    has_arrays = any(is_array(v) for spec in plan.inputs for v in listed(spec.value) if np.ndim(v))
    if not has_arrays:
        _check_json(f"an input of the plan {plan.name!r}", [spec.value for spec in plan.inputs])
    inputs = [] if has_arrays else _as_dicts(plan.inputs)
    return PlanEntry(_file_entry(path), largest, arguments, inputs, _as_dicts(plan.outputs))


def _resized(call: PlanCall, size: int) -> PlanCall:
    rows = np.arange(size) % call.batch.size
    batch = JobBatch(take_rows(call.batch.data, rows), take_rows(call.batch.target, rows), size)
    return replace(call, batch=batch)


def _over_arrays(
    plan: BoundPlan, layout: Sequence[Any], batched: Sequence[bool]
) -> Callable[[list[Array]], list[Array]]:
    """The plan as a function from a flat list of arrays to another."""

    def function(arrays: list[Array]) -> list[Array]:
        remaining = iter(arrays)
        arguments: list[Any] = []
        key = mx.random_key(0)
        for spec, like in zip(plan.inputs, layout, strict=True):
            many = isinstance(like, list | tuple)
            value: Any = [next(remaining) for _ in like] if many else next(remaining)
            if spec.type == "batchSize":
                # A plain int, as when the plan runs in Python, so that it can shape arrays.
                value = arrays[batched.index(True)].shape[0]
            elif spec.type == "randomKey":
                key = value
            arguments.append(value)
        with mx.random_stream(key):
            return flatten(listed(plan.function(*arguments)))

    return function


def _try_out(plan: BoundPlan, arguments: Sequence[Any], parameters: list[Array]) -> None:
    """Run the plan, to catch now what would otherwise go wrong on every worker."""

    def refuse(steps: int) -> None:
        raise ValueError(
            f"the plan {plan.name!r} keeps an AdamW in Python, which cannot be published; "
            f"{USE_PURE_ADAMW}"
        )

    results = []
    for seed in (0, 1):
        with mx.random_stream(mx.random_key(seed)), watching_optimisers(refuse):
            results.append(listed(plan.function(*copy.deepcopy(arguments))))
    if plan.outputs:
        read_outputs(plan.outputs, results[0], parameters)
    if any(spec.type == "randomKey" for spec in plan.inputs):
        return
    for first, second in zip(*map(flatten, results), strict=True):
        a, b = (array.astype(mx.DTYPE_FLOAT32).numpy() for array in (first, second))
        if not np.allclose(a, b, rtol=1e-3, atol=1e-6, equal_nan=True):
            raise ValueError(
                f"the plan {plan.name!r} draws random numbers, and an export would repeat the same "
                "ones at every step; give it an input of type randomKey"
            )


def _as_dicts(specs: Sequence[PlanInputSpec | PlanOutputSpec]) -> list[dict[str, Any]]:
    return [{key: v for key, v in plain(spec).items() if v is not None} for spec in specs]


def _file_entry(path: Path) -> FileEntry:
    return FileEntry(path.name, path.stat().st_size, file_sha256(path))
