"""Fills a plan's arguments from its input specs, and reads its results by its output specs."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pymlxc import core as mx
from pymlxc.core import Array
from pymlxc.train.job.data import JobBatch, as_array, is_array
from pymlxc.train.job.exported import elements
from pymlxc.train.job.specs import PARAMETER, PlanInputSpec, PlanOutputSpec, check_index
from pymlxc.train.loop.process import Position, StepResult


@dataclass
class PlanCall:
    """What the input specs choose from at one step."""

    batch: JobBatch
    parameters: list[Array]
    position: Position
    key: Array
    client_config: Mapping[str, Any]

    @classmethod
    def of(cls, batch: JobBatch, parameters: list[Array], *others: Any) -> "PlanCall":
        """A call on clones, so that a plan which assigns to its inputs changes only those."""
        return cls(copy.deepcopy(batch), copy.deepcopy(parameters), *others)

    def arguments(self, specs: Sequence[PlanInputSpec]) -> list[Any]:
        """One argument for each spec."""
        return [self._argument(spec) for spec in specs]

    def _argument(self, spec: PlanInputSpec) -> Any:
        if spec.type == "value":
            return _constant(spec.value)
        if spec.type == "clientConfigParam":
            return _constant(self.client_config[spec.name or ""])
        value = {
            "data": self.batch.data,
            "target": self.batch.target,
            "epoch": self.position.epoch,
            "batch": self.position.batch,
            "batchSize": self.batch.size,
            "step": self.position.step,
            PARAMETER: list(self.parameters),
            "randomKey": self.key,
        }[spec.type]
        if value is None:
            raise ValueError("plan_inputs asks for the target, but the data has none")
        if spec.index is None or spec.type not in ("data", "target", PARAMETER):
            return value
        count = len(value) if isinstance(value, list) else value.shape[0]
        check_index(spec.index, count, spec.type)
        return value[spec.index]


class PythonPlan:
    """A plan that is a Python callable. It is called, compared and inspected as that is."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__wrapped__ = function

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.__wrapped__(*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("__wrapped__"), name)

    def __eq__(self, other: object) -> bool:
        return other == self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def execute(self, *arguments: Any) -> list[Any]:
        """Run the plan once, and return its outputs as a list. NumPy's arrays become ours."""
        return listed(self(*map(_constant, arguments)))


def _constant(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    return as_array(value) if is_array(value) else value


def listed(returned: object) -> list[Any]:
    """What a plan returned, as a list. One value need not be wrapped."""
    return [] if returned is None else elements(returned)


def read_outputs(
    specs: Sequence[PlanOutputSpec], returned: object, parameters: list[Array]
) -> tuple[list[Array], StepResult]:
    """The new parameters and the step's figures, evaluated. Parameters not returned are kept."""
    outputs = _one_for_each(specs, listed(returned), len(parameters))
    updated = list(parameters)
    figures: list[tuple[PlanOutputSpec, Any]] = []
    for spec, output in zip(specs, outputs, strict=True):
        if spec.type != PARAMETER:
            figures.append((spec, output))
        elif spec.index is not None:
            updated[spec.index] = as_array(output)
        else:
            updated = [as_array(array) for array in listed(output)]
    _check_parameters(updated, parameters)
    # A failure has to surface here, before the process takes these parameters as its own.
    mx.eval(*updated, *(value for _, value in figures if isinstance(value, Array)))
    result = StepResult()
    for spec, value in figures:
        if spec.type == "metric":
            result.metrics[spec.name or ""] = _figure(value)
        elif isinstance(loss := _figure(value), int | float):
            result.loss = float(loss)
        else:
            raise ValueError(f"the plan's loss must be one number, got {value!r:.60}")
    return copy.deepcopy(updated), result  # The plan may keep its own, and assign to them later.


def _one_for_each(specs: Sequence[PlanOutputSpec], outputs: list[Any], count: int) -> list[Any]:
    """Gather the parameters into one output where they came one by one, as an export's do."""
    whole = [at for at, spec in enumerate(specs) if spec.type == PARAMETER and spec.index is None]
    if whole and len(outputs) == len(specs) + count - 1 and is_array(outputs[whole[0]]):
        at = whole[0]
        return [*outputs[:at], outputs[at : at + count], *outputs[at + count :]]
    if len(outputs) != len(specs):
        raise ValueError(
            f"the plan returned {len(outputs)} outputs, but plan_outputs names {len(specs)}"
        )
    return outputs


def _check_parameters(updated: list[Array], parameters: list[Array]) -> None:
    if len(updated) != len(parameters):
        raise ValueError(
            f"the plan returned {len(updated)} model parameters, but the job has {len(parameters)}"
        )
    for index, (new, old) in enumerate(zip(updated, parameters, strict=True)):
        if new.shape != old.shape:
            raise ValueError(
                f"the plan returned shape {new.shape} for model parameter {index}, which has "
                f"shape {old.shape}; check the order of plan_outputs"
            )


def _figure(value: Any) -> Any:
    """A number where there is just one, else the value as it is."""
    if not is_array(value):
        return value
    array = as_array(value)
    return array.item() if array.size == 1 else array
