"""Writes the checked wrappers that Python calls, and their cdef.

A wrapper has its function's name. It takes and returns a `Box*` in place of each handle, supplies
the stream, and returns its first result (null on failure) or else the status.
"""

from dataclasses import dataclass

from interface import SEQUENCE_TYPES, Function, Interface, Parameter

# How Python passes what mlx-c takes as an enum or a struct: (C type, conversion).
_SCALARS = {
    "dtype": ("int", "mlx_dtype({})"),
    "device_type": ("int", "mlx_device_type({})"),
    "optional_int": ("int", "mlx_optional_int{{{0}, {0} > 0}}"),
    "optional_float": ("float", "mlx_optional_float{{{0}, !std::isnan({0})}}"),
    "optional_dtype": ("int", "mlx_optional_dtype{{mlx_dtype({0} < 0 ? 0 : {0}), {0} >= 0}}"),
}
_STREAMS = {"stream": "call.stream()", "cpu_stream": "call.cpu_stream()"}


@dataclass(frozen=True)
class Wrappers:
    cdef: str
    source: str


def wrappers(interface: Interface) -> Wrappers:
    """Wrap every function of `interface` but the internal ones."""
    pairs = [_wrapper(f) for f in interface.functions if "internal" not in f.flags]
    renames = [f.name for f in interface.functions if "internal" not in f.flags]
    source = ["namespace shim {", *(definition for _, definition in pairs), "}"]
    # cffi's own code follows, and must reach the wrapper under the function's name.
    source += [f"#define {name} shim::checked_{name}" for name in renames]
    return Wrappers("\n".join(declared for declared, _ in pairs), "\n".join(source))


def _wrapper(function: Function) -> tuple[str, str]:
    results = [p for p in function.parameters if p.is_result and p.is_handle]
    declared = [d for p in function.parameters if (d := _declared(p, results))]
    arguments = ", ".join(_argument(p) for p in function.parameters)
    # The arguments are resolved first, while this thread still holds the GIL.
    invoke = f"call.{'blocking' if 'blocks' in function.flags else 'run'}"
    invoke += f"({function.name}{', ' if arguments else ''}{arguments})"
    returned = Parameter(function.returns or "int", "")
    body = "".join(f"Result<mlx_{p.type}, mlx_{p.type}_free> {p.name}; " for p in results)
    if results:
        body += f"if ({invoke}) return nullptr; "
        body += "".join(f"*{p.name}_box = call.box({p.name}); " for p in results[1:])
        body += f"return call.box({results[0].name});"
        result_type, failure = "Box*", "nullptr"
    elif returned.is_handle:
        kind = f"mlx_{returned.type}"
        body += f"Result<{kind}, {kind}_free> made{{{invoke}}}; return call.box(made);"
        result_type, failure = "Box*", "nullptr"
    else:
        body += f"return {invoke};"
        result_type = "int" if returned.type == "dtype" else returned.declaration().strip()
        failure = "{}" if function.returns else "1"
    mode = next((m.title() for m in ("peeks", "traces") if m in function.flags), "Builds")
    signature = f"{function.name}({', '.join(declared) or 'void'})"
    definition = (
        f"static {result_type} checked_{signature} try {{ Call call(Call::{mode}); {body} }}"
        f" catch (const Refused&) {{ return {failure}; }}"
    )
    return f"{result_type} {signature};", definition


def _declared(parameter: Parameter, results: list[Parameter]) -> str:
    if parameter.type in _STREAMS or parameter in results[:1]:
        return ""
    if parameter in results:
        return f"Box** {parameter.name}_box"
    if parameter.is_handle:
        return f"Box* {parameter.name}"
    if parameter.type in _SCALARS:
        return f"{_SCALARS[parameter.type][0]} {parameter.name}"
    return parameter.declaration()


def _argument(parameter: Parameter) -> str:
    name = parameter.name
    if parameter.type in _STREAMS:
        return _STREAMS[parameter.type]
    if parameter.is_handle:
        if parameter.is_result:
            return f"&{name}.handle"
        return f"call.{'optional' if parameter.is_nullable else 'in'}<mlx_{parameter.type}>({name})"
    if parameter.type in _SCALARS:
        return _SCALARS[parameter.type][1].format(name)
    return f"{name}, {name}_num" if parameter.type in SEQUENCE_TYPES else name
