"""Writes the checked wrappers that Python calls, and their cdef.

A wrapper has its function's name and supplies the stream. It takes and returns Python objects in
place of handles (a list for a vector of arrays, a tuple for two results), and raises on failure.
"""

import re
from dataclasses import dataclass

from interface import SEQUENCE_TYPES, Function, Interface, Parameter

# How Python passes what mlx-c takes as an enum or a struct: (C type, conversion).
_SCALARS = {
    "dtype": ("int", "mlx_dtype({})"),
    "device_type": ("int", "mlx_device_type({})"),
    "fft_norm": ("int", "mlx_fft_norm({})"),
    "optional_int": ("int", "mlx_optional_int{{{0}, {0} > 0}}"),
    "optional_float": ("float", "mlx_optional_float{{{0}, !std::isnan({0})}}"),
    "optional_dtype": ("int", "mlx_optional_dtype{{mlx_dtype({0} < 0 ? 0 : {0}), {0} >= 0}}"),
}
_RUNNERS = {"blocks": "blocking", "traces": "tracing"}
_STREAMS = {"stream": "call.stream()", "cpu_stream": "call.cpu_stream()"}

# cffi has no type for a Python object, so it is told that Object is an integer, and the three
# places where its code would convert one are changed. That makes an op half as costly as passing
# cdata with ffi.gc.
_OBJECT_CONVERSIONS = {
    r"_cffi_to_c_int\((\w+), Object\)": r"Object(\1)",
    r"_cffi_from_c_int\(result, Object\)": "shim::python(result)",
    r"return pyresult;": "return shim::unless_raised(pyresult);",
}


@dataclass(frozen=True)
class Wrappers:
    cdef: str
    source: str


def wrappers(interface: Interface) -> Wrappers:
    """Wrap every function of `interface` but the internal ones."""
    functions = [function for function in interface.functions if "internal" not in function.flags]
    pairs = [_wrapper(function) for function in functions]
    source = ["namespace shim {", *(definition for _, definition in pairs), "}"]
    # cffi's own code follows, and must reach the wrapper under the function's name.
    source += [f"#define {f.name} shim::checked_{f.name}" for f in functions]
    return Wrappers("\n".join(declared for declared, _ in pairs), "\n".join(source))


def passing_objects(cffi_source: str) -> str:
    """The C++ that cffi has written, changed to pass each Object as it is."""
    for pattern, replacement in _OBJECT_CONVERSIONS.items():
        cffi_source, count = re.subn(pattern, replacement, cffi_source)
        if not count:
            raise RuntimeError(f"this version of cffi no longer writes {pattern}")
    return cffi_source


def _wrapper(function: Function) -> tuple[str, str]:
    results = [p for p in function.parameters if p.is_result and p.is_handle]
    declared = [_declared(p) for p in function.parameters if p not in results]
    # The arguments are resolved first, while this thread still holds the GIL.
    arguments = ", ".join([function.name, *map(_argument, function.parameters)])
    runner = next((name for flag, name in _RUNNERS.items() if flag in function.flags), "run")
    invoke = f"call.{runner}({arguments})"
    returned = Parameter(function.returns or "void", "")
    result_type = "Object"
    if returned.is_handle:
        body = f"{_result(returned)} made{{{invoke}}}; return call.give(made);"
    elif function.returns:
        result_type = "int" if returned.type == "dtype" else returned.declaration().strip()
        body = f"return {invoke};"
    else:
        body = "".join(f"{_result(p)} {p.name}; " for p in results)
        body += f"succeed({invoke}); return call.give({', '.join(p.name for p in results)});"
    mode = next((m.title() for m in ("peeks", "traces") if m in function.flags), "Builds")
    signature = f"{function.name}({', '.join(filter(None, declared)) or 'void'})"
    definition = (
        f"static {result_type} checked_{signature} try {{ Call call(Call::{mode}); {body} }}"
        " catch (const Raised&) { return {}; }"
    )
    return f"{result_type} {signature};", definition


def _result(parameter: Parameter) -> str:
    return f"Owned<mlx_{parameter.type}, mlx_{parameter.type}_free>"


def _declared(parameter: Parameter) -> str:
    if parameter.type in _STREAMS:
        return ""
    if parameter.is_handle:
        return f"Object {parameter.name}"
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
        if parameter.type == "vector_array":
            return f"call.vector({name}).handle"  # It lives until the statement ends.
        return f"call.{'optional' if parameter.is_nullable else 'in'}<mlx_{parameter.type}>({name})"
    if parameter.type in _SCALARS:
        return _SCALARS[parameter.type][1].format(name)
    return f"{name}, {name}_num" if parameter.type in SEQUENCE_TYPES else name
