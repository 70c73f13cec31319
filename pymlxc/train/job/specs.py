"""Specs say what each argument of a plan is, and what each of its results means."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Integral
from typing import Any, TypeVar

from pymlxc.common.checks import check_count
from pymlxc.common.records import OMITEMPTY
from pymlxc.train.loop.events import match_name

PARAMETER = "modelParameter"
INPUT_TYPES = (
    "data",
    "target",
    "epoch",
    "batch",
    "batchSize",
    "step",
    PARAMETER,
    "value",
    "randomKey",
    "clientConfigParam",
)
OUTPUT_TYPES = ("loss", "metric", PARAMETER)

_PARAMETER_SPELLINGS = ("modelparams", "modelparam", "modelparameters")


@dataclass(frozen=True)
class PlanInputSpec:
    """One argument of a plan.

    `index` picks one model parameter, or one element of the data or the target. Without it the
    plan gets them all. `name` is the key of a `clientConfigParam`, and `value` is for `value`.
    """

    type: str
    index: int | None = None
    name: str | None = field(default=None, metadata=OMITEMPTY)
    value: Any = None

    def __post_init__(self) -> None:
        _normalise(self, INPUT_TYPES, "input type")


@dataclass(frozen=True)
class PlanOutputSpec:
    """One result of a plan: the loss, a metric called `name`, or model parameter `index`.

    A model parameter without an index is the list of them all.
    """

    type: str
    index: int | None = None
    name: str | None = field(default=None, metadata=OMITEMPTY)

    def __post_init__(self) -> None:
        _normalise(self, OUTPUT_TYPES, "output type")


Spec = TypeVar("Spec", PlanInputSpec, PlanOutputSpec)
InputSpecs = Iterable[PlanInputSpec | Mapping[str, Any]]
OutputSpecs = Iterable[PlanOutputSpec | Mapping[str, Any]]


def _normalise(spec: Spec, choices: Sequence[str], what: str) -> None:
    is_parameter = str(spec.type).replace("_", "").lower() in _PARAMETER_SPELLINGS
    name = PARAMETER if is_parameter else match_name(spec.type, choices, what)
    object.__setattr__(spec, "type", name)


def parse_inputs(
    given: InputSpecs, parameter_count: int, client_config: Mapping[str, Any]
) -> list[PlanInputSpec]:
    """Specs from specs or dicts, checked against the job."""
    specs = _parse(PlanInputSpec, given, "plan_inputs", parameter_count)
    for position, spec in enumerate(specs):
        where = f"plan_inputs[{position}]"
        if spec.type == "value" and spec.value is None:
            raise ValueError(f"{where} is of type value but has no value")
        if spec.type == "clientConfigParam" and spec.name not in client_config:
            known = ", ".join(client_config) or "nothing, as it is empty"
            raise ValueError(
                f"{where}: the client config has no {spec.name!r}; choose from {known}"
            )
    return specs


def parse_outputs(given: OutputSpecs, parameter_count: int) -> list[PlanOutputSpec]:
    """Specs from specs or dicts, checked against the job, with a name for each metric."""
    specs = _parse(PlanOutputSpec, given, "plan_outputs", parameter_count)
    unnamed = [at for at, spec in enumerate(specs) if spec.type == "metric" and not spec.name]
    for number, at in enumerate(unnamed):
        suffix = number if specs[at].index is None else specs[at].index
        specs[at] = replace(specs[at], name=f"metric_{suffix}" if len(unnamed) > 1 else "metric")
    meanings = Counter(meaning for spec in specs for meaning in _meanings(spec, parameter_count))
    for meaning, count in meanings.items():
        if count > 1:
            raise ValueError(f"plan_outputs names {meaning} {count} times")
    return specs


def _meanings(spec: PlanOutputSpec, parameter_count: int) -> list[str]:
    if spec.type != PARAMETER:
        return ["the loss" if spec.type == "loss" else f"the metric {spec.name!r}"]
    indices = range(parameter_count) if spec.index is None else [spec.index]
    return [f"model parameter {index}" for index in indices]


def _parse(cls: type[Spec], given: object, label: str, parameter_count: int) -> list[Spec]:
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        raise TypeError(f"{label} must be a list of specs, got {given!r:.60}")
    specs = []
    for position, item in enumerate(given):
        try:
            spec = item if isinstance(item, cls) else _from_mapping(cls, item)
            if spec.index is not None and spec.type == PARAMETER:
                check_index(spec.index, parameter_count, "model parameter")
            elif spec.index is not None:
                check_count("index", spec.index)
        except (ValueError, TypeError) as error:
            raise type(error)(f"{label}[{position}]: {error}") from None
        specs.append(spec)
    return specs


def _from_mapping(cls: type[Spec], item: object) -> Spec:
    if not isinstance(item, Mapping) or "type" not in item:
        raise TypeError(f"expected a {cls.__name__} or a dict with a type, got {item!r:.60}")
    keys = [spec_field.name for spec_field in fields(cls)]
    return cls(**{match_name(key, keys, "key"): value for key, value in item.items()})


class SpecIndexError(ValueError, IndexError):
    """A spec's index names an element that does not exist."""


def check_index(index: object, count: int, what: str) -> None:
    """Raise, listing the valid choices, unless `index` is one of `count` positions."""
    if isinstance(index, bool) or not isinstance(index, Integral):
        raise TypeError(f"{what} index must be a whole number, got {index!r}")
    if index not in range(count):
        choices = f"choose from 0 to {count - 1}" if count else "there are none"
        raise SpecIndexError(f"{what} index {index!r} is out of range; {choices}")
