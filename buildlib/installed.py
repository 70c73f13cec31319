"""Fits our table of functions to the headers of an installed mlx-c, whatever its version."""

import re
from dataclasses import dataclass
from pathlib import Path

import target
from interface import SEQUENCE_TYPES, Function, Interface, Parameter

_NOT_CODE = re.compile(r"/\*.*?\*/|//[^\n]*|^\s*#[^\n]*", re.DOTALL | re.MULTILINE)
_NAME = re.compile(r"\b(_?mlx_\w+)\s*\(")
# What is left of a declaration without its qualifiers and its parameters' names.
_TYPES = re.compile(r"\b(?:_?mlx_\w+|\w+_t|void|bool|char|int|long|float|double)\b|[*(),]")


@dataclass(frozen=True)
class Fit:
    interface: Interface  # The functions that this mlx-c can serve.
    adapters: str  # C++ that gives the usual declaration to those which have another.
    left_out: list[str]


def fit(prefix: Path, interface: Interface, variants: Interface) -> Fit:
    """Adapt to known variants, leave out optional misfits, and stop at needed ones."""
    declared = _declarations(prefix)

    def is_declared(function: Function) -> bool:
        if "internal" in function.flags:  # The shim's own C++ allows for their forms.
            return function.name in declared
        return declared.get(function.name) == _TYPES.findall(function.declaration())

    serving = {v.body.partition("(")[0]: v for v in variants.functions if is_declared(v)}
    unusual = [function for function in interface.functions if not is_declared(function)]
    misfits = [function for function in unusual if function.name not in serving]
    if needed := [function.name for function in misfits if "optional" not in function.flags]:
        faults = [f"{'has an unknown form of' if n in declared else 'lacks'} {n}" for n in needed]
        more = f", and {len(faults) - 3} more do not fit" if faults[3:] else ""
        target.stop(
            f"the mlx-c in {prefix} {', '.join(faults[:3])}{more}. "
            "Install a version from 0.6 to 0.8, or unset MLX_C_PREFIX for the bundled provider."
        )
    return Fit(
        Interface(interface.handles, [f for f in interface.functions if f not in misfits]),
        "".join(_adapter(f, serving[f.name]) for f in unusual if f.name in serving),
        [function.name for function in misfits if function.name.startswith("mlx_")],
    )


def _declarations(prefix: Path) -> dict[str, list[str]]:
    headers = (path.read_text(encoding="utf-8") for path in prefix.glob("include/mlx/c/*.h"))
    statements = re.split(r"[;{}]", _NOT_CODE.sub("", "\n".join(headers)))
    return {name[1]: _TYPES.findall(text) for text in statements if (name := _NAME.search(text))}


def _adapter(usual: Function, variant: Function) -> str:
    """The wrappers share its namespace, so they find it before the installed function."""
    names = {parameter.name for parameter in usual.parameters}

    def argument(parameter: Parameter) -> str:
        if parameter.name not in names:
            return "&result" if parameter.is_result else "{}"
        return ("{0}, {0}_num" if parameter.type in SEQUENCE_TYPES else "{}").format(parameter.name)

    call = f"::{variant.name}({', '.join(map(argument, variant.parameters))})"
    body = f"return {call};"
    if usual.returns and not variant.returns:
        result = Parameter(usual.returns, "result").declaration()
        body = f"{result}{{}}; succeed({call}); return result;"
    return f"namespace shim {{ static {usual.declaration()} {{ {body} }} }}\n"
